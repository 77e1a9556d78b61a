"""The views of the review page: an ordered list of training rows for each audit flag, and two galleries."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from hf_coreset.algorithms.flags import Flag
from hf_coreset.algorithms.sampling import rank_within_strata
from hf_coreset.algorithms.scores import PRIORITY, compute_hardness
from hf_coreset.formatting import format_count, format_list
from hf_coreset.reporting.label_errors import MARGIN_SCORE, find_label_errors, rank_ascending
from hf_coreset.runs.state import RunState

GALLERY_ROW_COUNT = 48


@dataclass(frozen=True)
class View:
    key: str  # For a finding, it is the flag's name.
    title: str
    description: str
    accept_action: Literal["keep", "drop", "relabel"] | None = None  # The mark that "Accept page" sets on a finding.
    find_rows: Callable[[], np.ndarray] | None = None  # None if the view does not apply; `description` then says why.


FINDING_VIEWS = (
    View(
        "copy", "Duplicates", "Each duplicate beside its original. Dropping an original promotes its duplicate.", "drop"
    ),
    View("leak", "Leaks", "Training images that also occur in an evaluation split, which is never pruned.", "drop"),
    View("conflict", "Conflicts", "Duplicates with different labels. Drop or relabel the wrong one.", "drop"),
    View("wrong_label", "Likely label errors", "Most likely first, each with a suggested class.", "relabel"),
    View("outlier", "Outliers", "Images unlike the others. This flag alone never drops a row.", "keep"),
    View("blank", "Blank images", "Images of nearly uniform color.", "drop"),
)


def interleave_classes(row_indices: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return `row_indices` in round-robin order: the first row of every class in `labels`, then the second, etc."""
    strata = labels[row_indices] + 1  # An unlabelled row has the label -1.
    ranks = rank_within_strata(np.arange(len(row_indices)), strata)
    return row_indices[np.argsort(ranks, kind="stable")]


def build_views(run: RunState) -> list[View]:
    """Return the views of `run` in page order. A finding stays in its view after a decision has resolved it."""
    views = []
    for view in FINDING_VIEWS:
        if view.key == "wrong_label":
            views.append(_build_label_error_view(run, view))
        elif run.manifest.is_audited:
            views.append(_build_finding_view(run, view))
    if run.manifest.is_audited and run.manifest.unlearned_classes:
        views.append(_build_unlearned_view(run))
    return [*views, *_build_galleries(run)]


def _build_finding_view(run: RunState, view: View) -> View:
    flag = Flag[view.key.upper()]
    if flag == Flag.CONFLICT and not run.classes.names:
        return replace(view, description="This dataset has no labels that could conflict.")
    if flag == Flag.LEAK and not run.manifest.evaluation_splits:
        return replace(view, description="Leak detection was skipped: there is no evaluation split.")
    # A resolved conflict's extra rows are duplicates, but they need no second review.
    is_found = (run.table.audit_flags == flag) | ((run.table.flags == flag) & (flag != Flag.COPY))
    strata = run.table.original_targets.strata
    return replace(view, find_rows=partial(interleave_classes, np.flatnonzero(is_found), strata))


def _build_label_error_view(run: RunState, view: View) -> View:
    if not run.classes.names:
        return replace(view, description="This dataset has no labels to check.")
    if run.classes.is_multi_label:
        return replace(view, description="Label error detection does not support multi-label datasets.")
    if not run.manifest.is_audited:
        if MARGIN_SCORE not in run.table.scores:
            return replace(view, description="Label error detection needs the audit, or du among the scores.")
        description = "The model most often predicted another class. Without the audit, many of these are only hard."
        view = replace(view, description=description)
    return replace(view, find_rows=partial(find_label_errors, run, include_resolved=True))


def _build_unlearned_view(run: RunState) -> View:
    class_indices = run.manifest.unlearned_classes
    names = format_list([run.classes.names[index] for index in class_indices], 50)
    description = (
        f"The model never learned {format_count(len(class_indices), 'class', 'classes')}: {names}. "
        "This is no evidence of label errors; the classes may need more rows."
    )
    strata = run.table.original_targets.strata
    row_indices = np.flatnonzero(np.isin(strata, class_indices) & run.table.usable_mask)
    return View("unlearned", "Unlearned classes", description, None, partial(interleave_classes, row_indices, strata))


def _build_galleries(run: RunState) -> Iterator[View]:
    """Yield the hardest rows by the run's first score, and the easiest by `MARGIN_SCORE` if the run has it."""
    scores = {name: values for name, values in run.table.scores.items() if name != PRIORITY}
    if not scores:
        return

    def find_extreme_rows(score: str, sign: int) -> np.ndarray:
        order = rank_ascending(sign * compute_hardness(score, scores[score]))
        return interleave_classes(order, run.table.original_targets.strata)[:GALLERY_ROW_COUNT]

    hard_score = next(iter(scores))
    easy_score = MARGIN_SCORE if MARGIN_SCORE in scores else hard_score
    for key, title, adjective, score, sign in (
        ("uncertain", "Most uncertain", "hardest", hard_score, -1),
        ("easiest", "Easiest", "easiest", easy_score, 1),
    ):
        description = f"The {adjective} rows of each class by {score}."
        yield View(key, title, description, None, partial(find_extreme_rows, score, sign))
