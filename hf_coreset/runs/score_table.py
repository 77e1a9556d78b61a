"""The content of `scores.parquet`: the scores, findings, decisions and coresets of each training row."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hf_coreset.algorithms.flag_resolution import FlagResolution, resolve_flags
from hf_coreset.algorithms.flags import Action, Flag
from hf_coreset.algorithms.scores import PRIORITY, SCORE_NAMES
from hf_coreset.data.score_columns import decode_flags, to_nullable_array
from hf_coreset.data.targets import Classes, Targets
from hf_coreset.storage import compute_digest

DROP_REASON_COLUMN = "drop_reason"
USER_SCORE_PREFIX = "user_"
ACTION_NAMES = pa.array([None if action is Action.NONE else action.name.lower() for action in Action], pa.string())


def set_columns(table: pa.Table, columns: Mapping[str, pa.Array | pa.ChunkedArray]) -> pa.Table:
    """Return `table` with `columns` added, replacing those with the same names."""
    return pa.table({name: table[name] for name in table.column_names} | dict(columns))


@dataclass(frozen=True, eq=False)
class ScoreTable:
    """An immutable table with one row for each row of the training split."""

    arrow: pa.Table
    classes: Classes

    @classmethod
    def from_scores(cls, targets: Targets, scores: Mapping[str, np.ndarray]) -> "ScoreTable":
        scores = {"predicted": np.full(len(targets), -1, np.int32), **scores}
        columns = {"row": pa.array(np.arange(len(targets))), "label": targets.to_arrow()}
        columns |= {name: to_nullable_array(values) for name, values in scores.items()}
        return cls(pa.table(columns), targets.classes)

    def __len__(self) -> int:
        return len(self.arrow)

    def has_column(self, name: str) -> bool:
        return name in self.arrow.column_names

    def get_integers(self, name: str) -> np.ndarray:
        """Return a column of class or group indices. A null, or a missing column, is -1."""
        return self.arrow[name].fill_null(-1).to_numpy() if self.has_column(name) else np.full(len(self), -1)

    @property
    def user_columns(self) -> dict[str, pa.ChunkedArray]:
        """The decisions, coresets and user scores, which scoring again cannot reproduce."""
        prefixes = ("decision", "new_", "in_", DROP_REASON_COLUMN, USER_SCORE_PREFIX)
        return {name: self.arrow[name] for name in self.arrow.column_names if name.startswith(prefixes)}

    @cached_property
    def original_targets(self) -> Targets:
        return Targets.from_arrow(self.classes, self.arrow["label"])

    @cached_property
    def targets(self) -> Targets:
        """The labels after the user's relabellings."""
        labels = self.get_integers("new_label")
        return self.original_targets.relabel_rows({row: [labels[row]] for row in np.flatnonzero(labels >= 0).tolist()})

    @property
    def relabelled_mask(self) -> np.ndarray:
        return self.get_integers("new_label") >= 0

    @cached_property
    def actions(self) -> np.ndarray:
        if not self.has_column("decision"):
            return np.zeros(len(self), np.int8)
        return pc.index_in(self.arrow["decision"], ACTION_NAMES).to_numpy().astype(np.int8)

    @cached_property
    def audit_flags(self) -> np.ndarray:
        """The audit's flags, before any decision."""
        return decode_flags(self.arrow["audit_flag"]) if self.has_column("audit_flag") else np.zeros(len(self), np.int8)

    @cached_property
    def _flag_resolution(self) -> FlagResolution:
        groups = self.get_integers("copy_group")
        return resolve_flags(self.audit_flags, groups, self.actions, self.targets.label_set_ids, self.relabelled_mask)

    @property
    def flags(self) -> np.ndarray:
        """The flags after decisions, which can resolve a label error or a conflict, or promote a duplicate."""
        return self._flag_resolution.flags

    @property
    def label_quality(self) -> np.ndarray:
        if self.has_column("label_quality"):
            return self.arrow["label_quality"].to_numpy()
        return np.full(len(self), np.nan, np.float32)

    @cached_property
    def score_columns(self) -> dict[str, np.ndarray]:
        """The scores, with a priority for each row whose flag a decision cleared."""
        columns = {name: self.arrow[name].to_numpy() for name in SCORE_NAMES if self.has_column(name)}
        if PRIORITY in columns:
            columns[PRIORITY] = self._flag_resolution.adjust_priorities(columns[PRIORITY])
        return columns

    @property
    def scores(self) -> dict[str, np.ndarray]:
        """The score columns, without any that an early stop left all null."""
        return {name: values for name, values in self.score_columns.items() if np.isfinite(values).any()}

    @cached_property
    def user_scores(self) -> dict[str, np.ndarray]:
        """The scores from `add_score`, with NaN for a missing value. They do not make a row usable."""
        columns = [name for name in self.arrow.column_names if name.startswith(USER_SCORE_PREFIX)]
        return {name.removeprefix(USER_SCORE_PREFIX): self.arrow[name].to_numpy() for name in columns}

    @cached_property
    def usable_mask(self) -> np.ndarray:
        """Whether each row has a score."""
        return np.any([np.isfinite(values) for values in self.score_columns.values()], axis=0)

    def count_findings(self, *, before_decisions: bool = False) -> dict[str, int]:
        flags = self.audit_flags if before_decisions else self.flags
        return {flag.name.lower(): int((flags == flag).sum()) for flag in Flag if flag is not Flag.NONE}

    def compute_subset_digest(self, mask: np.ndarray) -> str:
        """Return a digest of the indices and labels of the rows in `mask`."""
        row_indices = np.flatnonzero(mask).astype("<i8")
        return compute_digest(row_indices, self.targets.label_set_ids[row_indices].astype("<i8"))
