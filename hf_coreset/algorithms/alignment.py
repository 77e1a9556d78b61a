"""The mismatch of two grayscale thumbnails after one is reoriented, scaled and shifted onto the other.

Blurring, downscaling, scaling and shifting are separable, so each is a multiplication by one small matrix per axis.
Image batches have shape (pairs, side, side). Warps have shape (pairs, axis, [scale, shift]), on a grid from -1 to 1.
"""

from functools import cache

import numpy as np
from scipy.ndimage import gaussian_filter1d

SIDE = 48
COARSE_SIDE = 16
# With early rejection, a pair is rejected if its coarse correlation is at most this, before and after alignment.
MIN_UNALIGNED_CORRELATION = 0.33
MIN_ALIGNED_CORRELATION = 0.72
DETAIL_FLOOR = 1.0  # In gray levels. Weaker detail is mostly rounding and compression noise, and is not amplified.
MIN_DETAIL_POWER = 0.01  # An image with less detail matches nothing.
PATCHES_PER_SIDE = 4
IDENTITY_WARP = np.array([1, 0], np.float32)


def compute_mismatches(first: np.ndarray, second: np.ndarray, reject_early: bool = True) -> np.ndarray:
    """Return two columns: one minus the correlation of each pair's detail, and the same for its worst patch.

    With `reject_early`, pairs with a low coarse correlation are not aligned, and their aligned mismatch counts as 1.
    """
    first, second = (images.astype(np.float32) for images in (first, second))
    # A hue change can invert the contrast of an outline, which defeats alignment. The finest texture still correlates.
    textures = (_normalize_contrast(images - _blur_images(images, 1), 1.5) for images in (first, second))
    unaligned = _compare_details(*textures)
    unaligned *= np.sqrt(unaligned[:, :1].clip(max=1))  # Fine texture rarely correlates by chance, so it weighs more.
    aligned = np.ones_like(unaligned)
    pair_indices, orientations, warps = _align_coarsely(first, second, reject_early)
    if len(pair_indices):
        reoriented = _reorient_images(second[pair_indices], orientations)
        aligned[pair_indices] = _compare_aligned(first[pair_indices], reoriented, warps)
    return np.where(aligned[:, :1] < unaligned[:, :1], aligned, unaligned)


def estimate_transform(first: np.ndarray, second: np.ndarray) -> tuple[int, np.ndarray]:
    """Return the orientation and the coarse warp that map the thumbnail `second` onto `first`."""
    _, orientations, warps = _align_coarsely(first[None], second[None], reject_early=False)
    return int(orientations[0]), warps[0]


