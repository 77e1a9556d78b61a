"""Describe why a row is not in the coreset: a label and a color for each reason, and a sentence on the row's rank."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from hf_coreset.algorithms.sampling import rank_within_strata
from hf_coreset.algorithms.strategies import STRATEGIES
from hf_coreset.errors import CoresetError
from hf_coreset.runs.layout import DEFAULT_CORESET_NAME
from hf_coreset.runs.state import RunState
from hf_coreset.selection.drop_reasons import DROP_REASONS
from hf_coreset.selection.run_scores import RunScores
from hf_coreset.selection.selector import Selection, select_coreset


class Reason(NamedTuple):
    name: str
    label: str
    color: str
    description: str


_DESCRIPTIONS = {
    None: ("kept", "#1f6fb2", "The row is in the coreset."),
    "blank": ("blank", "#56b4e9", "The image has a nearly uniform color."),
    "leak": ("leak", "#d1242f", "An evaluation split has the same image."),
    "copy": ("duplicate", "#009e73", "Another training row has the same image, and is selected in its place."),
    "conflict": ("conflict", "#cc79a7", "The same image also has another label."),
    "wrong_label": ("label error", "#7a45b5", "The label is probably wrong."),
    "decision": ("decision", "#1d2430", "A decision drops this row."),
    "unscored": ("unscored", "#8c959f", "The row has no score: it is unlabelled, unreadable or outside the sample."),
    "low_priority": ("low priority", "#e69f00", "The coreset was filled with rows that the strategy ranks higher."),
}
REASONS = [Reason(name or "kept", *_DESCRIPTIONS[name]) for name in DROP_REASONS]  # By code.
LOW_PRIORITY_CODE = DROP_REASONS.index("low_priority")
RANKING_CRITERIA = {
    "auto": "by estimated training value",
    "top": "by {column}, from high to low",
    "window": "by {column}, from hard to easy with the hardest last",
    "ccs": "in a random draw across the range of {column}",
    "beta": "in a random draw weighted by {column}",
    "random": "in a random draw",
}


class RankDescriber:
    """Describes where a strategy ranked a row of `run`. `selection` is that of the coreset `name`, if it is known."""

    def __init__(self, run: RunState, name: str | None, mask: np.ndarray, selection: Selection | None) -> None:
        record = run.manifest.coresets[name or DEFAULT_CORESET_NAME]
        if selection is None:
            with suppress(CoresetError):  # It may rank by a column of a source that has moved.
                selection = select_coreset(RunScores(run, name), record.selection_options)
        self.strategy = record.strategy or "auto"
        self.class_names = run.classes.names
        self.is_per_class = STRATEGIES[self.strategy].needs_labels and bool(self.class_names)
        self.is_per_class &= not run.classes.is_multi_label
        self.criterion = RANKING_CRITERIA.get(self.strategy, "by the strategy").format(
            column="".join(record.columns[:1])
        )
        self.strata = run.table.targets.strata.clip(0) if self.is_per_class else np.zeros(len(mask), np.int32)
        self.kept_counts = np.bincount(self.strata, mask).astype(np.int64)
        self.ranks = None  # Unknown if the coreset was selected by an earlier release, or from earlier scores.
        if selection is not None and np.array_equal(selection.mask, mask):
            order = selection.order
            self.ranks = np.zeros(len(mask), np.int64)
            self.ranks[order] = rank_within_strata(np.arange(len(order)), self.strata[order]) + 1
            self.ranked_counts = np.bincount(self.strata[order])

    def describe_rank(self, row: int) -> str:
        stratum = self.strata[row]
        scope = f" in “{self.class_names[stratum]}”" if self.is_per_class else ""
        kept_count = self.kept_counts[stratum]
        if self.ranks is None or not self.ranks[row]:
            return f"The {self.strategy} strategy kept {kept_count:,} of the rows{scope}, which it ranked higher."
        rank = f"{self.ranks[row]:,} of {self.ranked_counts[stratum]:,}"
        return f"It ranks {rank}{scope} {self.criterion}, and only {kept_count:,} fit."
