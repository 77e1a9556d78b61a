# Fine-tune a ViT on Food-101. It needs a GPU. This recipe has not been run at full size.
#
#   hf-coreset prune --config recipes/food101-vit.yaml
#   hf-coreset compare runs/food101
dataset: ethz/food101
model: google/vit-base-patch16-224
image_size: 224
epochs: 6
learning_rate: 5.0e-5
augmentation: crop-flip
keep: 0.5