def estimate_residual_warp(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the warp between two nearly aligned square images of equal size."""
    first, second = (_normalize_contrast(_filter_band(image[None], 0.8, 2.5), 3) for image in (first, second))
    return _refine_warps(first, second, np.tile(IDENTITY_WARP, (1, 2, 1)), step_count=2)[0]


def clip_warps(warps: np.ndarray) -> np.ndarray:
    return np.stack([warps[..., 0].clip(0.7, 1 / 0.7), warps[..., 1].clip(-0.35, 0.35)], axis=-1)


def measure_complexity(images: np.ndarray) -> np.ndarray:
    """Return two columns: the fraction of each image with detail, and its effective rank (stripes 1, a photo 5)."""
    detail = _extract_detail(images.astype(np.float32), np.ones((1, SIDE, SIDE), np.float32))
    coverage = (downscale_images(detail**2, 12) > 0.1).mean(axis=(1, 2))
    gram = detail @ detail.mT
    return np.column_stack([coverage, np.trace(gram, axis1=1, axis2=2) ** 2 / (_sum_products(gram, gram) + 1)])


def downscale_images(images: np.ndarray, side: int) -> np.ndarray:
    factor = images.shape[-1] // side
    matrix = np.repeat(np.eye(side, dtype=np.float32), factor, axis=1) / factor
    return matrix @ images @ np.ascontiguousarray(matrix.T)


def _align_coarsely(first: np.ndarray, second: np.ndarray, reject_early: bool) -> tuple[np.ndarray, ...]:
    """Return the indices of the pairs that are not rejected, with the orientation and the warp of each."""
    first, second = (downscale_images(images, COARSE_SIDE) for images in (first, second))
    first, second = (_normalize_contrast(_filter_band(images, 0.7, 3), 2) for images in (first, second))
    products = np.array([_sum_products(first, images) for images in _list_orientations(second)])
    correlations = products / _multiply_norms(first, second)
    pair_indices = np.flatnonzero((correlations.max(axis=0) > MIN_UNALIGNED_CORRELATION) | (not reject_early))
    # Try the two best orientations: before alignment, a symmetric object fits its mirror image equally well.
    orientations = np.argsort(-correlations[:, pair_indices], axis=0)[:2].ravel()
    trial_indices = np.tile(pair_indices, 2)
    first = first[trial_indices]
    second = _reorient_images(second[trial_indices], orientations)
    warps = _refine_warps(first, second, np.tile(IDENTITY_WARP, (len(trial_indices), 2, 1)), step_count=4)
    warped, mask = _warp_images(second, warps)
    correlations = _sum_products(first * mask, warped * mask) / _multiply_norms(first * mask, warped * mask)
    best = correlations.reshape(2, len(pair_indices)).argmax(axis=0) * len(pair_indices) + np.arange(len(pair_indices))
    best = best[(correlations[best] > MIN_ALIGNED_CORRELATION) | (not reject_early)]
    return trial_indices[best], orientations[best], warps[best]


def _compare_aligned(first: np.ndarray, second: np.ndarray, warps: np.ndarray) -> np.ndarray:
    """Refine the coarse `warps` at half and at full resolution, and return the mismatches."""
    half_first, half_second = (_filter_band(downscale_images(images, SIDE // 2), 0.7, 2) for images in (first, second))
    warps = _refine_warps(half_first, half_second, warps, step_count=2)
    warps = _refine_warps(_filter_band(first, 1, 2.5), _filter_band(second, 1, 2.5), warps, step_count=1)
    warped, mask = _warp_images(second, warps)
    return _compare_details(_extract_detail(first, mask), _extract_detail(warped, mask))


def _compare_details(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the mean and the worst patch mismatch. At unit power, half the MSE is one minus the correlation."""
    first_power, second_power = (np.mean(detail**2, axis=(1, 2), keepdims=True) + 1e-12 for detail in (first, second))
    patches = downscale_images((first / np.sqrt(first_power) - second / np.sqrt(second_power)) ** 2, PATCHES_PER_SIDE)
    patches = np.where(np.minimum(first_power, second_power) > MIN_DETAIL_POWER, patches / 2, 1)
    return np.column_stack([patches.mean(axis=(1, 2)), patches.max(axis=(1, 2))])


def _extract_detail(images: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the fine detail of `images` where `mask` is 1. Other pixels have no effect on it."""
    fine, coarse = (_blur_images(images * mask, sigma) / (_blur_images(mask, sigma) + 1e-6) for sigma in (1, 2.5))
    return _normalize_contrast((fine - coarse) * mask, 3)


def _normalize_contrast(detail: np.ndarray, sigma: float) -> np.ndarray:
    """Equalize the local contrast of `detail`, so that an outline does not dominate the texture within it."""
    energy = detail**2
    floor = 0.1 * energy.mean(axis=(1, 2), keepdims=True) + DETAIL_FLOOR**2
    return detail / np.sqrt(_blur_images(energy, sigma) + floor)


def _list_orientations(images: np.ndarray) -> list[np.ndarray]:
    """Return views of `images` in all eight combinations of mirroring and right-angle rotation."""
    return [view[:, ::y_step, ::x_step] for view in (images, images.mT) for y_step in (1, -1) for x_step in (1, -1)]


def _reorient_images(images: np.ndarray, orientations: np.ndarray) -> np.ndarray:
    reoriented = np.empty_like(images)
    for orientation, view in enumerate(_list_orientations(images)):
        reoriented[orientations == orientation] = view[orientations == orientation]
    return reoriented


@cache
def _build_blur_matrix(side: int, sigma: float) -> np.ndarray:
    return gaussian_filter1d(np.eye(side, dtype=np.float32), sigma, axis=0, mode="nearest")


def _blur_images(images: np.ndarray, sigma: float) -> np.ndarray:
    matrix = _build_blur_matrix(images.shape[-1], sigma)
    return matrix @ images @ np.ascontiguousarray(matrix.T)


def _filter_band(images: np.ndarray, fine_sigma: float, coarse_sigma: float) -> np.ndarray:
    return _blur_images(images, fine_sigma) - _blur_images(images, coarse_sigma)


def _warp_images(images: np.ndarray, warps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the warped `images`, and a mask that is 1 where they are defined."""
    side = images.shape[-1]
    pixels = np.arange(side, dtype=np.float32)
    grid = (2 * pixels + 1) / side - 1
    sources = ((warps[..., :1] * grid + warps[..., 1:] + 1) * side - 1) / 2
    is_inside = ((sources > -0.5) & (sources < side - 0.5)).astype(np.float32)
    weights = np.maximum(0, 1 - np.abs(sources.clip(0, side - 1)[..., None] - pixels))
    return weights[:, 0] @ images @ weights[:, 1].mT, is_inside[:, 0, :, None] * is_inside[:, 1, None]


def _refine_warps(first: np.ndarray, second: np.ndarray, warps: np.ndarray, step_count: int) -> np.ndarray:
    """Take Gauss-Newton steps on first = gain * warp(second), as in Lucas and Kanade (1981)."""
    pair_count, side = first.shape[:2]
    grid = (2 * np.arange(side, dtype=np.float32) + 1) / side - 1
    derivative = np.asarray(np.gradient(np.eye(side, dtype=np.float32), 2 / side, axis=0))
    for _ in range(step_count):
        warped, mask = _warp_images(second, warps)
        y_gradient = derivative @ warped * mask
        x_gradient = warped @ derivative.T * mask
        jacobian = [warped * mask, y_gradient * grid[:, None], y_gradient, x_gradient * grid, x_gradient]
        terms = np.stack([*jacobian, first], axis=1).reshape(pair_count, 6, side**2)
        products = terms[:, :5] @ terms.mT
        damping = (1e-3 * products[:, :1, :1] + 1e-6) * np.eye(5, dtype=np.float32)
        solution = np.linalg.solve(products[..., :5] + damping, products[..., 5:])[..., 0]
        gain = np.maximum(solution[:, :1], 0.2)
        step = solution[:, 1:] / gain
        step = step.clip(-0.15, 0.15).reshape(pair_count, 2, 2)
        warps = clip_warps(warps + warps[..., :1] * step)
    return warps


def _sum_products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("nij,nij->n", first, second)


def _multiply_norms(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.sqrt(_sum_products(first, first) * _sum_products(second, second) + 1e-9)
