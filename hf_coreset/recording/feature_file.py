"""Collects the pooled features of one snapshot pass, from every process, in a float16 file."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor
from transformers import TrainingArguments

from hf_coreset.formatting import format_size
from hf_coreset.storage import get_free_bytes, remove_path

FEATURES_FILE = "features.npy"
FEATURE_SNAPSHOT_INDEX = 0  # Into the score epochs. The first snapshot has memorized the fewest label errors.
MAX_FEATURE_DIMENSION = 4096  # The label-error check inverts a square matrix of this size.
MAX_FREE_SPACE_FRACTION = 0.5  # The training's own checkpoints need the rest.
GATHER_ROW_COUNT = 4096


def load_features(path: Path) -> np.ndarray:
    """Return a read-only memory map of shape (rows, dimension)."""
    return np.load(path, mmap_mode="r")["features"]


@dataclass
class FeatureWriter:
    """Writes the features of `row_count` rows to `path`, in the processes that save checkpoints."""

    path: Path
    row_count: int
    args: TrainingArguments
    problem: str | None = None  # Why there are no features.
    _dimension: int | None = None

    @property
    def _partial_path(self) -> Path:
        """`path` itself is never modified, because checkpoints have hard links to it."""
        return self.path.with_name(f"partial-{self.path.name}")

    def add_batch(self, row_indices: Tensor, features: Tensor) -> None:
        if self._dimension is None:
            self._dimension = features.shape[1]
            self.problem = self._create_file(self._dimension)
        elif features.shape[1] != self._dimension:
            self.problem = "the input size of the classification head varies between batches"
        if not self.problem:
            limit = torch.finfo(torch.float16).max
            self._write_rows(row_indices.cpu().numpy(), features.nan_to_num().clamp(-limit, limit).half().cpu().numpy())

    def finish_file(self) -> None:
        """Gather all processes' rows into `path`, or set `problem` in all of them. All processes must call this."""
        problem = self.problem if self._dimension is not None else "there are fewer rows than processes"
        self.problem = next(filter(None, gather_object([problem])), None)
        if not self.problem and self.args.world_size > 1:
            self._gather_rows()
        if not self.problem and self.args.should_save:
            self._partial_path.replace(self.path)
        remove_path(self._partial_path)

    def _create_file(self, dimension: int) -> str | None:
        """Return the problem that prevents the file, if any. On a full disk, a memory map would kill the process."""
        if not dimension:
            return "no linear or convolutional classification head was found"
        if dimension > MAX_FEATURE_DIMENSION:
            return f"the classification head has {dimension:,} inputs, and the limit is {MAX_FEATURE_DIMENSION:,}"
        required_bytes = 2 * self.row_count * dimension
        if required_bytes > MAX_FREE_SPACE_FRACTION * get_free_bytes(self.path.parent):
            return f"output_dir has too little free space for {format_size(required_bytes)} of features"
        dtype = np.dtype([("features", "<f2", (dimension,))])  # As in a run's files, so that `save` can link this one.
        np.lib.format.open_memmap(self._partial_path, "w+", dtype, (self.row_count,))
        return None

    def _write_rows(self, row_indices: np.ndarray, features: np.ndarray) -> None:
        """Map the file anew each time, so that its pages do not accumulate in this process's memory."""
        np.load(self._partial_path, mmap_mode="r+")["features"][row_indices] = features

    def _gather_rows(self) -> None:
        """Process `i` has every `world_size`-th row from row `i`, as `DatasetView.record_rows` divides them."""
        for start in range(0, self.row_count, GATHER_ROW_COUNT):
            chunk = np.arange(start, min(start + GATHER_ROW_COUNT, self.row_count))
            local_indices = chunk[chunk % self.args.world_size == self.args.process_index]
            local_features = load_features(self._partial_path)[local_indices]
            for row_indices, features in gather_object([(local_indices, local_features)]):
                if self.args.should_save:
                    self._write_rows(row_indices, features)
