"""The values that images with more than 8 bits map to black and white."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_coreset import audit
from hf_coreset.images.value_ranges import combine_image_ranges, compute_image_range
from tests.support import factories
from tests.support.factories import encode_image
from tests.support.preprocessing import HALF_WHITE, create_tile, make_file_dataset, preprocess_dataset, read_pixels

FLOAT32_MIN = float(np.finfo(np.float32).min)


@pytest.mark.parametrize(
    ("low", "high", "dtype", "format"), [(300, 4095, np.uint16, "PNG"), (0, 1, np.float32, "TIFF")]
)
def test_high_depth_images_use_the_dataset_range(low, high, dtype, format):
    files = [
        factories.encode_image(np.where(HALF_WHITE, top, low).astype(dtype), format)
        for top in (high, low + (high - low) / 5)
    ]
    pixels = read_pixels(preprocess_dataset(make_file_dataset(files)))
    assert pixels[:, 0, [0, -1], 0].tolist() == [[0, 255], [0, 51]]


@pytest.mark.parametrize(
    ("fill_value", "pixel_count", "tags"),
    [
        (-9999, 500, {42113: "-9999"}),
        (-0.5, 500, {42113: "-0.5"}),
        (-9999, 1024, {42113: "-9999"}),
        (-9999, 500, {}),
        (FLOAT32_MIN, 500, {}),
        (np.nan, 1024, {}),
        (65535, 500, {}),
        ([40, 700, -12], 3, {}),
    ],
)
def test_missing_data_and_extreme_pixels_do_not_set_the_range(fill_value, pixel_count, tags):
    tiles = [create_tile(seed) for seed in range(3)]
    tiles[0].flat[:pixel_count] = fill_value
    preprocessed = preprocess_dataset(
        make_file_dataset([encode_image(tile, "TIFF", tiffinfo=tags) for tile in tiles]), size=32
    )
    assert preprocessed.value_range == (0, 1) and not preprocessed.unreadable_reasons
    assert np.array_equal(read_pixels(preprocessed)[1, ..., 0], np.rint(255 * tiles[1]))


def test_image_on_another_scale_does_not_set_the_range():
    assert combine_image_ranges([(0, 1)] * 19 + [(0.5, 10_000)]) == (0, 1)


@given(st.floats(-1e4, 1e4), st.floats(1, 1e4), st.integers(0, 100))
def test_range_of_clean_data_is_its_minimum_and_maximum(offset, scale, seed):
    values = offset + scale * np.random.default_rng(seed).normal(size=(32, 32))
    assert compute_image_range(values) == (values.min(), values.max())


def test_small_shape_on_a_constant_background_sets_the_range():
    values = np.zeros((64, 64))
    values[0, :3] = 900, 1000, 4000
    assert compute_image_range(values) == (0, 4000)


def test_audit_prints_the_range(model, capsys):
    audit(
        make_file_dataset([encode_image(300 + 100 * create_tile(seed), "TIFF") for seed in range(6)]),
        feature_model=model,
    )
    assert "scaled from 300 (black) to 400 (white)" in capsys.readouterr().out
