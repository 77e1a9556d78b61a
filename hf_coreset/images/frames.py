"""Decodes a raster file to frames with their EXIF orientation applied, and converts a frame to 8-bit RGB."""

import io
import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from hf_coreset.images.value_ranges import ValueRange, compute_image_range

# An 8-bit RGB image. With more bits, float32 values of shape (height, width, channels), where NaN is missing data.
Frame = Image.Image | np.ndarray

HIGH_DEPTH_MODES = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")
# Pillow passes these to an interpreter or another program, or has only a stub for them.
NON_RASTER_FORMATS = ("EPS", "WMF", "IPTC", "BUFR", "GRIB", "HDF5", "MPEG")
BACKGROUND = (128, 128, 128, 255)  # Both black and white shapes are visible on gray.
GDAL_NODATA_TAG = 42113
PNG_BIT_DEPTH_OFFSET = 24
MAX_UINT16 = 2**16 - 1

PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # The default of 1 MB rejects scanners' ICC profiles.
Image.preinit()  # Formats are tried in order of registration, so the common ones go first.
Image.init()


def open_raster(data: bytes) -> Image.Image:
    """Parse the header of `data`. Raise if it is not a raster image or exceeds Pillow's pixel limit."""
    return Image.open(io.BytesIO(data), formats=[name for name in Image.ID if name not in NON_RASTER_FORMATS])


def read_frames(data: bytes, min_side: int = 0, min_pixel_count: int = 0) -> Iterator[Frame]:
    """Yield each frame of `data`. With either minimum, a JPEG is decoded at the smallest scale that meets it."""
    image = open_raster(data)
    if min_side or min_pixel_count:
        scale = math.sqrt(min_pixel_count / (image.width * image.height))
        width, height = (max(min_side, math.ceil(scale * side)) for side in image.size)
        image.draft(None, (width, height))
    yield _load_frame(image, data)
    # The later frames of a camera's JPEG are previews and gain maps of the first.
    for index in range(1, 1 if image.format == "MPO" else getattr(image, "n_frames", 1)):
        image.seek(index)
        yield _load_frame(image, data)


def compute_frame_range(frame: np.ndarray) -> ValueRange | None:
    """Return the value range of a high-depth frame's color channels, or None if it has no data."""
    return compute_image_range(frame[..., :3])


def convert_to_rgb(frame: Frame, value_range: ValueRange | None) -> Image.Image:
    """Map `value_range` of a high-depth frame, or else the frame's range, to 0..255. Missing data becomes black."""
    if isinstance(frame, Image.Image):
        return frame
    low, high = value_range or compute_frame_range(frame) or (0, 1)
    with np.errstate(over="ignore"):  # Fill values near the limit of float32 are clipped below.
        scaled = (frame - low) * (255 / ((high - low) or 1))
    scaled[..., 3:] = frame[..., 3:] * (255 / MAX_UINT16)
    levels = np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8)
    return _composite_to_rgb(Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels))


def _load_frame(image: Image.Image, data: bytes) -> Frame:
    if _has_16_bit_channels(image, data):
        return _mask_nodata(_decode_16_bit_channels(image, data), image)
    image.load()
    upright = image
    with suppress(Exception):  # Ignore invalid EXIF data, because the pixels are valid.
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            upright = ImageOps.exif_transpose(image)
    if image.mode in HIGH_DEPTH_MODES:
        return _mask_nodata(np.asarray(upright, np.float32)[..., None], image)
    # Seeking to the next frame would overwrite the pixels of `image`.
    return _composite_to_rgb(upright.copy() if image.format not in ("JPEG", "MPO") else upright)


def _has_16_bit_channels(image: Image.Image, data: bytes) -> bool:
    """Return whether `image` has 16-bit color channels, which Pillow would truncate to their high byte."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    if image.format == "PNG":
        return data[PNG_BIT_DEPTH_OFFSET] == 16
    return 16 in getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, ())


def _decode_16_bit_channels(image: Image.Image, data: bytes) -> np.ndarray:
    from imagecodecs import png_decode, tiff_decode  # Imported lazily, because few datasets need it.

    values = png_decode(data) if image.format == "PNG" else tiff_decode(data, index=image.tell())
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.PlanarConfiguration) == 2:
        values = np.moveaxis(values, 0, -1)
    values = values[..., [0, 0, 0, 1]] if values.shape[2] == 2 else values[..., : len(image.mode)]
    with suppress(Exception):  # Ignore invalid EXIF data.
        is_transposed, flips = divmod(image.getexif().get(ExifTags.Base.Orientation, 1) - 1, 4)
        values = np.flip(values.swapaxes(0, 1) if is_transposed == 1 else values, [(), 1, (0, 1), 0][flips])
    return values.astype(np.float32)


def _mask_nodata(values: np.ndarray, image: Image.Image) -> np.ndarray:
    """Replace the no-data value that a GeoTIFF declares with NaN."""
    with suppress(AttributeError, KeyError, ValueError), np.errstate(over="ignore"):
        nodata = np.float32(image.tag_v2[GDAL_NODATA_TAG])  # type: ignore[attr-defined]
        values = np.where(values == nodata, np.float32(np.nan), values)
    return values


def _composite_to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, BACKGROUND), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
