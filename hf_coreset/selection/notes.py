"""Notes that tell the user about unexpected properties of a coreset."""

from collections.abc import Iterator

import numpy as np

from hf_coreset.algorithms.flags import Action
from hf_coreset.data.targets import Targets
from hf_coreset.formatting import format_count, format_list
from hf_coreset.selection.config import SelectionConfig
from hf_coreset.selection.inputs import SelectionInputs, find_lost_classes

# By (strategy, score): the largest kept fraction at which it was worse than a random subset by more than half a
# percentage point on average, in the selection benchmark.
MAX_LOSING_FRACTIONS = {("top", "du"): 0.1, ("top", "el2n"): 0.8, ("top", "grand"): 0.8, ("ccs", "aum"): 0.8}


def generate_notes(
    config: SelectionConfig, inputs: SelectionInputs, kept_mask: np.ndarray, required_mask: np.ndarray
) -> Iterator[str]:
    """Yield the notes for the coreset `kept_mask`, in which constraints placed the rows of `required_mask`."""
    strategy = config.strategy.name
    if unusable_rows := np.flatnonzero((inputs.actions == Action.KEEP) & ~inputs.usable_mask).tolist():
        yield f"Keep decisions are ignored for rows without a label, image or scores: {format_list(unusable_rows)}."
    if flagged_count := (kept_mask & inputs.flagged_mask).sum():
        is_audit_used = inputs.dropped_first_mask.any()
        reason = "too few other rows remain" if is_audit_used else f"the {strategy} strategy ignores the audit"
        flagged = format_count(flagged_count, "flagged row")
        yield f"The coreset has {flagged}, because {reason}. --keep clean drops all flagged rows."
    if inputs.targets is not None:
        yield from _describe_classes(inputs, inputs.targets, kept_mask)
    if not config.strategy.is_stochastic and config.columns:
        ranked_mask = inputs.allowed_mask & ~inputs.dropped_first_mask & ~required_mask
        values = inputs.columns[config.columns[-1]][ranked_mask]
        tied_mask = _find_ties_at_threshold(values, inputs.strata[ranked_mask], kept_mask[ranked_mask])
        if tied_mask.any():
            yield (
                f"Ties affect the selection: {tied_mask.sum():,} rows have the threshold value of "
                f"{config.columns[-1]}, and --seed chose the {(tied_mask & kept_mask[ranked_mask]).sum():,} to keep."
            )
    fraction = kept_mask.sum() / inputs.candidate_mask.sum()
    max_losing_fraction = MAX_LOSING_FRACTIONS.get((strategy, config.columns[0]), -1) if config.columns else -1
    if not config.is_clean and round(fraction, 2) <= max_losing_fraction:
        yield (
            f"In our benchmark, {strategy} by {config.columns[0]} loses to a random subset when {fraction:.0%} of the "
            "rows are kept. For the default strategy, omit --strategy and --by."
        )


def _describe_classes(inputs: SelectionInputs, targets: Targets, kept_mask: np.ndarray) -> Iterator[str]:
    """Yield notes on the classes that were entirely flagged, and on those that have no row in `kept_mask`."""
    if len(inputs.protected_classes):
        yield (
            f"The audit flagged every row of {_format_classes(targets, inputs.protected_classes)}. "
            "Those rows stay eligible, so that no class is lost. Review them in the report."
        )
    lost_classes = find_lost_classes(targets, inputs.candidate_mask, kept_mask)
    if len(lost_classes):
        is_avoidable = targets.count_rows_per_class(inputs.allowed_mask)[lost_classes].any()
        advice = " Pass --min-per-class 1 to keep every class." if is_avoidable else ""
        yield f"The coreset has no row of {_format_classes(targets, lost_classes)}.{advice}"


def _format_classes(targets: Targets, class_indices: np.ndarray) -> str:
    names = [targets.classes.names[index] for index in class_indices]
    return f"{format_count(len(names), 'class', 'classes')} ({format_list(names)})"


def _find_ties_at_threshold(values: np.ndarray, strata: np.ndarray, kept_mask: np.ndarray) -> np.ndarray:
    """Return the mask of rows at a stratum's lowest or highest kept value, where a dropped row has that value too."""
    tied_mask = np.zeros(len(values), bool)
    for extremum in (np.fmin, np.fmax):  # A window has two thresholds.
        thresholds = np.full(strata.max(initial=0) + 1, np.nan)
        extremum.at(thresholds, strata[kept_mask], values[kept_mask])
        is_at_threshold = values == thresholds[strata]
        tied_mask |= is_at_threshold & np.isin(strata, strata[is_at_threshold & ~kept_mask])
    return tied_mask
