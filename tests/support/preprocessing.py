"""Datasets of raw image files, and their preprocessed pixels."""

from pathlib import Path

import datasets
import numpy as np

from hf_coreset.data.cache import Cache
from hf_coreset.data.source import load_source
from hf_coreset.images.decoding import Shape
from hf_coreset.options import ReadingOptions
from hf_coreset.preprocessing import pipeline
from tests.support import factories

HALF_WHITE = np.repeat(np.array([[0, 255]], np.uint8), 8, 1).repeat(16, 0)  # Black on the left, white on the right.


def make_file_dataset(files):
    features = datasets.Features(img=datasets.Image(), label=datasets.ClassLabel(names=factories.CLASS_NAMES))
    cells = [
        data and {"bytes": data, "path": f"{row}.img"} if data != b"" else {"bytes": b"", "path": "empty.png"}
        for row, data in enumerate(files)
    ]
    return datasets.Dataset.from_dict({"img": cells, "label": [row % 3 for row in range(len(files))]}, features)


def preprocess_pixels(source, size=16):
    return pipeline.preprocess_split(source, "train", [pipeline.OutputSpec(Shape(size))])[0]


def preprocess_dataset(dataset, size=16, max_bytes=10**9):
    source = load_source(dataset, ReadingOptions(), Cache(Path("cache").absolute(), max_bytes))
    return preprocess_pixels(source, size)


def read_pixels(preprocessed):
    return preprocessed.open_array()[preprocessed.row_indices]


def create_tile(seed):
    values = np.random.default_rng(seed).random((32, 32), np.float32)
    values[-1, -2:] = 0, 1
    return values
