"""Find the duplicates, in any split, that the page shows beside a training row."""

from typing import NamedTuple

import numpy as np

from hf_coreset.algorithms.flags import Flag
from hf_coreset.runs.state import RunState

MAX_REFERENCE_COUNT = 2


class RowId(NamedTuple):
    split: str
    row: int


class DuplicateGroups:
    """The rows of all splits that have a duplicate, as parallel arrays sorted by group. A member is an array index.

    It reads only the audit's results, so decisions do not change it.
    """

    def __init__(self, run: RunState) -> None:
        self.split_names = list(run.manifest.source.splits) if run.manifest.is_audited else [run.split]
        tables = []
        for split_index, split in enumerate(self.split_names):
            group_ids = run.load_duplicate_groups(split)
            row_indices = np.flatnonzero(group_ids >= 0)
            tables.append([group_ids[row_indices], np.full(len(row_indices), split_index), row_indices])
        table = np.concatenate(tables, axis=1)
        order = table[0].argsort(kind="stable")
        self.group_ids, self.split_indices, self.row_indices = table[:, order]
        self.is_training = self.split_indices == self.split_names.index(run.split)
        training_rows = self.row_indices[self.is_training]
        self.flags, self.labels = np.zeros((2, len(order)), np.int64)
        self.flags[self.is_training] = run.table.audit_flags[training_rows]
        self.labels[self.is_training] = run.table.original_targets.label_set_ids[training_rows]
        self.member_by_training_row = np.full(len(run.table), -1)
        self.member_by_training_row[training_rows] = np.flatnonzero(self.is_training)

    def find_references(self, row: int) -> tuple[list[RowId], int]:
        """Return some duplicates of the training `row`, first those that caused its flag, and the size of its group."""
        member = self.member_by_training_row[row]
        if member < 0:
            return [], 1
        start, stop = np.searchsorted(self.group_ids, [self.group_ids[member], self.group_ids[member] + 1])
        group = slice(start, stop)
        flag = self.flags[member]
        has_other_flag = self.flags[group] != flag
        if flag == Flag.LEAK:
            is_cause = ~self.is_training[group]
        elif flag == Flag.CONFLICT:
            is_cause = self.is_training[group] & (self.labels[group] != self.labels[member])
        else:
            is_cause = self.is_training[group] & has_other_flag
        offsets = np.append(np.flatnonzero(is_cause), np.flatnonzero(~is_cause & has_other_flag))
        members = start + offsets[:MAX_REFERENCE_COUNT]
        splits = [self.split_names[split_index] for split_index in self.split_indices[members]]
        return list(map(RowId, splits, self.row_indices[members].tolist())), int(stop - start)
