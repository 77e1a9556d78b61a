"""Image registration: map two versions of one image onto the same pixel grid."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from hf_coreset.algorithms.alignment import IDENTITY_WARP, SIDE, clip_warps, estimate_residual_warp, estimate_transform

REFINEMENT_SIDES = (16, 24, 48, 48, 96, 192)
MIN_COVERAGE = 0.9
MIN_DISPLACEMENT = 0.1  # In pixels. A smaller warp is an estimation error.
# By their bit in an orientation of `algorithms.alignment`, in the order in which they apply.
TRANSPOSITIONS = {4: Image.Transpose.TRANSPOSE, 2: Image.Transpose.FLIP_TOP_BOTTOM, 1: Image.Transpose.FLIP_LEFT_RIGHT}


@dataclass
class Transform:
    """Maps a point `p` of the first image, from -1 to 1, to `scale * p + shift` in the reoriented second image."""

    orientation: int = 0
    warp: np.ndarray = field(default_factory=lambda: np.tile(IDENTITY_WARP, (2, 1)))  # [y, x] by [scale, shift].

    def is_reframed(self, side: int) -> bool:
        """Return whether the warp moves a pixel of an image with the side length `side`."""
        return bool(np.abs(self.warp - IDENTITY_WARP).sum(axis=1).max() * side / 2 >= MIN_DISPLACEMENT)

    def is_crop(self) -> bool:
        """Return whether one image contains nearly all of the other. Overlapping tiles do not."""
        return any(np.prod(box[1] - box[0]) >= MIN_COVERAGE for box in self.compute_overlaps())

    def compute_overlaps(self) -> np.ndarray:
        """Return [[left, top], [right, bottom]] of the overlap in each image, as fractions of its size."""
        scale, shift = self.warp[::-1].T.astype(float)
        first_corners = ((np.array([[-1], [1]]) - shift) / scale).clip(-1, 1)
        return (np.array([first_corners, scale * first_corners + shift]).clip(-1, 1) + 1) / 2

    def resize_overlaps(self, images: Sequence[Image.Image], size: Sequence[int], resample: int) -> list[Image.Image]:
        """Return the overlap of both `images`, of which the second is already reoriented, resized to `size`."""
        boxes = [tuple(box.ravel().tolist()) for box in self._compute_pixel_overlaps(images)]
        return [image.resize(list(size), resample, box) for image, box in zip(images, boxes, strict=True)]

    def align_images(self, first: Image.Image, second: Image.Image, max_pixel_count: int) -> list[Image.Image]:
        """Return the overlap of both images at the lower of their resolutions, in at most `max_pixel_count` pixels."""
        images = [first, _reorient_image(second, self.orientation)]
        size = np.diff(self._compute_pixel_overlaps(images), axis=1).min(axis=(0, 1))
        size = np.rint(size * min(1, np.sqrt(max_pixel_count / size.prod()))).astype(int).clip(1)
        return self.resize_overlaps(images, size.tolist(), Image.Resampling.LANCZOS)

    def compose_residual(self, residual_warp: np.ndarray) -> "Transform":
        """Return this transform, corrected by the `residual_warp` between the two overlaps."""
        start, stop = 2 * self.compute_overlaps()[0][:, ::-1] - 1
        residual_scale, residual_shift = residual_warp.T
        offset = (1 - residual_scale) * (start + stop) / 2 + residual_shift * (stop - start) / 2
        scale, shift = self.warp.T
        warp = np.column_stack([scale * residual_scale, scale * offset + shift])
        return Transform(self.orientation, clip_warps(warp))

    def _compute_pixel_overlaps(self, images: Sequence[Image.Image]) -> np.ndarray:
        return self.compute_overlaps() * [[image.size] for image in images]


def register_images(first: Image.Image, second: Image.Image) -> Transform:
    """Estimate the orientation on thumbnails, and refine the warp up to the resolution of the smaller image."""
    images = [first.convert("L"), second.convert("L")]

    def sample_overlaps(transform: Transform, side: int) -> np.ndarray:
        return np.array(transform.resize_overlaps(images, (side, side), Image.Resampling.BICUBIC), np.float32)

    transform = Transform(*estimate_transform(*sample_overlaps(Transform(), SIDE)))
    images[1] = _reorient_image(images[1], transform.orientation)
    for side in REFINEMENT_SIDES:
        if side <= max(SIDE, 1.3 * min(*first.size, *second.size)):
            # Compare only the overlaps, so that filtering has the same effect at the borders of both.
            transform = transform.compose_residual(estimate_residual_warp(*sample_overlaps(transform, side)))
    return transform


def _reorient_image(image: Image.Image, orientation: int) -> Image.Image:
    for bit, transposition in TRANSPOSITIONS.items():
        if orientation & bit:
            image = image.transpose(transposition)
    return image
