"""Verify a candidate duplicate pair on the full images, in color and on every frame."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, zip_longest

import numpy as np
from PIL import Image, ImageOps

from hf_coreset.algorithms.alignment import SIDE
from hf_coreset.algorithms.local_differences import MAX_TYPICAL_ERROR, MIN_SIDE, has_unexplained_difference
from hf_coreset.images.color_matching import convert_to_planes, is_gray, match_colors
from hf_coreset.images.frames import convert_to_rgb, open_raster, read_frames
from hf_coreset.images.registration import Transform, register_images
from hf_coreset.images.value_ranges import ValueRange

MAX_PIXEL_COUNT = 1_500_000  # An A4 page at 125 dpi, where small print is legible.
PREVIEW_PIXEL_COUNT = 256**2  # Most distinct pairs are rejected at this size.
PREVIEW_SLACK = 2  # A tone curve does not commute with downscaling, so previews can differ more than their images.
# In a reframed image no larger than a thumbnail, captions, logos and borders fill this fraction of each side.
CAPTION_FRACTION = 1 / 6
ALIASING_SLACK = 1.25  # For such images too: each was downscaled on its own pixel grid.
MAX_MEAN_COLOR_SHIFT = 3  # In levels. Recompression keeps the mean of each channel.
MIN_COLOR_EDIT_SHIFT = 0.5  # A global color edit moves a channel's mean or deviation by at least this.
# The typical error that `is_same_image` allows is the sum of those that apply.
ROUNDING_ERROR = 0.035
RESIZING_ERROR = 0.05
ERROR_PER_QUANTIZATION_STEP = 0.001
ASSUMED_QUANTIZATION_STEP = 60  # JPEG's mean at quality 50, for lossy formats that do not state theirs.
OTHER_LOSSY_FORMATS = ("WEBP", "AVIF", "JPEG2000", "GIF")


@dataclass
class ImageFile:
    """A readable image file. Only its first frame is kept in memory."""

    data: bytes
    value_range: ValueRange | None = None

    @cached_property
    def first_frame(self) -> Image.Image:
        return convert_to_rgb(next(read_frames(self.data, min_pixel_count=MAX_PIXEL_COUNT)), self.value_range)

    @cached_property
    def preview(self) -> Image.Image:
        image = self.first_frame
        scale = math.sqrt(PREVIEW_PIXEL_COUNT / (image.width * image.height))
        size = [math.ceil(scale * side) for side in image.size]
        return image.resize(size, Image.Resampling.BICUBIC, reducing_gap=3) if scale < 0.5 else image

    @cached_property
    def header(self) -> Image.Image:
        return open_raster(self.data)

    @property
    def quantization_step(self) -> float:
        if tables := getattr(self.header, "quantization", None):
            return float(np.mean(tables[min(tables)]))
        is_lossy = self.header.format in OTHER_LOSSY_FORMATS or self.header.info.get("compression") == "jpeg"
        return ASSUMED_QUANTIZATION_STEP if is_lossy else 0

    def read_later_frames(self) -> Iterator[Image.Image | None]:
        """Yield the frames after the first, and None for a corrupt frame, which then matches nothing."""
        try:
            if getattr(self.header, "is_animated", False):
                for frame in islice(read_frames(self.data), 1, None):
                    yield convert_to_rgb(frame, self.value_range)
        except Exception:  # Pillow raises many exception types for a corrupt frame.
            yield None


def is_same_image(first: ImageFile, second: ImageFile) -> bool:
    """Return whether the files differ only by resizing and recompression."""
    is_resized = sorted(first.header.size) != sorted(second.header.size)
    step = max(first.quantization_step, second.quantization_step)
    max_error = ROUNDING_ERROR + RESIZING_ERROR * is_resized + ERROR_PER_QUANTIZATION_STEP * step
    return _match_all_frames(first, second, Transform(), min(max_error, MAX_TYPICAL_ERROR), allow_color_edit=False)


def is_edited_duplicate(first: ImageFile, second: ImageFile) -> bool:
    """Return whether the files differ only by re-encoding, mirroring, right-angle rotation, cropping and color."""
    return any(
        _match_all_frames(first, second, transform, MAX_TYPICAL_ERROR, allow_color_edit=True)
        for transform in _propose_transforms(first.preview, second.preview)
    )


def _propose_transforms(first: Image.Image, second: Image.Image) -> Iterator[Transform]:
    """Yield the estimate first. It can be wrong for a symmetric or recolored image, so the identity is tried too."""
    transform = register_images(first, second)
    side = max(*first.size, *second.size)
    if transform.is_reframed(side) and (transform.is_crop() or side <= SIDE):
        yield transform
    if transform.orientation:
        yield Transform(transform.orientation)
    yield Transform()


def _match_all_frames(
    first: ImageFile, second: ImageFile, transform: Transform, max_error: float, allow_color_edit: bool
) -> bool:
    def match_frames(first_frame: Image.Image, second_frame: Image.Image, slack: float = 1) -> bool:
        images = transform.align_images(first_frame, second_frame, MAX_PIXEL_COUNT)
        side = max(*first_frame.size, *second_frame.size)
        if side <= SIDE and transform.is_reframed(side):
            images = [_crop_captions(image) for image in images]
            slack = ALIASING_SLACK
        if min(images[0].size) < MIN_SIDE:
            return False
        if allow_color_edit and is_gray(images[0]) != is_gray(images[1]):
            images = [image.convert("L").convert("RGB") for image in images]
        mean_shift, deviation_shift = _compare_channel_statistics(*images)
        planes = convert_to_planes(images[0]), convert_to_planes(images[1])
        if mean_shift <= MAX_MEAN_COLOR_SHIFT and not has_unexplained_difference(*planes, max_error, slack):
            return True
        may_be_recolored = allow_color_edit and max(mean_shift, deviation_shift) >= MIN_COLOR_EDIT_SHIFT
        return may_be_recolored and not has_unexplained_difference(*match_colors(*images), max_error, slack)

    is_large = first.preview is not first.first_frame and second.preview is not second.first_frame
    if is_large and not match_frames(first.preview, second.preview, PREVIEW_SLACK):
        return False
    return match_frames(first.first_frame, second.first_frame) and all(
        first_frame is not None and second_frame is not None and match_frames(first_frame, second_frame)
        for first_frame, second_frame in zip_longest(first.read_later_frames(), second.read_later_frames())
    )


def _compare_channel_statistics(first: Image.Image, second: Image.Image) -> tuple[float, float]:
    """Return the largest difference of any channel's mean, and of its standard deviation."""
    counts = np.reshape([first.histogram(), second.histogram()], (2, 3, 256)) / (first.width * first.height)
    means = counts @ np.arange(256)
    deviations = np.sqrt((counts @ np.arange(256) ** 2 - means**2).clip(0))
    return float(np.ptp(means, axis=0).max()), float(np.ptp(deviations, axis=0).max())


def _crop_captions(image: Image.Image) -> Image.Image:
    return ImageOps.crop(image, tuple(round(CAPTION_FRACTION * side) for side in image.size))
