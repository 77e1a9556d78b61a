"""Blank image detection, relative to the class: an `empty` class or a class of plain surfaces is valid data."""

import numpy as np

MAX_BLANK_CONTRAST = 8  # In levels from 0 to 255.
MAX_LOW_CONTRAST = 32
# Low contrast is typical of a class in which it is the majority, or which has this many such images...
MIN_TYPICAL_COUNT = 5
MIN_TYPICAL_FRACTION = 0.1  # ...and at least this fraction of them.


def find_flat_images(contrast: np.ndarray) -> np.ndarray:
    """Return a mask of the single-color images. A dataset of color swatches has none."""
    return (contrast <= MAX_BLANK_CONTRAST) & (contrast < np.quantile(contrast, 0.75) / 4)


def find_low_contrast_classes(contrast: np.ndarray, labels: np.ndarray, pixel_hashes: np.ndarray) -> np.ndarray:
    """Return a mask of the rows in whose class low contrast is typical. Unlabelled rows (-1) are False."""
    _, class_indices, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    is_low = contrast <= MAX_LOW_CONTRAST
    # Count distinct images, so that a repeated placeholder for failed downloads counts once.
    distinct = np.unique(np.column_stack([class_indices.astype(np.uint64), pixel_hashes])[is_low], axis=0)
    distinct_counts = np.bincount(distinct[:, 0].astype(np.int64), minlength=len(sizes))
    is_common = distinct_counts >= np.maximum(MIN_TYPICAL_COUNT, MIN_TYPICAL_FRACTION * sizes)
    return (is_common | (np.bincount(class_indices, is_low) > sizes / 2))[class_indices] & (labels >= 0)
