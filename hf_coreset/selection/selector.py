"""Select a coreset: the strategy ranks the rows, constraints move some to the front, and a prefix is kept.

An `order` is an array of row indices, best first. A mask has one entry for each row of the split.
"""

import math
from dataclasses import dataclass

import numpy as np

from hf_coreset.algorithms.strategies import CandidateSet, compute_keep_count
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import format_count
from hf_coreset.options import SelectionOptions
from hf_coreset.selection.config import SelectionConfig
from hf_coreset.selection.inputs import ScoredSplit, SelectionInputs
from hf_coreset.selection.notes import generate_notes

RETAINED_FRACTION = 0.9  # Of the previous coreset, after `--extend`.


@dataclass(frozen=True)
class Selection:
    options: SelectionOptions
    mask: np.ndarray
    strategy: str
    columns: tuple[str, ...]
    notes: list[str]
    candidate_mask: np.ndarray  # The rows that `keep` is a fraction of, and that a random baseline is drawn from.
    order: np.ndarray  # The allowed rows, best first. The coreset is a prefix of it.


def select_coreset(scores: ScoredSplit, options: SelectionOptions) -> Selection:
    """Return the coreset of `scores` for `options.keep` (a fraction or "clean") or `options.keep_rows`."""
    can_clean = scores.get_flags() is not None or bool(scores.get_actions().any())
    config = SelectionConfig.from_options(options, scores.get_numeric_columns(), can_clean)
    inputs = SelectionInputs(scores, config)
    keep_count, notes = _compute_coreset_size(config, inputs)

    order = np.concatenate([_rank_with_strategy(config, inputs, keep_count), _rank_flagged_rows(scores, inputs)])
    order = _prioritize_previous_coreset(order, scores, inputs, keep_count)
    required_mask = _find_required_rows(order, inputs, config.min_per_class)
    if config.is_clean:  # Flagged rows that `min_per_class` requires are kept in addition to the clean rows.
        keep_count += int((required_mask & inputs.dropped_first_mask).sum())
    required_count = int(required_mask.sum())
    if required_count > keep_count:
        raise CoresetError(
            f"--min-per-class {config.min_per_class} needs {required_count:,} rows, but the coreset has "
            f"{keep_count:,}. Lower it, or pass --keep-rows {required_count}."
        )

    mask = np.zeros(len(scores), bool)
    order = _move_to_front(order, required_mask)
    mask[order[:keep_count]] = True
    notes += generate_notes(config, inputs, mask, required_mask)
    candidate_mask = inputs.candidate_mask | inputs.forced_mask
    return Selection(options, mask, config.strategy.name, config.columns, notes, candidate_mask, order)


def _rank_with_strategy(config: SelectionConfig, inputs: SelectionInputs, keep_count: int) -> np.ndarray:
    """Return the allowed rows that are not dropped first, best first. Forced rows without a value come last."""
    row_indices = np.flatnonzero(inputs.allowed_mask & inputs.candidate_mask & ~inputs.dropped_first_mask)
    candidates = CandidateSet(
        inputs.columns, inputs.strata, keep_count, inputs.random_keys, config.seed, config.skip_hardest, config.beta_c
    )
    if len(row_indices):
        row_indices = row_indices[config.strategy.rank_rows(candidates.take_rows(row_indices))]
    return np.concatenate([row_indices, np.flatnonzero(inputs.forced_mask & ~inputs.candidate_mask)])


def _rank_flagged_rows(scores: ScoredSplit, inputs: SelectionInputs) -> np.ndarray:
    """Return the rows that are dropped first, least harmful first: by flag, then by label quality."""
    row_indices = np.flatnonzero(inputs.dropped_first_mask)
    if inputs.flags is None:
        return row_indices
    quality = np.ones(len(row_indices))
    if "label_quality" in scores.get_numeric_columns():
        quality = np.nan_to_num(scores.read_column("label_quality")[row_indices], nan=1)
    return row_indices[np.lexsort((inputs.random_keys[row_indices], quality, inputs.flags[row_indices]))[::-1]]


