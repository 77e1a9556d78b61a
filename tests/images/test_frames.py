"""Frames keep their bit depth and orientation, and only raster formats are opened."""

import io

import imagecodecs
import numpy as np
import pytest
from PIL import EpsImagePlugin, Image, ImageOps

from hf_coreset.images.decoding import Shape, decode_images
from tests.support.audit_factories import make_photo
from tests.support.factories import encode_image
from tests.support.preprocessing import make_file_dataset, preprocess_dataset, read_pixels

RGB_ENCODERS = {
    "PNG": imagecodecs.png_encode,
    "PNG with alpha": lambda values: imagecodecs.png_encode(np.dstack([values, np.full((16, 16), 65535, np.uint16)])),
    "TIFF": lambda values: imagecodecs.tiff_encode(values, photometric="rgb", compression="lzw"),
    "planar TIFF": lambda values: imagecodecs.tiff_encode(
        np.moveaxis(values, 2, 0).copy(), photometric="rgb", planarconfig="separate"
    ),
}


@pytest.mark.parametrize("name", RGB_ENCODERS)
def test_12_bit_rgb_keeps_its_contrast(name):
    values = np.random.default_rng(0).integers(0, 4096, (16, 16, 3), np.uint16)
    values[0, :2, 0] = 0, 4095
    pixels = read_pixels(preprocess_dataset(make_file_dataset([bytes(RGB_ENCODERS[name](values))])))
    np.testing.assert_allclose(pixels[0], values * (255 / 4095), atol=0.501)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_16_bit_rgb_orientation_matches_8_bit_rgb(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    with_exif = encode_image(make_photo(0, side=16), exif=exif)
    start = with_exif.index(b"eXIf") - 4
    exif_chunk = with_exif[start : start + 12 + int.from_bytes(with_exif[start : start + 4])]
    plain = bytes(imagecodecs.png_encode(np.asarray(make_photo(0, side=16)).astype(np.uint16) * 257))
    pixels = decode_images([plain[:33] + exif_chunk + plain[33:]], [Shape(16)], (0, 65535)).pixels[0][0]
    assert np.array_equal(pixels, ImageOps.exif_transpose(Image.open(io.BytesIO(with_exif))))


def test_postscript_is_never_interpreted(monkeypatch):
    monkeypatch.setattr(EpsImagePlugin, "Ghostscript", lambda *args: pytest.fail("Ghostscript was called."))
    assert "not a raster image" in decode_images([encode_image(make_photo(0), "EPS")], [Shape(16)], None).unreadable[0]
