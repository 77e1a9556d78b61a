"""Add soft labels to a coreset of a user's training set, without changing how its rows are read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from datasets import Dataset

from hf_coreset.data.score_columns import attach_columns
from hf_coreset.data.soft_label_column import SOFT_LABEL_COLUMN, SoftLabelTable, build_soft_label_table
from hf_coreset.errors import CoresetError
from hf_coreset.gradients.isolation import fork_random_state


@dataclass(eq=False)
class SoftLabelDataset(torch.utils.data.Dataset[dict[str, Any]]):
    """Adds the key `soft_label` to the items of `coreset`, whose rows are `indices` of `soft_labels`."""

    coreset: Any
    soft_labels: SoftLabelTable
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> dict[str, Any]:
        vector = self.soft_labels.to_dense(self.indices[[index]])[0]
        return {**self.coreset[index], SOFT_LABEL_COLUMN: torch.from_numpy(vector)}


def add_soft_labels(coreset: Any, soft_labels: SoftLabelTable, row_indices: np.ndarray) -> Any:
    """Return `coreset`, which has the rows `row_indices` of the training set, with their `soft_labels`."""
    if not isinstance(coreset, Dataset):
        with fork_random_state():
            item = coreset[0]
        if not isinstance(item, Mapping):
            raise CoresetError(
                f"soft_labels=True needs a dataset whose items are dicts, found a {type(item).__name__}."
            )
        return SoftLabelDataset(coreset, soft_labels, row_indices)
    if SOFT_LABEL_COLUMN in coreset.column_names:
        raise CoresetError(f"soft_labels=True would overwrite the training set's column {SOFT_LABEL_COLUMN!r}.")
    table = build_soft_label_table(SOFT_LABEL_COLUMN, soft_labels, row_indices)
    extended = attach_columns(coreset, table, None, getattr(coreset.info.supervised_keys, "output", None))
    settings = coreset.format
    columns = [*settings["columns"], SOFT_LABEL_COLUMN]
    return extended.with_format(settings["type"], columns, settings["output_all_columns"], **settings["format_kwargs"])
