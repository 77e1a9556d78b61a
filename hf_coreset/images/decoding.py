"""The conversion from file bytes to RGB pixels that training, scoring, the audit and the report all use.

Worker processes import this module, so it imports nothing heavier than Pillow and NumPy.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import xxhash
from PIL import Image, UnidentifiedImageError

from hf_coreset.images.frames import Frame, compute_frame_range, convert_to_rgb, read_frames
from hf_coreset.images.value_ranges import ValueRange

DECODER_VERSION = 3  # Part of the cache keys. Increment it when decoding would produce other values.
THUMBNAIL_SIDE = 48
MAX_FINE_CONTRAST_CHECK = 32  # Above this thumbnail contrast, the full-size contrast changes no decision.
FINE_CONTRAST_DIVISOR = 6  # Sensor noise spans about this many times the range that it leaves in a thumbnail.
# The audit's input besides the features. An unreadable image has a width of 0.
IMAGE_STATISTICS_DTYPE = np.dtype(
    [
        ("thumbnail", "u1", (THUMBNAIL_SIDE, THUMBNAIL_SIDE)),  # Grayscale, uncropped.
        ("pixel_hash", "<u8"),  # Of every frame at full size, before any value range is applied.
        ("width", "<u4"),
        ("height", "<u4"),
        ("contrast", "<u4"),  # See `_compute_contrast`. The maximum over the frames.
    ]
)


@dataclass(frozen=True)
class Shape:
    """A square of `size` pixels. Its `repr` is part of the cache keys, so the class and field names are stored."""

    size: int
    fit: str = "whole"  # "whole" resizes the entire image, and "crop" its central square.
    is_for_audit: bool = False  # Resample as the backbones' image processors do, and compute image statistics.


@dataclass
class DecodedBatch:
    pixels: list[np.ndarray]  # One array of shape (N, size, size, 3) for each `Shape`. An unreadable image is black.
    statistics: np.ndarray
    unreadable: dict[int, str] = field(default_factory=dict)  # The reason, by index in the batch.
    value_ranges: list[ValueRange] = field(default_factory=list)  # Of the high-depth images that had to use theirs.


def decode_images(
    files: Sequence[bytes | None], shapes: Sequence[Shape], value_range: ValueRange | None
) -> DecodedBatch:
    """Decode `files` to all `shapes`, skipping entries that are None.

    An image with more than 8 bits maps `value_range`, or else its individual range, to black and white.
    """
    pixels = [np.zeros((len(files), shape.size, shape.size, 3), np.uint8) for shape in shapes]
    batch = DecodedBatch(pixels, np.zeros(len(files), IMAGE_STATISTICS_DTYPE))
    for index, data in enumerate(files):
        try:
            if data is not None:
                _decode_image(data, shapes, value_range, batch, index)
        except UnidentifiedImageError:
            batch.unreadable[index] = "not a raster image that Pillow can read" if data else "empty or missing file"
        except Exception as error:  # Pillow's decoders raise many exception types for a corrupt file.
            batch.unreadable[index] = str(error) or type(error).__name__
    return batch


def create_preview(data: bytes, side: int, value_range: ValueRange | None) -> Image.Image | None:
    """Return the image `data` with its aspect ratio and at most `side` pixels long, or None if it is unreadable."""
    with suppress(Exception):
        image = convert_to_rgb(next(read_frames(data, side)), value_range)
        scale = min(1, side / max(image.size))  # `Image.thumbnail` rounds the short side of a thin image to 0.
        return image.resize((max(1, round(scale * image.width)), max(1, round(scale * image.height))), reducing_gap=2)
    return None


def _decode_image(
    data: bytes, shapes: Sequence[Shape], value_range: ValueRange | None, batch: DecodedBatch, index: int
) -> None:
    """Decode `data` into row `index` of `batch`."""
    image = None
    for shape, pixels in zip(shapes, batch.pixels, strict=True):
        # A JPEG is decoded again for every shape, so that its draft scale does not depend on the other shapes.
        if image is None or data.startswith(b"\xff\xd8"):
            frames = read_frames(data, 0 if shape.is_for_audit else shape.size)
            frame = next(frames)
            frame_range = compute_frame_range(frame) if isinstance(frame, np.ndarray) and not value_range else None
            batch.value_ranges.extend(filter(None, [frame_range]))
            image = convert_to_rgb(frame, value_range or frame_range)
        pixels[index] = _resize_image(image, shape)
        if shape.is_for_audit:
            batch.statistics[index] = _compute_statistics(data, frame, image, frames, value_range)


def _compute_statistics(
    data: bytes, first_frame: Frame, image: Image.Image, later_frames: Iterator[Frame], value_range: ValueRange | None
) -> tuple[Image.Image, int, int, int, int]:
    """Return the fields of `IMAGE_STATISTICS_DTYPE` for the file `data`. `image` is `first_frame` in RGB."""
    thumbnail = _create_thumbnail(image)
    contrast = _compute_contrast(image, thumbnail)
    pixel_hash = _hash_frame(first_frame, 0)
    try:
        for frame in later_frames:
            pixel_hash = _hash_frame(frame, pixel_hash)
            if contrast <= MAX_FINE_CONTRAST_CHECK:
                page = convert_to_rgb(frame, value_range)
                contrast = max(contrast, _compute_contrast(page, _create_thumbnail(page)))
    except Exception:  # Training reads only the first frame, so a corrupt later one leaves the row usable.
        pixel_hash = xxhash.xxh3_64_intdigest(data)
    return thumbnail.convert("L"), pixel_hash, image.width, image.height, contrast


def _hash_frame(frame: Frame, seed: int) -> int:
    size = frame.shape if isinstance(frame, np.ndarray) else frame.size
    return xxhash.xxh3_64_intdigest(frame.tobytes(), xxhash.xxh3_64_intdigest(repr(size).encode(), seed))


def _create_thumbnail(image: Image.Image) -> Image.Image:
    return image.resize((THUMBNAIL_SIDE,) * 2, Image.Resampling.BICUBIC, reducing_gap=3)


def _compute_contrast(image: Image.Image, thumbnail: Image.Image) -> int:
    """Return the thumbnail's channel range, or more if `image` has text or a mark that the thumbnail averages away."""
    contrast = _compute_channel_range(thumbnail)
    if contrast > MAX_FINE_CONTRAST_CHECK:
        return contrast
    return max(contrast, _compute_channel_range(image) // FINE_CONTRAST_DIVISOR)


def _compute_channel_range(image: Image.Image) -> int:
    extrema: tuple = image.getextrema()
    return max(high - low for low, high in extrema)


def _resize_image(image: Image.Image, shape: Shape) -> Image.Image:
    width, height = (min(image.size),) * 2 if shape.fit == "crop" else image.size
    left = (image.width - width) / 2
    top = (image.height - height) / 2
    method = Image.Resampling.BICUBIC if shape.is_for_audit else Image.Resampling.BILINEAR
    return image.resize((shape.size,) * 2, method, (left, top, left + width, top + height), reducing_gap=3)
