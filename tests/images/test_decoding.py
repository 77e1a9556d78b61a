"""Image modes, transparency, orientation, fit and pixel hashes."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from hf_coreset.images.decoding import Shape, decode_images
from tests.support import factories
from tests.support.audit_factories import make_photo
from tests.support.factories import encode_image
from tests.support.preprocessing import HALF_WHITE, create_tile


def decode_file(data):
    decoded = decode_images([data], [Shape(16)], None)
    assert not decoded.unreadable
    return decoded.pixels[0][0]


def compute_pixel_hashes(*files):
    decoded = decode_images(files, [Shape(16, is_for_audit=True)], None)
    assert not decoded.unreadable
    return decoded.statistics["pixel_hash"].tolist()


@pytest.mark.parametrize("mode", ["L", "LA", "P", "1", "CMYK", "RGBA", "RGB"])
def test_all_modes_decode_to_equal_pixels(mode):
    assert (
        decode_file(factories.encode_image(Image.fromarray(HALF_WHITE).convert(mode), "TIFF")) == HALF_WHITE[..., None]
    ).all()


@pytest.mark.parametrize("gray_level", [0, 255])
def test_alpha_only_shape_is_visible(gray_level):
    pixels = decode_file(factories.encode_image(np.dstack([np.full((16, 16, 3), gray_level, np.uint8), HALF_WHITE])))
    assert (pixels[0, 0, 0], pixels[0, -1, 0]) == (128, gray_level)


def test_exif_orientation_is_applied_and_invalid_exif_is_ignored():
    exif = Image.Exif()
    exif[0x0112] = 6
    upright = decode_file(factories.encode_image(HALF_WHITE, "JPEG", exif=exif, quality=100))
    assert upright[:7].max() < 9 and upright[9:].min() > 246
    assert (
        decode_file(factories.encode_image(HALF_WHITE, exif=b"Exif\0\0not a TIFF header")) == HALF_WHITE[..., None]
    ).all()


def test_oversized_image_is_rejected_from_its_header():
    data = bytearray(factories.encode_image(HALF_WHITE))
    data[16:24] = struct.pack(">II", 50_000, 50_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    assert "exceeds limit" in decode_images([bytes(data)], [Shape(16)], None).unreadable[0]


@pytest.mark.parametrize(("fit", "left_edge"), [("whole", 255), ("crop", 0)])
def test_fit_resizes_or_crops_a_wide_image(fit, left_edge):
    wide = np.pad(np.zeros((16, 24), np.uint8), ((0, 0), (12, 12)), constant_values=255)
    assert decode_images([factories.encode_image(wide)], [Shape(16, fit)], None).pixels[0][0, 0, 0, 0] == left_edge


def test_equal_pixels_hash_equally_in_jpeg_and_png():
    jpeg = encode_image(make_photo(0, side=512), "JPEG")
    pixels = np.array(Image.open(io.BytesIO(jpeg)))
    png = encode_image(pixels)
    pixels[100, 100, 0] ^= 1
    hashes = compute_pixel_hashes(jpeg, png, encode_image(pixels))
    assert hashes[0] == hashes[1] != hashes[2]


def test_hash_covers_the_size_and_the_unscaled_values():
    black_images = [encode_image(Image.new("RGB", size)) for size in ((10, 20), (20, 10))]
    assert (
        len(set(compute_pixel_hashes(*black_images, *(encode_image(create_tile(0) * k, "TIFF") for k in (1, 2))))) == 4
    )


@pytest.mark.parametrize("format", ["TIFF", "GIF", "PNG", "WEBP"])
def test_hash_covers_every_frame_and_training_reads_the_first(format):
    files = [
        encode_image(make_photo(0), format, save_all=True, append_images=[make_photo(1), make_photo(last)])
        for last in (2, 3)
    ]
    assert len(set(compute_pixel_hashes(*files))) == 2
    pixels = decode_images(files, [Shape(64, is_for_audit=True), Shape(64)], None).pixels[1]
    assert np.array_equal(pixels[0], Image.open(io.BytesIO(files[0])).convert("RGB"))


def test_corrupt_later_frame_leaves_the_row_readable():
    files = [
        encode_image(make_photo(0), "TIFF", save_all=True, append_images=[make_photo(seed)])[:-2000] for seed in (1, 2)
    ]
    assert len(set(compute_pixel_hashes(*files))) == 2


def test_png_with_a_large_icc_profile_is_read():
    assert (
        len(
            set(
                compute_pixel_hashes(
                    encode_image(make_photo(0)), encode_image(make_photo(0), icc_profile=bytes(3_000_000))
                )
            )
        )
        == 1
    )
