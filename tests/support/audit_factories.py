"""Synthetic images, and an audit of them with the real decoder and a weak random backbone."""

import uuid
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from hf_coreset.auditing.findings import audit_splits
from hf_coreset.data.targets import Classes, Targets
from hf_coreset.images.decoding import IMAGE_STATISTICS_DTYPE, Shape, decode_images
from hf_coreset.preprocessing.results import PreprocessedSplit
from tests.support.factories import encode_image

RANDOM_FILTERS = np.random.default_rng(0).normal(size=(27, 16))
CLASSES = Classes(names=list("abcdefghij"))


def make_photo(seed, label=None, side=64):
    """Return a random texture that is tinted by `label`, which defaults to `seed`."""
    pixels = np.random.default_rng(seed).integers(0, 150, (12, 12, 3), np.uint8)
    pixels[..., (seed if label is None else label) % 3] += 100
    return Image.fromarray(pixels).resize((side, side), Image.Resampling.BICUBIC)


@cache
def encode_photos(count):
    return tuple(encode_image(make_photo(seed)) for seed in range(count))


def make_labels(count):
    """Return the correct labels of `encode_photos(count)`."""
    return [row % 3 for row in range(count)]


def encode_solid_color(*color):
    return encode_image(Image.new("RGB", (16, 16), color))


def draw_defect(image):
    defective = image.copy()
    ImageDraw.Draw(defective).line((20, 30, 34, 33), "white", 2)
    return defective


def preprocess_files(files):
    decoded = decode_images(files, [Shape(16, is_for_audit=True)], None)
    windows = np.lib.stride_tricks.sliding_window_view(decoded.pixels[0] / 255 - 0.5, (3, 3), (1, 2))
    records = np.zeros(len(files), [("features", "<f2", (16,)), *IMAGE_STATISTICS_DTYPE.descr])
    records[list(IMAGE_STATISTICS_DTYPE.names)] = decoded.statistics
    records["features"] = np.maximum(windows.reshape(len(files), 14 * 14, 27) @ RANDOM_FILTERS, 0).mean(axis=1)
    path = Path(f"{uuid.uuid4()}.npy")
    np.save(path, records)
    return PreprocessedSplit(np.arange(len(files)), [path], decoded.unreadable, None)


def audit_files(train, labels=None, test_labels=None, **other_splits):
    """Audit the image files `train`. `labels` may be `Targets`. Only the split `test` is an evaluation split."""
    splits = other_splits | {"train": train}
    targets = {name: Targets.from_labels(Classes(), np.full(len(files), -1)) for name, files in splits.items()}
    if labels is not None:
        targets["train"] = labels if isinstance(labels, Targets) else Targets.from_labels(CLASSES, np.array(labels))
    if test_labels is not None:
        targets["test"] = Targets.from_labels(CLASSES, np.array(test_labels))
    file_sizes = {name: np.array([len(file) for file in files], int) for name, files in splits.items()}
    preprocessed = {name: preprocess_files(files) for name, files in splits.items()}

    def open_files(rows_by_split):
        requested = {(split, row): splits[split][row] for split, rows in rows_by_split.items() for row in rows}
        return nullcontext(lambda split, row: requested[split, row])

    return audit_splits(preprocessed, "train", targets, file_sizes, ["test"], None, open_files)


def list_flagged_rows(findings, flag):
    return np.flatnonzero(findings.flags == flag).tolist()
