"""Read the inputs of a selection from a scored split, and determine which rows are eligible."""

from typing import Protocol

import numpy as np

from hf_coreset.algorithms.flags import DROPPED_FIRST, Action, Flag
from hf_coreset.algorithms.scores import PRIORITY, SCORE_NAMES, list_requestable_scores
from hf_coreset.data.targets import Targets
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import format_list
from hf_coreset.selection.config import SelectionConfig


class ScoredSplit(Protocol):
    """A scored split of a run (`RunScores`) or of a dataset (`ScoredDataset`). Every array has one entry per row."""

    def __len__(self) -> int: ...

    def get_numeric_columns(self) -> list[str]: ...

    def read_column(self, name: str) -> np.ndarray: ...

    def get_targets(self) -> Targets: ...

    def get_flags(self) -> np.ndarray | None:
        """Return each row's `Flag`, or None without an audit."""

    def get_actions(self) -> np.ndarray:
        """Return each row's `Action`."""

    def get_usable_mask(self) -> np.ndarray | None:
        """Return the mask of scored rows, or None if it must be inferred from the columns."""

    def get_previous_coreset_mask(self) -> np.ndarray | None:
        """Return the coreset of the run that this run extends, or None if it extends none."""

    def get_new_candidate_mask(self) -> np.ndarray:
        """Return the mask of rows that were added, or that were flagged, unscored or relabelled in the previous run."""


class SelectionInputs:
    """The arrays that ranking, constraints and notes read.

    Attributes:
        usable_mask: Rows that have scores, and a label if the strategy needs one.
        candidate_mask: Usable rows with a value in every ranking column. A fraction refers to these.
        forced_mask: Usable rows with a keep decision.
        allowed_mask: Forced rows, and candidates without a drop decision.
        flagged_mask: Allowed rows that the audit flagged, except forced rows and those of `protected_classes`.
        dropped_first_mask: `flagged_mask` if the configuration ranks flagged rows last, and otherwise no row.
        protected_classes: Indices of the classes that would have no row left if all flagged rows were dropped.
    """

    def __init__(self, scores: ScoredSplit, config: SelectionConfig) -> None:
        self.flags = scores.get_flags()
        self.actions = scores.get_actions()
        self.columns = {name: scores.read_column(name) for name in config.columns}
        self.targets = _read_targets(scores, is_required=config.strategy.needs_labels or config.min_per_class > 0)
        self.strata = np.zeros(len(scores), np.int32)
        if self.targets is not None and config.strategy.needs_labels:
            self.strata = self.targets.strata

        self.usable_mask = _find_scored_rows(scores, config.columns) & (self.strata >= 0)
        self.candidate_mask = self.usable_mask & ~np.any([np.isnan(values) for values in self.columns.values()], axis=0)
        if not self.candidate_mask.any():
            names = format_list(config.columns)
            raise CoresetError(f"No row has a label and a value in {names}. Check that this split was scored.")
        self.forced_mask = self.usable_mask & (self.actions == Action.KEEP)
        self.allowed_mask = self.forced_mask | (self.candidate_mask & (self.actions != Action.DROP))

        is_flagged = self.flags is not None and np.isin(self.flags, DROPPED_FIRST)
        self.flagged_mask = self.allowed_mask & ~self.forced_mask & is_flagged
        self.protected_classes = np.empty(0, np.int64)
        if config.strategy.drops_flagged_rows and not config.is_clean and self.targets is not None:
            unflagged_mask = self.allowed_mask & ~self.flagged_mask
            self.protected_classes = find_lost_classes(self.targets, self.flagged_mask, unflagged_mask)
            self.flagged_mask &= ~self.targets.has_any_class(self.protected_classes) | (self.flags == Flag.COPY)
        self.dropped_first_mask = self.flagged_mask & (config.strategy.drops_flagged_rows or config.is_clean)

        self.random_keys = np.random.default_rng(config.seed).random(len(scores))
        if config.strategy.drops_flagged_rows and PRIORITY in self.columns and self.flags is not None:
            # A flagged row has priority 0. If a decision has cleared its flag, it gets a uniformly random priority.
            self.columns[PRIORITY] = np.where(self.columns[PRIORITY] == 0, self.random_keys, self.columns[PRIORITY])


def find_lost_classes(targets: Targets, before_mask: np.ndarray, after_mask: np.ndarray) -> np.ndarray:
    """Return the indices of the classes that have rows in `before_mask` and none in `after_mask`."""
    is_lost = (targets.count_rows_per_class(before_mask) > 0) & (targets.count_rows_per_class(after_mask) == 0)
    return np.flatnonzero(is_lost)


def _read_targets(scores: ScoredSplit, is_required: bool) -> Targets | None:
    try:
        return scores.get_targets()
    except CoresetError:  # A table of scores can be ranked without its labels.
        if is_required:
            raise
        return None


def _find_scored_rows(scores: ScoredSplit, ranking_columns: tuple[str, ...]) -> np.ndarray:
    """Return the mask of scored rows. Other rows are never selected, even if `ranking_columns` are the user's."""
    if (usable_mask := scores.get_usable_mask()) is not None:
        return usable_mask
    score_columns = set(scores.get_numeric_columns()) & {*list_requestable_scores(), PRIORITY}
    if score_columns and set(ranking_columns).isdisjoint(SCORE_NAMES):
        return np.any([~np.isnan(scores.read_column(name)) for name in score_columns], axis=0)
    return np.ones(len(scores), bool)
