"""The values that 16-bit and float images map to black and white.

The range runs from the lowest to the highest value, without the extreme values that would leave the others no contrast.
"""

from collections.abc import Sequence

import numpy as np

ValueRange = tuple[float, float]

TRIMMED_PIXEL_FRACTION = 0.005
TRIMMED_IMAGE_FRACTION = 0.02
MIN_IMAGES_TO_TRIM = 10
MIN_POSITIVE_FILL_VALUE = 9999
MAX_EXTENSION = 2  # A value is extreme if it lies this many times the trimmed range's width beyond that range.


def compute_image_range(values: np.ndarray) -> ValueRange | None:
    """Return the range of one image, in which NaN marks missing data, or None if it has no finite value."""
    values = values[np.isfinite(values)]
    if not values.size:
        return None
    return _compute_fenced_range(_remove_fill_values(values), int(TRIMMED_PIXEL_FRACTION * values.size))


def combine_image_ranges(ranges: Sequence[Sequence[float]]) -> ValueRange:
    """Return the range of a dataset. A few images on another scale do not set it."""
    trim_count = int(np.ceil(TRIMMED_IMAGE_FRACTION * len(ranges))) if len(ranges) >= MIN_IMAGES_TO_TRIM else 0
    return _compute_fenced_range(np.ravel(ranges), 2 * trim_count)


def _remove_fill_values(values: np.ndarray) -> np.ndarray:
    """Remove the minimum or maximum if it is far from all other values, as an undeclared no-data value is."""
    low, high = _compute_extremes(values)
    interior = values[(values > low) & ((values < high) | (high < MIN_POSITIVE_FILL_VALUE))]
    return _remove_beyond_fences(values, *_compute_extremes(interior)) if interior.size else values


def _compute_fenced_range(values: np.ndarray, trim_count: int) -> ValueRange:
    low, high = np.partition(values, [trim_count, -1 - trim_count])[[trim_count, -1 - trim_count]].tolist()
    return _compute_extremes(_remove_beyond_fences(values, low, high))


def _remove_beyond_fences(values: np.ndarray, low: float, high: float) -> np.ndarray:
    if low == high:  # On a constant background, the few other values are the content.
        return values
    margin = np.float64(MAX_EXTENSION * (high - low))  # The fences can lie outside the range of float32.
    return values[(values >= low - margin) & (values <= high + margin)]


def _compute_extremes(values: np.ndarray) -> ValueRange:
    return float(values.min()), float(values.max())
