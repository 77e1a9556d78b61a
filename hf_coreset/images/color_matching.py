"""Undo a global color edit between two aligned RGB images, without absorbing a local difference.

The edit is a hue rotation or a gain, followed by a channel mix with a tone curve. It is fitted
with robust weights, so a mark on a few percent of the pixels has no influence on it and remains as a difference.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from PIL import Image

from hf_coreset.algorithms.local_differences import select_quantile

SAMPLE_SIDE = 64
ERROR_QUANTILE = 0.9  # An edit is global if it changes more pixels than lie above this quantile.
ITERATION_COUNT = 4
RIDGE_PENALTY = 1e-5
MIN_UNCLIPPED = 6
MAX_UNCLIPPED = 249
CLIPPED_WEIGHT = 0.05


def convert_to_planes(image: Image.Image) -> np.ndarray:
    """Return float32 planes of shape (3, height, width)."""
    return np.moveaxis(np.asarray(image), 2, 0).astype(np.float32, order="C")


def match_colors(first: Image.Image, second: Image.Image) -> tuple[np.ndarray, np.ndarray]:
    """Return the planes of two images of equal size, with the fitted edit applied to the unedited one."""
    grid_size = np.minimum(np.array(first.size) // 2, SAMPLE_SIDE).tolist()
    samples = [image.resize(grid_size, Image.Resampling.NEAREST) for image in (first, second)]
    # Clipping cannot be undone, so both directions are fitted.
    apply_forward, forward_error = _fit_edit(samples[0], samples[1])
    apply_backward, backward_error = _fit_edit(samples[1], samples[0])
    if forward_error <= backward_error:
        return apply_forward(first), convert_to_planes(second)
    return convert_to_planes(first), apply_backward(second)


def is_gray(image: Image.Image) -> bool:
    red, green, blue = (band.tobytes() for band in image.split())
    return red == green == blue


def _fit_edit(source: Image.Image, target: Image.Image) -> tuple[Callable[[Image.Image], np.ndarray], float]:
    """Return the edit from `source` to `target` and its relative error, by iteratively reweighted least squares."""
    basic_edit = _choose_basic_edit(source, target)
    inputs, expected = (convert_to_planes(image).reshape(3, -1) for image in (basic_edit(source), target))
    features = _compute_features(inputs)
    penalty = RIDGE_PENALTY * inputs.shape[1] * np.eye(len(features))
    predicted = inputs
    for _ in range(ITERATION_COUNT):
        weighted = features * _compute_weights(predicted, expected)[:, None]
        solution = np.linalg.solve(weighted @ features.T + penalty, weighted @ (expected - inputs)[..., None])
        coefficients = solution[..., 0].astype(np.float32)  # For each channel, the weights of the features.
        predicted = inputs + coefficients @ features

    def apply_edit(image: Image.Image) -> np.ndarray:
        planes = convert_to_planes(basic_edit(image))
        return (planes + np.tensordot(coefficients, _compute_features(planes), 1)).clip(0, 255)

    return apply_edit, float(np.abs(predicted.clip(0, 255) - expected).mean() / (expected.std(axis=1).mean() + 1))


def _compute_features(planes: np.ndarray) -> np.ndarray:
    """Return each channel, a concave function of each channel, and a constant."""
    planes = planes / 255
    return np.concatenate([planes, np.sqrt(planes + 0.02) - planes, np.ones_like(planes[:1])])


def _compute_weights(predicted: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return Tukey's biweight for each channel and pixel. A clipped value only bounds the prediction."""
    errors = np.abs(predicted.clip(0, 255) - expected).max(axis=0)
    weights = np.maximum(1 - (errors / (3 * select_quantile(errors, ERROR_QUANTILE) + 3)) ** 2, 0) ** 2
    clip_direction = (expected > MAX_UNCLIPPED).astype(np.int8) - (expected < MIN_UNCLIPPED)
    is_bound_met = clip_direction * (predicted - expected) > 0
    return weights * np.where(clip_direction, CLIPPED_WEIGHT, 1) * ~is_bound_met


def _choose_basic_edit(source: Image.Image, target: Image.Image) -> Callable[[Image.Image], Image.Image]:
    """Return a hue rotation if that halves the error, else the median gain."""
    inputs, expected = (convert_to_planes(image) for image in (source, target))
    source_hue, target_hue = (np.asarray(image.convert("HSV"), np.float32)[..., 0] for image in (source, target))
    chroma = np.minimum(np.ptp(inputs, axis=0), np.ptp(expected, axis=0))
    angle = np.angle(np.sum(chroma * np.exp(2j * np.pi / 256 * (target_hue - source_hue))))
    rotation = partial(_rotate_hue, shift=round(angle * 128 / np.pi))
    error_before = select_quantile(np.abs(inputs - expected).max(axis=0), ERROR_QUANTILE)
    error_after = select_quantile(np.abs(convert_to_planes(rotation(source)) - expected).max(axis=0), ERROR_QUANTILE)
    if error_after < error_before / 2:
        return rotation
    is_unclipped = (np.minimum(inputs, expected) >= MIN_UNCLIPPED) & (np.maximum(inputs, expected) <= MAX_UNCLIPPED)
    gain = select_quantile(expected[is_unclipped] / inputs[is_unclipped], 0.5) if is_unclipped.any() else 1
    return lambda image: image.convert("RGB", tuple((gain * np.eye(3, 4)).ravel()))


def _rotate_hue(image: Image.Image, shift: int) -> Image.Image:
    hue, *other_bands = image.convert("HSV").split()
    rotated_hue = Image.fromarray(np.asarray(hue) + np.uint8(shift % 256))
    return Image.merge("HSV", [rotated_hue, *other_bands]).convert("RGB")
