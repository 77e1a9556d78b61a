# "Deep Learning on a Data Diet" (Paul et al., 2021) on CIFAR-10: EL2N at epoch 20 of 200, averaged over ten runs, and
# subsets trained for as many steps as all rows. The learning rate schedule is a cosine, not the paper's step decay.
#
#   hf-coreset prune --config recipes/data-diet-cifar10.yaml
#   hf-coreset compare runs/cifar10 --config recipes/data-diet-cifar10.yaml
#
# This recipe has not been run at full size.
dataset: uoft-cs/cifar10
model: timm/resnet18.a1_in1k
from_scratch: true
low_resolution: true
image_size: 32
augmentation: shift-flip
optim: sgd
learning_rate: 0.1
weight_decay: 5.0e-4
lr_scheduler_type: cosine
warmup_steps: 0
batch_size: 128
epochs: 200
scores: el2n
score_epoch: 20
runs: 10
by: el2n
keep: 0.5
budget: steps
