"""Adapt a run to the `ScoredSplit` protocol."""

import numpy as np

from hf_coreset.data.score_columns import to_float_array
from hf_coreset.data.targets import Targets
from hf_coreset.runs.extension import NEW_CANDIDATE_COLUMN, NEW_IMAGE_COLUMN, PREVIOUS_CORESET_COLUMN
from hf_coreset.runs.layout import add_coreset_suffix
from hf_coreset.runs.state import RunState


class RunScores:
    """The training split of `run`, for selecting the coreset `name`. Non-score columns are read from the source."""

    def __init__(self, run: RunState, name: str | None = None) -> None:
        self.run = run
        self.previous_coreset_column = add_coreset_suffix(PREVIOUS_CORESET_COLUMN, name, "_")
        self.columns = run.table.scores | run.table.user_scores
        if np.isfinite(run.table.label_quality).any():
            self.columns["label_quality"] = run.table.label_quality
        prefix = run.manifest.options.column_prefix
        self.aliases = {prefix + column: column for column in self.columns} if prefix else {}

    def __len__(self) -> int:
        return len(self.run.table)

    def get_numeric_columns(self) -> list[str]:
        return list(dict.fromkeys([*self.columns, *self.run.manifest.source.numeric_columns, *self.aliases]))

    def read_column(self, name: str) -> np.ndarray:
        values = self.columns.get(self.aliases.get(name, name))
        return to_float_array(self.run.dataset.source.train.read_column(name)) if values is None else values

    def get_targets(self) -> Targets:
        return self.run.table.targets

    def get_flags(self) -> np.ndarray | None:
        return self.run.table.flags if self.run.table.has_column("audit_flag") else None

    def get_actions(self) -> np.ndarray:
        return self.run.table.actions

    def get_usable_mask(self) -> np.ndarray:
        return self.run.table.usable_mask

    def get_previous_coreset_mask(self) -> np.ndarray | None:
        column = self.previous_coreset_column
        return self.run.table.arrow[column].to_numpy() if self.run.table.has_column(column) else None

    def get_new_candidate_mask(self) -> np.ndarray:
        column = NEW_CANDIDATE_COLUMN if self.run.table.has_column(NEW_CANDIDATE_COLUMN) else NEW_IMAGE_COLUMN
        return self.run.table.arrow[column].to_numpy()
