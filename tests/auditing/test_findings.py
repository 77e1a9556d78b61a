"""The audit of synthetic datasets with injected duplicates, leaks, label errors and blank images."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from sklearn.datasets import load_digits, load_sample_image

from hf_coreset.algorithms import alignment, thumbnail_matching
from hf_coreset.algorithms.flags import Flag
from hf_coreset.data.targets import Classes, Targets
from tests.support.audit_factories import (
    audit_files,
    encode_photos,
    encode_solid_color,
    list_flagged_rows,
    make_labels,
    make_photo,
)
from tests.support.factories import encode_image, make_image_bytes

EDITS = {
    "same pixels": lambda image: encode_image(image, "BMP"),
    "resized": lambda image: encode_image(image.resize((40, 40))),
    "recompressed": lambda image: encode_image(image, "JPEG", quality=50),
    "brighter": lambda image: encode_image(ImageEnhance.Brightness(image).enhance(1.15)),
    "gray": lambda image: encode_image(image.convert("L")),
    "cropped": lambda image: encode_image(image.crop((4, 2, 61, 60))),
    "mirrored": lambda image: encode_image(ImageOps.mirror(image), "JPEG"),
    "rotated": lambda image: encode_image(image.rotate(90), "JPEG"),
}


def test_edited_duplicate_is_grouped_only_with_its_original():
    duplicates = [edit(make_photo(row)) for row, edit in enumerate(EDITS.values())]
    findings = audit_files([*encode_photos(40), *duplicates])
    assert findings.duplicate_groups["train"].tolist() == [*range(8), *[-1] * 32, *range(8)]
    assert sorted(row % 40 for row in list_flagged_rows(findings, Flag.COPY)) == list(range(8))


def test_tiles_of_a_real_photo_are_grouped_only_with_their_duplicates():
    scene = Image.fromarray(load_sample_image("china.jpg"))
    tiles = [scene.crop((x, y, x + 64, y + 64)) for x in range(0, 576, 64) for y in range(230, 360, 64)]
    duplicates = [edit(tiles[row]) for row, edit in enumerate(EDITS.values())]
    groups = audit_files([*map(encode_image, tiles), *duplicates]).duplicate_groups["train"]
    assert groups.tolist() == [*range(8), *[-1] * (len(tiles) - 8), *range(8)]


def test_original_has_highest_resolution_then_largest_file():
    sizes = [encode_image(make_photo(100, side=side)) for side in (48, 96, 64)]
    qualities = [encode_image(make_photo(101), "JPEG", quality=quality) for quality in (60, 75, 95)]
    assert list_flagged_rows(audit_files([*sizes, *qualities, *encode_photos(20)]), Flag.COPY) == [0, 2, 3, 4]


@pytest.mark.parametrize("count", [8, 40, 150])
def test_many_edited_duplicates_form_one_group(count):
    edits = list(EDITS.values())
    duplicates = [
        edits[row % 8](make_photo(100, side=64 + row // 8 % 4).point(lambda level, row=row: level - row // 32))
        for row in range(count)
    ]
    findings = audit_files([*duplicates, *encode_photos(40)])
    assert findings.duplicate_groups["train"].tolist() == [0] * count + [-1] * 40
    assert len(list_flagged_rows(findings, Flag.COPY)) == count - 1


def test_identical_files_are_never_compared(monkeypatch):
    pair_counts = []

    def count_and_compare(first, *args):
        pair_counts.append(len(first))
        return alignment.compute_mismatches(first, *args)

    monkeypatch.setattr(thumbnail_matching, "compute_mismatches", count_and_compare)
    findings = audit_files([make_image_bytes(0, row % 10) for row in range(3000)])
    assert findings.duplicate_groups["train"].tolist() == list(range(10)) * 300
    assert list_flagged_rows(findings, Flag.COPY) == list(range(10, 3000)) and sum(pair_counts) <= 45


def test_panning_video_frames_do_not_chain():
    scene = Image.fromarray(load_sample_image("china.jpg"))
    step = 4
    side = 128
    findings = audit_files([encode_image(scene.crop((x, 200, x + side, 200 + side))) for x in range(0, 320, step)])
    groups = findings.duplicate_groups["train"]
    dropped = list_flagged_rows(findings, Flag.COPY)
    assert len(dropped) >= 40
    for row in dropped:
        (kept,) = np.flatnonzero((groups == groups[row]) & (findings.flags != Flag.COPY))
        assert abs(kept - row) * step <= side / 10


def test_leak_flags_training_row_even_at_higher_resolution():
    test = [encode_image(make_photo(200)), encode_image(make_photo(3, side=32)), encode_image(make_photo(200))]
    findings = audit_files(
        [*encode_photos(20), EDITS["mirrored"](make_photo(3))],
        [*make_labels(20), 0],
        test=test,
        extra=[encode_photos(20)[5]],
    )
    assert list_flagged_rows(findings, Flag.LEAK) == [3, 20] and not list_flagged_rows(findings, Flag.COPY)
    assert findings.duplicate_groups["train"][[3, 5, 20]].tolist() == [0, 1, 0]
    assert (findings.duplicate_groups["test"].tolist(), findings.duplicate_groups["extra"].tolist()) == ([2, 0, 2], [1])


def test_conflict_flags_all_labelled_duplicates_but_no_unlabelled_one():
    extra = [EDITS["resized"](make_photo(0)), encode_photos(1)[0], encode_image(make_photo(1, side=128))]
    findings = audit_files([*encode_photos(30), *extra], [*make_labels(30), 1, 0, -1])
    assert list_flagged_rows(findings, Flag.CONFLICT) == [0, 30, 31]
    assert findings.label_quality[30] < 0.5 < findings.label_quality[0]
    assert list_flagged_rows(findings, Flag.COPY) == [32] and np.isnan(findings.label_quality[32])


def test_classes_that_differ_by_a_small_mark_are_not_conflicts():
    boards = [make_photo(7).point(lambda value, row=row: value - row) for row in range(30)]
    for row, board in enumerate(boards):
        board.putpixel((10 + 20 * (row % 3), 30), (0, 0, 0))
    findings = audit_files([*map(encode_image, boards), encode_image(boards[0])], [*make_labels(30), 0])
    assert not list_flagged_rows(findings, Flag.CONFLICT) and list_flagged_rows(findings, Flag.COPY) == [30]


def test_label_errors_get_suggestions_despite_duplicates_with_the_same_error():
    labels = [1, 2, 0, *make_labels(60)[3:]]
    findings = audit_files([*encode_photos(60), *encode_photos(1) * 30], labels + [1] * 30)
    assert list_flagged_rows(findings, Flag.WRONG_LABEL) == [0, 1, 2]
    assert findings.suggested_labels.tolist() == [0, 1, 2] + [-1] * 87
    assert (findings.label_quality[60:] == findings.label_quality[0]).all()
    assert findings.label_quality[:3].max() < 0.5 < findings.label_quality[3:60].min()


def test_blank_takes_precedence_over_duplicate_and_atypical_image_is_an_outlier():
    speckled = np.random.default_rng(0).integers(252, 256, (32, 32, 3), np.uint8)
    checkerboard = (np.indices((16, 16)).sum(axis=0) % 2 * 255).astype(np.uint8)
    findings = audit_files(
        [
            encode_solid_color(0, 0, 0),
            encode_solid_color(0, 0, 0),
            encode_image(speckled),
            encode_image(checkerboard),
            *encode_photos(60),
        ]
    )
    assert (list_flagged_rows(findings, Flag.BLANK), list_flagged_rows(findings, Flag.OUTLIER)) == ([0, 1, 2], [3])


def test_class_of_solid_colors_is_not_blank():
    findings = audit_files(
        [*encode_photos(30), *(encode_solid_color(row, row, row) for row in range(8)), encode_solid_color(9, 0, 0)],
        [*make_labels(30), *[3] * 8, 0],
    )
    assert list_flagged_rows(findings, Flag.BLANK) == [38]


def encode_product_photo(row):
    """Return a constant outline on white, with a print that depends on `row`."""
    image = Image.new("RGB", (64, 64), "white")
    ImageDraw.Draw(image).rectangle((14, 8, 50, 56), (60, 60, 90))
    image.paste(make_photo(row, side=20), (22, 20))
    return encode_image(image)


DISTINCT_IMAGES = {
    "noise": lambda: [make_image_bytes(row % 3, row) for row in range(60)],
    "swatches": lambda: [encode_solid_color(*np.roll([200, row, 30], row)) for row in range(60)],
    "products on white": lambda: [encode_product_photo(row) for row in range(60)],
    "digits": lambda: [encode_image((digit * 255 / 16).astype(np.uint8)) for digit in load_digits().images[:400]],
}


@pytest.mark.parametrize("name", DISTINCT_IMAGES)
def test_similar_distinct_images_are_neither_duplicates_nor_blank(name):
    findings = audit_files(DISTINCT_IMAGES[name]())
    assert np.mean(findings.duplicate_groups["train"] >= 0) <= 0.02
    assert not list_flagged_rows(findings, Flag.BLANK) and len(list_flagged_rows(findings, Flag.OUTLIER)) <= 5


def test_multi_label_rows_conflict_as_sets_and_skip_label_error_detection():
    row_indices = np.array([0, 0, 1, 1, 2, 2, 3])
    class_indices = np.array([0, 1, 0, 1, 0, 1, 0])
    targets = Targets.from_pairs(
        Classes(names=["a", "b"], is_multi_label=True), row_indices, class_indices, np.ones(4, bool)
    )
    findings = audit_files([encode_photos(2)[row] for row in (0, 0, 1, 1)], targets)
    assert findings.flags.tolist() == [Flag.NONE, Flag.COPY, Flag.CONFLICT, Flag.CONFLICT]
    assert np.isnan(findings.label_quality).all() and "multi-label" in findings.notes[0]


@pytest.mark.parametrize("count", [0, 1, 2, 3, 9])
def test_tiny_splits_and_unreadable_rows_have_no_findings(count):
    findings = audit_files(
        [b"corrupt", *encode_photos(count), b"corrupt"], make_labels(count + 2), test=[b"corrupt"], extra=[]
    )
    assert not findings.flags.any() and findings.duplicate_groups["train"].tolist() == [-1] * (count + 2)
    assert findings.duplicate_groups["test"].tolist() == [-1] and np.isnan(findings.label_quality[[0, -1]]).all()
