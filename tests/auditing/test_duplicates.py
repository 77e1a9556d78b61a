"""Ordinary datasets of similar images, in which the audit must keep every good row and still find the duplicates."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageFont, ImageOps
from sklearn.datasets import load_sample_image

from hf_coreset.algorithms.flags import DROPPED_FIRST, Flag
from tests.support.audit_factories import (
    audit_files,
    draw_defect,
    encode_photos,
    encode_solid_color,
    list_flagged_rows,
    make_labels,
    make_photo,
)
from tests.support.factories import encode_image


def list_dropped_rows(findings):
    return np.flatnonzero(np.isin(findings.flags, DROPPED_FIRST)).tolist()


def add_noise(image, seed, deviation=3):
    pixels = np.asarray(image) + np.random.default_rng(seed).normal(0, deviation, (image.height, image.width, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def make_form(amount):
    page = Image.new("RGB", (300, 400), "white")
    page.paste(make_photo(0, side=80), (20, 20))
    draw = ImageDraw.Draw(page)
    for line_index, text in enumerate(["Invoice", "Paper, 500 sheets", "Toner, black", f"Total {amount}"]):
        draw.text((24, 150 + 40 * line_index), text, "black", ImageFont.load_default(13))
        draw.line((20, 175 + 40 * line_index, 280, 175 + 40 * line_index), "gray")
    return page


CLASS_EDITS = {
    "defect": draw_defect,
    "rotation": lambda image: image.rotate(180),
    "mirror": ImageOps.mirror,
    "color": lambda image: Image.merge("RGB", image.split()[::-1]),
    "exposure": lambda image: ImageEnhance.Brightness(image).enhance(0.9),
    "noise": lambda image: add_noise(image, image.getpixel((0, 0)), deviation=15),
}


@pytest.mark.parametrize("edit_name", CLASS_EDITS)
def test_edit_between_classes_keeps_both_rows_in_one_related_group(edit_name):
    edited = [encode_image(CLASS_EDITS[edit_name](make_photo(row))) for row in range(4)]
    findings = audit_files([*encode_photos(45), *edited], [*make_labels(45), 1, 2, 0, 1])
    assert list_dropped_rows(findings) == [] and (findings.duplicate_groups["train"] == -1).all()
    assert findings.related_groups["train"].tolist() == [*range(4), *[-1] * 41, *range(4)]
    assert findings.label_quality.min() >= 0.5 and (findings.suggested_labels == -1).all()


@pytest.mark.parametrize(("edit_name", "expected"), [("rotation", [0]), ("color", [0]), ("defect", [])])
def test_edit_within_a_class_is_a_leak_only_if_it_is_global(edit_name, expected):
    test = [
        encode_image(CLASS_EDITS[edit_name](make_photo(0).convert("L").convert("RGB"))),
        encode_image(make_photo(1).rotate(90)),
    ]
    assert list_dropped_rows(audit_files(list(encode_photos(30)), make_labels(30), [0, 2], test=test)) == expected


def test_unlabelled_test_row_is_no_leak_where_edits_change_the_class():
    mirrored = [encode_image(ImageOps.mirror(make_photo(row))) for row in range(6)]
    findings = audit_files(
        [*encode_photos(30), *mirrored[:4]], [0] * 30 + [1] * 4, test=[*mirrored[4:], encode_photos(30)[9]]
    )
    assert list_dropped_rows(findings) == [9]


def test_forms_that_differ_in_one_digit_are_kept_and_a_recompressed_one_is_flagged():
    forms = [encode_image(make_form(amount), "JPEG", quality=90) for amount in range(120, 125)]
    duplicate = encode_image(make_form(122), "JPEG", quality=50)
    findings = audit_files([*forms[:4], duplicate, *encode_photos(30)], [3] * 5 + make_labels(30), [3], test=forms[4:])
    assert list_dropped_rows(findings) == [4]
    assert findings.duplicate_groups["train"][:5].tolist() == [-1, -1, 0, -1, 0]


def test_frames_of_a_fixed_camera_are_kept_and_the_holdout_may_divide_them():
    frames = [add_noise(make_photo(500, side=96), seed) for seed in range(18)]
    for index, frame in enumerate(frames[:6]):
        ImageDraw.Draw(frame).ellipse((10 + 12 * index, 40, 18 + 12 * index, 46), "black")
    findings = audit_files([*map(encode_image, frames), *encode_photos(30)], [3] * 6 + [4] * 12 + make_labels(30))
    assert list_dropped_rows(findings) == []
    assert findings.duplicate_groups["train"][:18].tolist() == [-1] * 6 + [0] * 12
    assert (findings.related_groups["train"] == -1).all()
    assert any("most rows of 1 class (e)" in note for note in findings.notes)


def test_mostly_flagged_class_keeps_all_but_its_exact_duplicates():
    recompressed = [encode_image(make_photo(row), "JPEG", quality=90) for row in range(6)]
    findings = audit_files([*encode_photos(45), *recompressed, recompressed[0]], [*make_labels(45), *[3] * 7])
    assert list_dropped_rows(findings) == list_flagged_rows(findings, Flag.COPY) == [51]


def test_overlapping_tiles_are_not_duplicates():
    scene = Image.fromarray(load_sample_image("china.jpg"))
    tiles = [encode_image(scene.crop((left, 200, left + 100, 300))) for left in range(0, 400, 15)]
    assert list_dropped_rows(audit_files(tiles)) == []


@pytest.mark.parametrize("textured_count", [0, 12, 30])
def test_low_contrast_is_blank_only_where_it_is_atypical_for_the_class(textured_count):
    surfaces = [encode_image(add_noise(Image.new("RGB", (96, 96), (level,) * 3), level, 2)) for level in range(90, 98)]
    textured = [encode_image(make_photo(seed)) for seed in range(100, 100 + textured_count)]
    labels = [0, *[3] * (8 + textured_count), *make_labels(60)]
    findings = audit_files([encode_solid_color(0, 0, 0), *surfaces, *textured, *encode_photos(60)], labels)
    assert list_flagged_rows(findings, Flag.BLANK) == [0]


def test_repeated_placeholder_is_blank_but_a_page_with_small_print_is_not():
    page = Image.new("RGB", (1200, 1600), "white")
    ImageDraw.Draw(page).text((600, 800), "7", "black")
    findings = audit_files(
        [encode_image(page), *[encode_solid_color(255, 255, 255)] * 6, *encode_photos(45)], [0] * 7 + make_labels(45)
    )
    assert list_dropped_rows(findings) == list_flagged_rows(findings, Flag.BLANK) == [1, 2, 3, 4, 5, 6]


def test_files_with_one_cover_page_are_duplicates_only_if_every_page_matches():
    def encode_document(page_seeds, **settings):
        return encode_image(
            make_photo(500), "TIFF", save_all=True, append_images=list(map(make_photo, page_seeds)), **settings
        )

    documents = [encode_document(seeds) for seeds in ([501], [502], [501, 502], [])]
    duplicates = [encode_document([501], compression="tiff_lzw"), encode_document([502], compression="jpeg")]
    findings = audit_files([*documents, *duplicates, *encode_photos(20)])
    assert findings.duplicate_groups["train"][:6].tolist() == [0, 1, -1, -1, 0, 1]


@pytest.mark.parametrize("splits", [{}, {"test": [b"unreadable"]}, {"extra": list(encode_photos(1))}])
def test_missing_evaluation_split_is_reported(splits):
    assert "Leak detection was skipped" in audit_files(list(encode_photos(5)), **splits).notes[-1]
    assert "Leak" not in " ".join(audit_files(list(encode_photos(5)), test=list(encode_photos(1))).notes)
