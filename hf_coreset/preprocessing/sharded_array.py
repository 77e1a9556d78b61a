"""An array on disk that consists of one .npy file for each shard."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa


class ShardedArray:
    """A read-only, memory-mapped array that is indexed by row of the split.

    The files in `paths` hold the sorted `row_indices`, or all rows if that is None. `field` selects one field of a
    structured dtype.
    """

    def __init__(self, paths: Sequence[Path], field: str | None = None, row_indices: np.ndarray | None = None) -> None:
        self.paths = list(paths)
        self.field = field
        self.row_indices = row_indices
        self.shards = [_map_array(path)[field] if field else _map_array(path) for path in paths]
        self.offsets = np.cumsum([0, *map(len, self.shards)])

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the paths, because pickling the memory maps would copy their content to every worker."""
        return ShardedArray, (self.paths, self.field, self.row_indices)

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def __getitem__(self, rows: Any) -> np.ndarray:
        positions = np.asarray(rows, np.int64) if self.row_indices is None else np.searchsorted(self.row_indices, rows)
        values = np.empty((len(positions), *self.shards[0].shape[1:]), self.shards[0].dtype)
        order = np.argsort(positions, kind="stable")
        sorted_positions = positions[order]
        boundaries = np.searchsorted(sorted_positions, self.offsets)
        for index in np.flatnonzero(np.diff(boundaries)):
            in_shard = slice(boundaries[index], boundaries[index + 1])
            values[order[in_shard]] = self.shards[index][sorted_positions[in_shard] - self.offsets[index]]
        return values


def _map_array(path: Path) -> np.ndarray:
    """Map `path` through Arrow, because NumPy holds a descriptor for each mapped file, and there can be thousands."""
    header = np.load(path, mmap_mode="r")
    with pa.memory_map(str(path)) as file:
        return np.ndarray(header.shape, header.dtype, file.read_buffer(), header.offset)
