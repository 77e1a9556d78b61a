# "Large-scale Dataset Pruning with Dynamic Uncertainty" (He et al., 2024) on ImageNet-1K: keep the rows with the
# highest DU, measured on unaugmented images in windows of ten epochs. Mixup and RandAugment are not used.
# The image cache takes 193 GB. This recipe has not been run at full size.
#
#   accelerate launch --num_processes 8 -m hf_coreset prune --config recipes/du-imagenet.yaml
dataset: ILSVRC/imagenet-1k
model: microsoft/swin-tiny-patch4-window7-224
from_scratch: true
image_size: 224
augmentation: crop-flip
learning_rate: 1.0e-3
weight_decay: 0.05
lr_scheduler_type: cosine
warmup_steps: 0.067
batch_size: 128
epochs: 300
scores: du
window: 10
clean_view: true
by: du
keep: 0.75
