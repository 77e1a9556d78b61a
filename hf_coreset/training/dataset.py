"""Rows of an array as a torch dataset."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from hf_coreset.algorithms.probes import TargetReader
from hf_coreset.preprocessing.results import OnDemandArray
from hf_coreset.preprocessing.sharded_array import ShardedArray

type InputArray = ShardedArray | OnDemandArray | np.ndarray  # Pixels or features, indexed by row of the split.


@dataclass
class ArrayDataset:
    inputs: InputArray
    row_indices: np.ndarray
    labels: np.ndarray  # One class index or multi-hot vector for each of `row_indices`.
    data_digest: str | None = None  # Prevents a checkpoint of this dataset from resuming on another.
    read_soft_labels: TargetReader | None = None  # By row of the split. The loss then uses these instead of `labels`.

    @classmethod
    def from_inputs(cls, inputs: InputArray, row_indices: np.ndarray) -> Self:
        """Build a dataset for prediction, with placeholder labels."""
        return cls(inputs, row_indices, np.zeros(len(row_indices), np.int64))

    def __len__(self) -> int:
        return len(self.row_indices)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        row_indices = self.row_indices[indices]
        columns = {"inputs": self.inputs[row_indices], "labels": self.labels[indices]}
        if self.read_soft_labels:
            columns["soft_labels"] = self.read_soft_labels(row_indices)
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def collate_batch(items: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    batch = {name: torch.from_numpy(np.array([item[name] for item in items])) for name in items[0]}
    labels = batch["labels"]
    return batch | {"labels": labels.long() if labels.ndim == 1 else labels.float()}
