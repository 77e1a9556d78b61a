"""The results of preprocessing: the resized pixels or the features of a split's images."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from datasets import Dataset

from hf_coreset.data.index_verifier import read_verified_images
from hf_coreset.images.decoding import DECODER_VERSION, Shape, decode_images
from hf_coreset.images.value_ranges import ValueRange
from hf_coreset.preprocessing.sharded_array import ShardedArray


@dataclass
class OnDemandArray:
    """Decodes images whenever it is indexed. It replaces a `ShardedArray` of pixels that exceeds the cache limit."""

    images: Dataset  # The image column only.
    shape: Shape
    value_range: ValueRange | None
    split: str
    index: pa.Table

    def __getitem__(self, row_indices: Any) -> np.ndarray:
        files = read_verified_images(self.images, self.index, row_indices, self.split)
        return decode_images(files, [self.shape], self.value_range).pixels[0]


@dataclass
class PreprocessedSplit:
    row_indices: np.ndarray  # Sorted.
    paths: list[Path]  # One .npy file for each shard.
    unreadable_reasons: dict[int, str]  # By row index.
    value_range: ValueRange | None
    embedding_seconds: float = 0  # The original cost, also for features that come from the cache.
    on_demand_array: OnDemandArray | None = None
    decoder_version: int = DECODER_VERSION

    @property
    def readable_indices(self) -> np.ndarray:
        return self.row_indices[~np.isin(self.row_indices, list(self.unreadable_reasons))]

    def open_array(self, field: str | None = None) -> Any:
        """Return the pixels by row index, or the `field` that is "features" or part of `IMAGE_STATISTICS_DTYPE`."""
        has_gaps = len(self.row_indices) > 0 and self.row_indices[-1] >= len(self.row_indices)
        return self.on_demand_array or ShardedArray(self.paths, field, self.row_indices if has_gaps else None)

    def exclude_rows(self, row_indices: np.ndarray) -> Self:
        """Return a copy in which `row_indices` count as unreadable."""
        reasons = dict.fromkeys(row_indices.tolist(), "excluded") | self.unreadable_reasons
        return replace(self, unreadable_reasons=reasons)


@dataclass
class ReuseIndex:
    """Looks up the preprocessed rows of a previous run by image hash."""

    preprocessed: PreprocessedSplit
    hashes: np.ndarray  # By row index of the previous run.

    @cached_property
    def values(self) -> ShardedArray:
        return self.preprocessed.open_array()

    @cached_property
    def _rows_by_hash(self) -> dict[bytes, int]:
        return {self.hashes[row].tobytes(): row for row in self.preprocessed.readable_indices.tolist()}

    def find_rows(self, hashes: np.ndarray) -> np.ndarray:
        """Return the previous row index for each of `hashes`, or -1 for a new image."""
        return np.array([self._rows_by_hash.get(image_hash.tobytes(), -1) for image_hash in hashes], np.int64)
