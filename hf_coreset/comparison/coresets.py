"""Resolve which coresets a comparison tests, and which rows each one is trained on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, product
from typing import Any

import numpy as np

from hf_coreset.algorithms.strategies import STRATEGIES
from hf_coreset.comparison.records import RANDOM_SUBSET
from hf_coreset.options import SIZE_OPTIONS, CompareOptions, SelectionOptions, StrategyOptions
from hf_coreset.runs.layout import DEFAULT_CORESET_NAME
from hf_coreset.runs.state import RunState
from hf_coreset.selection.config import resolve_strategy
from hf_coreset.selection.run_scores import RunScores
from hf_coreset.selection.selector import select_coreset
from hf_coreset.storage import compute_digest


@dataclass(frozen=True, eq=False)
class Coreset:
    options: SelectionOptions
    label: str  # In the table, such as "top by el2n".
    fraction: float
    mask: np.ndarray  # The rows that `select` keeps, and that the verdict applies to.
    row_indices: np.ndarray  # The rows to train on. They equal `mask` unless rows are held out.
    candidate_indices: np.ndarray  # The rows that `row_indices` were selected from.
    is_searched: bool = False
    is_search_failed: bool = False

    @property
    def options_key(self) -> str:
        return compute_digest(sorted(self.options.get_values(SelectionOptions).items()))


def list_selections(run: RunState, options: CompareOptions) -> list[SelectionOptions]:
    """Return options for each requested size, strategy and column. Omitted ones are the recorded coreset's."""
    if not options.keep and not options.keep_rows:
        run.get_coreset_mask(options.name)  # Raises for an unknown name.
    values = _get_recorded_values(run, options.name)
    if options.strategy or options.by:
        values = {name: values[name] for name in SIZE_OPTIONS if name in values} | {"seed": options.seed}
    values |= options.get_explicit_values(StrategyOptions)
    strategies: list[Any] = list(options.strategy) if options.strategy else [values.get("strategy")]
    if len(strategies) > 1:  # The random baseline is always trained.
        strategies = [strategy for strategy in strategies if strategy != RANDOM_SUBSET]
    columns = RunScores(run).get_numeric_columns()
    by_columns = _split_column_names(options.by, columns) if options.by else [values.get("by")]
    # `by` goes to the strategies that accept it. If none does, it goes to all, and is validated as in `select`.
    by_strategies = [name for name in strategies if name and STRATEGIES[name].accepts_by] or strategies
    rules = [(name, by) for name in strategies for by in (by_columns if name in by_strategies else [None])]
    sizes: list[dict[str, Any]] = [{"keep": keep, "keep_rows": None} for keep in options.keep or ()] or [{}]
    selections = []
    for size, (strategy, by) in product(sizes, rules):
        selection = SelectionOptions.model_validate(values | size | {"strategy": strategy, "by": by})
        selections.append(selection.model_copy(update={"strategy": resolve_strategy(selection, columns)[0]}))
    return selections


def find_recorded_mask(run: RunState, options: SelectionOptions, name: str | None) -> np.ndarray | None:
    """Return the mask of the coreset `name` if it was selected with `options`, and None otherwise."""
    is_recorded = options.get_values(SelectionOptions) == _get_recorded_values(run, name)
    return run.get_coreset_mask(name) if is_recorded else None


def build_coreset(
    run: RunState, options: SelectionOptions, name: str | None, recorded_mask: np.ndarray | None = None
) -> Coreset:
    """Return the coreset of `select --name NAME`, or that of `recorded_mask`, which older scores or rules selected."""
    size = {} if recorded_mask is None else {"keep_rows": int(recorded_mask.sum())}
    selection = select_coreset(RunScores(run, name), options.model_copy(update=size))
    mask = selection.mask if recorded_mask is None else recorded_mask
    options = options.model_copy(update={"strategy": selection.strategy})
    candidate_indices = np.flatnonzero(selection.candidate_mask)
    is_fraction = isinstance(options.keep, float) and round(options.keep * len(candidate_indices)) == mask.sum()
    fraction = float(options.keep if is_fraction else mask.sum() / len(candidate_indices))
    label = f"{RANDOM_SUBSET}, one draw" if selection.strategy == RANDOM_SUBSET else selection.strategy
    label += f" by {options.by}" if options.by else ""
    label += "" if np.array_equal(mask, selection.mask) else ", as recorded"
    return Coreset(options, label, fraction, mask, np.flatnonzero(mask), candidate_indices)


def build_clean_coreset(run: RunState, options: SelectionOptions, name: str | None) -> Coreset:
    """Return the fallback of a failed search: all rows that are neither flagged nor dropped by a decision."""
    scores = RunScores(run)
    can_clean = scores.get_flags() is not None or scores.get_actions().any()
    return build_coreset(run, options.model_copy(update={"keep": "clean" if can_clean else 1.0}), name)


def reselect_coreset(coreset: Coreset, holdout_run: RunState, name: str | None) -> Coreset:
    """Return `coreset` with the same fraction selected from `holdout_run`, which lacks the held-out rows."""
    options = coreset.options
    values: dict[str, Any] = options.get_values(SelectionOptions) | {"keep_rows": None}
    if options.keep != "clean" or options.keep_rows:
        values["keep"] = coreset.fraction
    if options.min_per_class:
        usable_count = holdout_run.table.usable_mask.sum()
        values["min_per_class"] = int(options.min_per_class * usable_count / len(coreset.candidate_indices)) or None
    # No option counts as explicit, so decisions override `keep`: some of them now apply to held-out rows.
    selection = select_coreset(RunScores(holdout_run, name), SelectionOptions.model_construct(set(), **values))
    candidate_indices = np.flatnonzero(selection.candidate_mask)
    return replace(coreset, row_indices=np.flatnonzero(selection.mask), candidate_indices=candidate_indices)


def _split_column_names(arguments: Sequence[str], columns: list[str]) -> list[str]:
    """Return the distinct names in `arguments`. Commas separate names, unless the argument is one of `columns`."""
    groups = ([argument] if argument in columns else map(str.strip, argument.split(",")) for argument in arguments)
    return list(dict.fromkeys(chain.from_iterable(groups)))


def _get_recorded_values(run: RunState, name: str | None) -> dict[str, Any]:
    record = run.manifest.coresets.get(name or DEFAULT_CORESET_NAME)
    return record.get_values(SelectionOptions) if record else {}
