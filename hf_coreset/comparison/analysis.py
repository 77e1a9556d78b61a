"""Analyze the trainings of a comparison: summarize each subset, and compare each coreset with its baselines."""

import math

import numpy as np

from hf_coreset.algorithms.intervals import Interval, estimate_difference
from hf_coreset.comparison.coresets import Coreset
from hf_coreset.comparison.experiment import Experiment
from hf_coreset.comparison.planning import ComparisonPlan, Subset
from hf_coreset.comparison.records import BETTER_THAN_RANDOM, Evidence, MetricSummary, SubsetResult, TrialResult
from hf_coreset.comparison.trials import decode_outcomes
from hf_coreset.formatting import format_count
from hf_coreset.options import SelectionOptions


def analyze_results(
    experiment: Experiment, plan: ComparisonPlan, trials: dict[Subset, list[TrialResult]]
) -> tuple[list[SubsetResult], dict[Coreset, Evidence]]:
    """Return the table's rows, and the evidence on each coreset. `trials` has one result per job of each subset."""
    run = experiment.run
    evaluation_set = experiment.evaluation.sets[plan.set_key]
    outcomes = {subset: decode_outcomes(trials[subset], plan.set_key) for subset in plan.subsets}

    def subtract_subsets(first: Subset, second: Subset) -> Interval:
        return estimate_difference(outcomes[first], outcomes[second], evaluation_set.novel_group_ids).compute_interval()

    results = {}
    for subset in plan.subsets:
        result = _summarize_subset(subset, trials[subset], plan.set_key)
        loss = {} if subset is plan.full else {"loss": subtract_subsets(plan.full, subset)}
        results[subset] = result.model_copy(update=loss)

    evidence = {}
    image_sizes = run.dataset.load_index(run.split).table["nbytes"].to_numpy()
    for coreset, subset, (random, same_steps, hard_random) in plan.coresets:
        over_random = subtract_subsets(subset, random)
        payback = compute_payback(run.manifest.timings.total_seconds, results[plan.full], results[subset])
        coreset_fields = {
            "choice": coreset.options.get_values(SelectionOptions),
            "over_random": over_random,
            "over_same_steps": same_steps and subtract_subsets(subset, same_steps),
            "verdict": classify_difference(over_random, experiment.options.seeds),
            "payback": None if experiment.options.probe else payback,
            "bytes_saved": int(image_sizes[run.table.usable_mask & ~coreset.mask].sum()),
        }
        if hard_random:
            coreset_fields["soft_label_gain"] = subtract_subsets(random, hard_random)
        results[subset] = results[subset].model_copy(update=coreset_fields)
        evidence[coreset] = Evidence(
            options=experiment.public_options,
            explicit_options=experiment.collect_explicit_options(coreset),
            tested_on=str(evaluation_set),
            results=[
                results[row] for row in (plan.full, subset, random, same_steps, hard_random, plan.soft_full) if row
            ],
            kept_rows=int(coreset.mask.sum()),
            usable_rows=int(run.table.usable_mask.sum()),
            notes=_collect_notes(experiment, plan, results[plan.full].rows),
            is_search_failed=coreset.is_search_failed,
        )
    return list(results.values()), evidence


def get_rank(evidence: Evidence) -> tuple[float, float]:
    """Return a key that sorts the smallest coreset within the tolerance first, else the one with the highest metric."""
    return evidence.kept_rows if evidence.is_within_tolerance else math.inf, -evidence.coreset.percentage


def classify_difference(over_random: Interval, seed_count: int) -> str:
    """Return the verdict against the random baseline. One seed cannot show the variance between random subsets."""
    if seed_count < 2 or over_random.low <= 0 <= over_random.high:
        return "no clear difference"
    return BETTER_THAN_RANDOM if over_random.points > 0 else "worse"


def compute_payback(scoring_seconds: float, full: SubsetResult, coreset: SubsetResult) -> int | None:
    """Return the number of trainings on `coreset` that save `scoring_seconds`, or None if it saves no time."""
    saved_seconds = full.seconds - coreset.seconds
    return math.ceil(scoring_seconds / saved_seconds) if saved_seconds > 0 and coreset.steps < full.steps else None


def _summarize_subset(subset: Subset, trials: list[TrialResult], set_key: str) -> SubsetResult:
    metrics = {}
    for name in trials[0].tests[set_key].metrics:
        values = [trial.tests[set_key].metrics[name] for trial in trials]
        spread = float(np.std(values, ddof=1)) if len(values) > 1 else None
        metrics[name] = MetricSummary(mean=float(np.mean(values)), spread=spread, values=values)
    row_count = len(subset.jobs[0].row_indices)
    seconds = float(np.median([trial.seconds for trial in trials]))  # Not the mean: the first training is slower.
    result = SubsetResult(
        subset=subset.label,
        keep=subset.fraction,
        rows=row_count,
        steps=trials[0].steps,
        seconds=seconds,
        metrics=metrics,
    )
    return result.model_copy(update={"soft_labels": True}) if subset.soft_labels else result


def _collect_notes(experiment: Experiment, plan: ComparisonPlan, full_row_count: int) -> list[str]:
    evaluation_set = experiment.evaluation.sets[plan.set_key]
    notes = list(evaluation_set.notes)
    if leak_count := int((~evaluation_set.is_novel).sum()):
        notes.append(f"Only the plain metric includes the {format_count(leak_count, 'row')} duplicated in training.")
    if experiment.options.probe:
        notes.append("Steps and times are the solver's. Seeds change only the random subsets.")
    if plan.is_searched:
        notes.append("The search did not use these rows.")
    if experiment.evaluation.is_held_out:
        notes.append(f"The same fraction was selected again from the {full_row_count:,} rows that were not held out.")
    return notes