def _compute_coreset_size(config: SelectionConfig, inputs: SelectionInputs) -> tuple[int, list[str]]:
    """Return the number of rows to keep, and a note if the decisions overrode the default `config.size`."""
    usable_count = int(inputs.candidate_mask.sum())
    forced_count = int(inputs.forced_mask.sum())
    allowed_count = int(inputs.allowed_mask.sum())
    if config.size == "clean":
        keep_count = allowed_count - int(inputs.dropped_first_mask.sum())
        request = "--keep clean"
    elif isinstance(config.size, float):
        keep_count = compute_keep_count(config.size, usable_count)
        request = f"--keep {config.size:g} ({keep_count:,} of {usable_count:,} usable rows)"
    else:
        keep_count = config.size
        request = f"--keep-rows {keep_count}"
    if not allowed_count or not keep_count:
        raise CoresetError(f"{request} keeps no row: all {usable_count:,} are flagged, or dropped by the decisions.")
    nearest_count = min(max(keep_count, forced_count), allowed_count)
    if nearest_count == keep_count:
        return keep_count, []
    if keep_count < forced_count:
        reason = f"the decisions keep {format_count(forced_count, 'row')}"
    else:
        status = "left by the decisions" if allowed_count < usable_count else "usable"
        reason = f"only {format_count(allowed_count, 'row is', 'rows are')} {status}"
    if not config.is_size_explicit:
        return nearest_count, [f"The coreset differs from the default fraction of {config.size:.0%}, because {reason}."]
    raise CoresetError(f"{request} cannot be met, because {reason}. The nearest size is --keep-rows {nearest_count}.")


def _find_required_rows(order: np.ndarray, inputs: SelectionInputs, min_per_class: int) -> np.ndarray:
    """Return a mask of the forced rows, and of the first rows in `order` that give each class `min_per_class` rows."""
    required_mask = inputs.forced_mask.copy()
    if inputs.targets is None or not min_per_class:
        return required_mask
    ranks = np.full(len(required_mask), -1)
    ranks[order] = np.arange(len(order))
    pair_rows = np.repeat(np.arange(len(ranks)), np.diff(inputs.targets.offsets))  # One entry per (row, class) pair.
    is_ranked = ranks[pair_rows] >= 0
    row_indices = pair_rows[is_ranked]
    class_indices = inputs.targets.class_indices[is_ranked]
    sorted_rows = row_indices[np.lexsort((ranks[row_indices], class_indices))]
    class_orders = np.split(sorted_rows, np.cumsum(np.bincount(class_indices))[:-1])
    for class_order in sorted(class_orders, key=len):  # Rare classes first: their rows may count for common ones too.
        required_mask[_move_to_front(class_order, required_mask)[:min_per_class]] = True
    return required_mask


def _prioritize_previous_coreset(
    order: np.ndarray, scores: ScoredSplit, inputs: SelectionInputs, keep_count: int
) -> np.ndarray:
    """Return `order` with the unflagged rows of the previous coreset near the front, if `scores` extend a run.

    First come the best `RETAINED_FRACTION` of those rows, if they fit in `keep_count`. Then come the new candidates
    that `order` alone would keep, and then the rest of the previous coreset.
    """
    if (previous_mask := scores.get_previous_coreset_mask()) is None:
        return order
    previous_mask = previous_mask & ~inputs.flagged_mask
    selected_mask, retained_mask = np.zeros((2, len(previous_mask)), bool)
    selected_mask[order[:keep_count]] = True
    previous_order = order[previous_mask[order]]
    retained_mask[previous_order[: math.ceil(RETAINED_FRACTION * len(previous_order))]] = True
    new_mask = selected_mask & scores.get_new_candidate_mask() & ~inputs.dropped_first_mask
    order = _move_to_front(_move_to_front(order, previous_mask), new_mask)
    return _move_to_front(order, retained_mask) if (retained_mask | inputs.forced_mask).sum() <= keep_count else order


def _move_to_front(order: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the stable partition of `order` that has the rows in `mask` first."""
    is_moved = mask[order]
    return np.concatenate([order[is_moved], order[~is_moved]])
