"""Thumbnail mismatches and spectra under changes of orientation."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.datasets import load_sample_image

from hf_coreset.algorithms.alignment import SIDE, compute_mismatches
from hf_coreset.algorithms.duplicate_search import compute_spectra

SCENE = Image.fromarray(load_sample_image("china.jpg")).convert("L")
BOX = (100, 80, 400, 380)


def make_thumbnail(box):
    return np.asarray(SCENE.resize((SIDE, SIDE), box=tuple(box)))[None]


def reorient_images(images, rotation_count, is_mirrored):
    return np.rot90(images[:, :, ::-1] if is_mirrored else images, rotation_count, axes=(1, 2))


@given(st.lists(st.integers(0, 20), min_size=4, max_size=4), st.integers(0, 3), st.booleans())
def test_small_crop_is_aligned_in_any_orientation(margins, rotation_count, is_mirrored):
    crop = make_thumbnail(np.add(BOX, np.multiply(margins, [1, 1, -1, -1])).tolist())
    assert compute_mismatches(make_thumbnail(BOX), reorient_images(crop, rotation_count, is_mirrored))[0, 0] < 0.1


def test_distinct_and_blank_images_do_not_match():
    blank = np.full((1, SIDE, SIDE), 77, np.uint8)
    assert compute_mismatches(make_thumbnail(BOX), make_thumbnail((340, 120, 640, 420)), reject_early=False)[0, 0] > 0.5
    assert compute_mismatches(blank, blank, reject_early=False).tolist() == [[1, 1]]


@given(st.integers(0, 3), st.booleans())
def test_spectrum_is_invariant_to_orientation_and_contrast(rotation_count, is_mirrored):
    thumbnail = make_thumbnail(BOX)
    edited = reorient_images(thumbnail, rotation_count, is_mirrored) * 0.5 + 9
    np.testing.assert_allclose(compute_spectra(edited), compute_spectra(thumbnail), atol=1e-4)
