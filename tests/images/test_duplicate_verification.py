"""Verification of a single pair, on real photos with known edits."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from scipy import ndimage
from sklearn.datasets import load_sample_image

from hf_coreset.algorithms.local_differences import _pool_windows, select_quantile
from hf_coreset.images.duplicate_verification import ImageFile, is_edited_duplicate, is_same_image
from hf_coreset.images.registration import register_images
from tests.support.factories import encode_image

SCENE = Image.fromarray(load_sample_image("china.jpg"))
PHOTO = SCENE.resize((200, 150), box=(40, 0, 600, 420))
SKY = 160, 25


def rotate_hue(image):
    values = np.array(image.convert("HSV"))
    values[..., 0] += 40
    return Image.frombytes("HSV", image.size, values.tobytes()).convert("RGB")


def draw_mark(image, center, radius, color):
    marked = image.copy()
    ImageDraw.Draw(marked).circle(center, radius, color)
    return marked


REENCODINGS = {
    "JPEG at quality 25": lambda image: encode_image(image, "JPEG", quality=25),
    "WebP": lambda image: encode_image(image, "WEBP"),
    "half size": lambda image: encode_image(image.reduce(2), "JPEG"),
    "enlarged": lambda image: encode_image(image.resize((260, 195))),
}
GLOBAL_EDITS = {
    "mirror": ImageOps.mirror,
    "rotation": lambda image: image.rotate(270, expand=True),
    "crop": lambda image: image.crop((9, 4, 192, 141)),
    "gain": lambda image: ImageEnhance.Brightness(image).enhance(0.8),
    "gamma": lambda image: image.point(lambda level: 255 * (level / 255) ** 1.25),
    "gray": lambda image: image.convert("L"),
    "hue": rotate_hue,
}


def compare_files(first, second):
    files = ImageFile(first), ImageFile(second)
    return is_same_image(*files), is_edited_duplicate(*files)


@pytest.mark.parametrize("name", REENCODINGS)
def test_reencoding_is_the_same_image_unless_it_has_a_mark(name):
    assert compare_files(encode_image(PHOTO), REENCODINGS[name](PHOTO)) == (True, True)
    assert compare_files(encode_image(PHOTO), REENCODINGS[name](draw_mark(PHOTO, SKY, 2, "gray"))) == (False, False)


@pytest.mark.parametrize("name", GLOBAL_EDITS)
def test_global_edit_is_an_edited_duplicate_unless_it_has_a_mark(name):
    edit = GLOBAL_EDITS[name]
    for order in (1, -1):
        assert compare_files(*[encode_image(PHOTO), encode_image(edit(PHOTO), "JPEG", quality=90)][::order]) == (
            False,
            True,
        )
        marked = encode_image(edit(draw_mark(PHOTO, SKY, 2, "gray")), "JPEG", quality=90)
        assert compare_files(*[encode_image(PHOTO), marked][::order]) == (False, False)


def test_mark_of_equal_luma_is_a_difference():
    first, second = (draw_mark(PHOTO, SKY, 4, color) for color in ((200, 60, 60), (40, 141, 60)))
    assert first.convert("L") == second.convert("L")
    assert compare_files(encode_image(first), encode_image(second)) == (False, False)


def test_small_mark_in_a_large_photo_is_a_difference():
    large = SCENE.resize((2400, 1600))
    original = encode_image(large, "JPEG", quality=90)
    assert compare_files(original, encode_image(large.crop((60, 30, 2350, 1500)), "JPEG")) == (False, True)
    assert compare_files(original, encode_image(draw_mark(large, (2000, 200), 2, "gray"), "JPEG")) == (False, False)


@given(st.integers(4, 195), st.integers(4, 145))
def test_inverted_patch_is_detected_anywhere(x, y):
    patch_color = "black" if PHOTO.convert("L").getpixel((x, y)) > 127 else "white"
    marked = encode_image(draw_mark(PHOTO, (x, y), 3, patch_color), "JPEG", quality=80)
    assert not is_same_image(ImageFile(encode_image(PHOTO, "JPEG", quality=92)), ImageFile(marked))


@given(st.lists(st.integers(0, 14), min_size=4, max_size=4))
def test_registration_recovers_a_crop_to_a_fraction_of_a_pixel(margins):
    box = np.add([0, 0, *PHOTO.size], np.multiply(margins, [1, 1, -1, -1]))
    transform = register_images(PHOTO, ImageOps.mirror(PHOTO.crop(box.tolist())))
    np.testing.assert_allclose((transform.compute_overlaps()[0] * PHOTO.size).ravel(), box, atol=0.3)


@given(st.integers(5, 12), st.integers(5, 12), st.integers(1, 3))
def test_pooling_and_quantiles_match_scipy_and_numpy(height, width, stride):
    values = np.random.default_rng(0).random((height, width))
    expected = ndimage.maximum_filter(values, 3)[1:-1:stride, 1:-1:stride]
    assert np.array_equal(_pool_windows(np.maximum, values, 3, stride), expected)
    assert select_quantile(values, 0.85) == np.quantile(values, 0.85, method="nearest")


@pytest.mark.parametrize("size", [(1, 1), (1000, 1), (7, 300)])
def test_image_too_small_to_verify_is_no_duplicate(size):
    assert compare_files(encode_image(PHOTO.resize(size)), encode_image(PHOTO.resize(size), "JPEG")) == (False, False)
