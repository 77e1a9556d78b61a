"""Image decoding, augmentation and normalization, the vision models, and duplicate verification."""
