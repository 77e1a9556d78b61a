"""Plan a comparison: which subsets are trained, with which jobs, and on which rows they are evaluated."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hf_coreset.algorithms.sampling import sample_stratified
from hf_coreset.comparison.coresets import Coreset
from hf_coreset.comparison.experiment import Experiment
from hf_coreset.comparison.formatting import format_percent
from hf_coreset.comparison.records import (
    DEFAULT_SET,
    FULL_SUBSET,
    RANDOM_SUBSET,
    SAME_STEPS_SUBSET,
    UNSEEN_SET,
    add_label_suffix,
)
from hf_coreset.storage import compute_digest
from hf_coreset.training.jobs import TrainingJob


@dataclass(frozen=True, eq=False)
class Subset:
    """One row of the table."""

    name: str
    fraction: float
    soft_labels: bool
    jobs: list[TrainingJob]  # One for each seed.
    coreset: Coreset | None = None  # The subset itself or, if a column has nulls, the source of a sample's candidates.

    @property
    def label(self) -> str:
        return add_label_suffix(self.name, self.soft_labels)


class Baselines(NamedTuple):
    """The baselines of one size. With `--soft-labels`, the first two have soft labels, like the coreset."""

    random: Subset  # A stratified sample of the coreset's size, drawn again for each seed.
    same_steps: Subset | None  # All rows for the coreset's steps. None for a probe and under `--budget steps`.
    hard_random: Subset | None  # The rows of `random` with hard labels. None without `--soft-labels`.


class CoresetPlan(NamedTuple):
    coreset: Coreset
    subset: Subset
    baselines: Baselines


@dataclass(frozen=True)
class ComparisonPlan:
    full: Subset  # Always with hard labels. The tolerance refers to it.
    soft_full: Subset | None
    coresets: list[CoresetPlan]
    subsets: list[Subset]  # All of the above, in the table's order.
    set_key: str  # Of the evaluation set that the verdicts are based on.
    is_searched: bool  # Whether this search or a previous one chose any of the coresets.


def plan_comparison(experiment: Experiment, coresets: list[Coreset], searched_keys: list[str]) -> ComparisonPlan:
    """Plan the trainings for `coresets`. `searched_keys` identifies the coresets that previous searches chose."""
    groups: dict[str, list[Coreset]] = {}  # Coresets with equal size and candidates have the same baselines.
    for coreset in map(experiment.exclude_held_out_rows, coresets):
        key = compute_digest(coreset.fraction, len(coreset.row_indices), coreset.candidate_indices)
        groups.setdefault(key, []).append(coreset)
    full = plan_all_rows(experiment)
    soft_full = plan_all_rows(experiment, soft_labels=True) if experiment.options.soft_labels else None
    subsets = list(filter(None, [full, soft_full]))
    coreset_plans = []
    for group in groups.values():
        baselines = _plan_baselines(experiment, group[0])
        plans = [CoresetPlan(coreset, plan_coreset(experiment, coreset), baselines) for coreset in group]
        subsets += filter(None, [*(plan.subset for plan in plans), *baselines])
        coreset_plans += plans
    is_searched = any(coreset.is_searched or coreset.options_key in searched_keys for coreset in coresets)
    set_key = UNSEEN_SET if is_searched and UNSEEN_SET in experiment.evaluation.sets else DEFAULT_SET
    return ComparisonPlan(full, soft_full, coreset_plans, subsets, set_key, is_searched)


def plan_all_rows(experiment: Experiment, soft_labels: bool = False) -> Subset:
    row_indices = np.flatnonzero(experiment.training_run.table.usable_mask)
    return _plan_subset(experiment, FULL_SUBSET, 1.0, soft_labels, len(row_indices), lambda _: row_indices)


def plan_coreset(experiment: Experiment, coreset: Coreset) -> Subset:
    rows = coreset.row_indices
    soft_labels = experiment.options.soft_labels
    subset = _plan_subset(experiment, coreset.label, coreset.fraction, soft_labels, len(rows), lambda _: rows)
    return replace(subset, coreset=coreset)


def _plan_baselines(experiment: Experiment, coreset: Coreset) -> Baselines:
    options = experiment.options
    row_count = len(coreset.row_indices)
    strata = experiment.run.table.targets.strata[coreset.candidate_indices]
    all_indices = np.flatnonzero(experiment.training_run.table.usable_mask)

    def sample_rows(seed: int) -> np.ndarray:
        return coreset.candidate_indices[sample_stratified(strata, row_count, seed)]

    def plan_random(soft_labels: bool) -> Subset:
        subset = _plan_subset(experiment, RANDOM_SUBSET, coreset.fraction, soft_labels, row_count, sample_rows)
        return subset if len(coreset.candidate_indices) == len(all_indices) else replace(subset, coreset=coreset)

    same_steps = None
    if options.budget == "epochs" and not options.probe:
        same_steps = _plan_subset(
            experiment, SAME_STEPS_SUBSET, coreset.fraction, options.soft_labels, row_count, lambda _: all_indices
        )
    return Baselines(plan_random(options.soft_labels), same_steps, plan_random(False) if options.soft_labels else None)


def _plan_subset(
    experiment: Experiment,
    name: str,
    fraction: float,
    soft_labels: bool,
    budget_rows: int,
    get_rows: Callable[[int], np.ndarray],
) -> Subset:
    """Return a subset that trains on `get_rows(seed)` for the steps that a subset of `budget_rows` rows gets."""
    description = add_label_suffix(name if fraction == 1 else f"{name} at {format_percent(fraction)}", soft_labels)
    steps = experiment.count_steps(budget_rows)
    seeds = range(experiment.options.seed, experiment.options.seed + experiment.options.seeds)
    jobs = [
        experiment.build_job(f"{description}, seed {seed}", get_rows(seed), seed, steps, soft_labels) for seed in seeds
    ]
    return Subset(name, fraction, soft_labels, jobs)
