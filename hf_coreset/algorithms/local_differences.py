"""Detect local differences between two aligned images that resizing and recompression do not explain.

Both cause errors across the entire image, in proportion to the local contrast. So each block's error is divided by its
local contrast, and the worst block is compared with the pair's typical block. This is done for luma and chroma, and
repeated at coarser scales, where noise averages out and a faint stain does not.

Images are float32 RGB planes of shape (3, height, width), from 0 to 255.
"""

import numpy as np
from scipy import ndimage

RGB_TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]], np.float32)
MIN_SIDE = 12  # Smaller images have too few blocks to tell an outlier from the typical error.
BLOCK_SIDE = 2
SCALE_FACTOR = 3
MIN_COARSE_SIDE = 20
BASE_CONTRAST = 30  # In levels. It is added to the local contrast, because flat regions have errors too.
RINGING_BLOCK_COUNT = 4  # JPEG's ringing reaches this far from an edge...
RINGING_FRACTION = 0.45  # ...where this fraction of the edge's contrast still counts.
EDGE_FRACTION = 0.3  # A block with this fraction of the highest contrast is an edge.
TYPICAL_QUANTILE = 0.85
# The worst block's relative error may be MIN_TOLERANCE + OUTLIER_FACTOR * the typical relative error.
MIN_TOLERANCE = 0.1
OUTLIER_FACTOR = 3.5
MAX_TYPICAL_ERROR = 0.15  # Of luma. JPEG at quality 25 leaves about 0.1.
MAX_TYPICAL_CHROMA_ERROR = 0.2
COARSE_ERROR_FRACTION = 0.6  # Of those two limits, at the coarser scales.


def has_unexplained_difference(first: np.ndarray, second: np.ndarray, max_error: float, slack: float = 1) -> bool:
    """Return whether the worst block is an outlier, or the typical luma error exceeds `max_error`.

    Every limit is multiplied by `slack`.
    """
    first, second = (np.tensordot(RGB_TO_YCBCR, planes, 1) for planes in (first, second))
    limit_fraction = 1.0
    while True:
        if _exceeds_limits(first[:1], second[:1], limit_fraction * max_error, slack):
            return True
        first_chroma, second_chroma = (_downscale_planes(planes[1:], 2) for planes in (first, second))
        if _exceeds_limits(first_chroma, second_chroma, limit_fraction * MAX_TYPICAL_CHROMA_ERROR, slack):
            return True
        if min(first.shape[1:]) < SCALE_FACTOR * MIN_COARSE_SIDE:
            return False
        first, second = (_downscale_planes(planes, SCALE_FACTOR) for planes in (first, second))
        limit_fraction = COARSE_ERROR_FRACTION


def select_quantile(values: np.ndarray, quantile: float) -> float:
    """Return the element nearest to `quantile`. On small arrays, this takes a tenth of the time of `np.quantile`."""
    index = round(quantile * (values.size - 1))
    return float(np.partition(values, index, axis=None)[index])


def _exceeds_limits(first: np.ndarray, second: np.ndarray, max_typical_error: float, slack: float) -> bool:
    """Return whether the typical or the worst block error, relative to the local contrast, exceeds its limit."""
    smoothed = _pool_windows(np.add, _pool_windows(np.add, first - second, 2), 2) / 16  # A 3x3 binomial filter.
    errors = _pool_windows(np.maximum, np.abs(smoothed).max(axis=0), BLOCK_SIDE, BLOCK_SIDE)
    # Use the lower contrast, so that a mark in one image does not raise its own tolerance.
    contrast = np.minimum(_compute_local_contrast(first), _compute_local_contrast(second))
    nearby_contrast = ndimage.maximum_filter(contrast, 2 * RINGING_BLOCK_COUNT + 1)
    errors /= np.maximum(contrast, RINGING_FRACTION * nearby_contrast) + BASE_CONTRAST
    # On a page of text, most blocks are white and have no error, so the edges are also measured separately.
    is_edge = contrast >= EDGE_FRACTION * select_quantile(contrast, 0.995)
    typical_error = max(select_quantile(errors, TYPICAL_QUANTILE), select_quantile(errors[is_edge], TYPICAL_QUANTILE))
    max_worst_error = MIN_TOLERANCE + OUTLIER_FACTOR * typical_error
    return typical_error > slack * max_typical_error or float(errors.max()) > slack * max_worst_error


def _compute_local_contrast(planes: np.ndarray) -> np.ndarray:
    """Return the widest range of any plane within each block and its eight neighbors."""
    inner = planes[:, 1:-1, 1:-1]
    highest = ndimage.maximum_filter(_pool_windows(np.maximum, inner, BLOCK_SIDE, BLOCK_SIDE), (1, 3, 3))
    lowest = ndimage.minimum_filter(_pool_windows(np.minimum, inner, BLOCK_SIDE, BLOCK_SIDE), (1, 3, 3))
    return (highest - lowest).max(axis=0)


def _downscale_planes(planes: np.ndarray, factor: int) -> np.ndarray:
    return _pool_windows(np.add, planes, factor, factor) / factor**2


def _pool_windows(combine: np.ufunc, planes: np.ndarray, side: int, stride: int = 1) -> np.ndarray:
    """Reduce each square window over the last two axes with `combine`."""
    for _ in range(2):
        stop = planes.shape[-2] - side + 1
        pooled = planes[..., :stop:stride, :]
        for offset in range(1, side):
            pooled = combine(pooled, planes[..., offset : stop + offset : stride, :])
        planes = pooled.swapaxes(-1, -2)
    return planes
