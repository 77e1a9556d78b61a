# The recipe of `make demo`: scikit-learn's handwritten digits, with injected duplicates, leaks and label errors.
#
#   python recipes/digits.py
#   hf-coreset prune --config recipes/digits.yaml
#   hf-coreset compare runs/digits
dataset: data/digits
image_size: 32
feature_size: 56
batch_size: 32
epochs: 8
keep: 0.5
