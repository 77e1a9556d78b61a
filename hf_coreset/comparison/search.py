"""`--keep auto`: find the smallest fraction on which the target stays within the tolerance."""

from contextlib import suppress
from dataclasses import replace
from functools import cache

from hf_coreset.algorithms.intervals import Difference, estimate_difference
from hf_coreset.comparison import formatting
from hf_coreset.comparison.accumulation import store_subsets
from hf_coreset.comparison.bisection import CANDIDATE_FRACTIONS, find_smallest_fraction, is_acceptable
from hf_coreset.comparison.coresets import Coreset, build_clean_coreset, build_coreset
from hf_coreset.comparison.experiment import Experiment, create_experiment
from hf_coreset.comparison.pipeline import compare_coresets
from hf_coreset.comparison.planning import plan_all_rows, plan_coreset
from hf_coreset.comparison.records import SEARCH_SET, UNSEEN_SET, load_records, update_records
from hf_coreset.comparison.target import is_same_model
from hf_coreset.comparison.trials import create_executor, decode_outcomes
from hf_coreset.console import logger
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import format_count, format_flags, quote_arguments
from hf_coreset.images.pretrained import resolve_model_name
from hf_coreset.option_parsing import merge_option_layers
from hf_coreset.options import CompareOptions, HoldoutOptions, SelectionOptions, TrainingOptions
from hf_coreset.runs.state import RunState

# For the time estimate, in units of one training on all rows.
BISECTION_COST = 2
VERDICT_COST_PER_SEED = 1.5  # The coreset and its two baselines, assuming half of the rows.


def find_smallest_coreset(
    run: RunState, selection: SelectionOptions, options: CompareOptions
) -> tuple[SelectionOptions, str]:
    """Return `selection` with a fraction or "clean" instead of "auto", and the sentence, which the caller logs."""
    build_clean_coreset(run, selection, options.name)  # Invalid options must raise before any training.
    experiment = create_experiment(run, _merge_last_search(run, options), is_search=True)
    records, coreset = compare_coresets(experiment, [search_fractions(experiment, selection)])
    logger.info("")
    return coreset.options, str(records.sentence)


def search_fractions(experiment: Experiment, selection: SelectionOptions) -> Coreset:
    """Return the smallest passing coreset, using only the search set. A repeated search reuses every training."""
    options = experiment.options
    search_set = experiment.evaluation.search
    target = formatting.format_target(experiment.public_options)
    tolerance = formatting.format_tolerance(options.tolerance)
    logger.info(f"Searching on {search_set} for the smallest fraction that keeps {target} within {tolerance}.")
    full_jobs = plan_all_rows(experiment).jobs
    later_steps = round((BISECTION_COST + VERDICT_COST_PER_SEED * options.seeds) * full_jobs[0].step_count)
    full_trials = create_executor(experiment, SEARCH_SET).run_jobs(full_jobs, later_steps)
    full_outcomes = decode_outcomes(full_trials, SEARCH_SET)
    metric_label = formatting.get_metric_label(full_trials[0].tests[SEARCH_SET].metrics)
    executor = create_executor(experiment, logged_set=None)

    def build_candidate(fraction: float) -> Coreset:
        return build_coreset(experiment.run, selection.model_copy(update={"keep": fraction}), options.name)

    @cache
    def measure_loss(fraction: float, seed_count: int) -> Difference:
        subset = plan_coreset(experiment, experiment.exclude_held_out_rows(build_candidate(fraction)))
        subset = replace(subset, jobs=subset.jobs[:seed_count])
        outcomes = decode_outcomes(executor.run_jobs(subset.jobs, later_steps=None), SEARCH_SET)
        store_subsets(experiment, UNSEEN_SET, [subset])
        loss = estimate_difference(full_outcomes, outcomes, search_set.novel_group_ids)
        status = "fails" if loss.points > options.tolerance else "inconclusive"
        status = "passes" if is_acceptable(loss, options.tolerance) else status
        difference = formatting.format_difference(-loss.points, -loss.compute_interval())
        trial = f"{formatting.format_percent(fraction)}, {format_count(seed_count, 'seed')}"
        error = f"standard error {loss.standard_error:.1f}"
        logger.info(f"  {trial}: {status}. {metric_label} against all rows: {difference} ({error})")
        return loss

    clean = build_clean_coreset(experiment.run, selection, options.name)
    class_sizes = experiment.run.table.targets.count_rows_per_class(experiment.training_run.table.usable_mask)
    fractions = []
    for fraction in CANDIDATE_FRACTIONS:
        with suppress(CoresetError):  # Decisions and --min-per-class rule out some fractions.
            row_count = len(experiment.exclude_held_out_rows(build_candidate(fraction)).row_indices)
            if row_count >= (class_sizes > 0).sum() and fraction < clean.fraction:
                fractions.append(fraction)
    smallest = find_smallest_fraction(fractions, measure_loss, options.tolerance, options.seeds)
    coreset = clean if smallest is None else build_candidate(smallest)
    return replace(coreset, is_searched=True, is_search_failed=smallest is None)


def save_search_options(experiment: Experiment) -> None:
    """Store the explicit options of `compare --keep auto`, so that `select --keep auto` can repeat its search."""
    options = experiment.options
    names = {*options.get_result_values(TrainingOptions), *HoldoutOptions.model_fields}
    names |= {"tolerance", "seeds", "budget", "soft_labels", "ood_dataset"}
    values = {name: value for name, value in experiment.explicit_values.items() if name in names}
    values |= {"model": resolve_model_name(options.model), "probe": options.probe}
    update_records(experiment.run, lambda _: {"last_search": values})


def _merge_last_search(run: RunState, options: CompareOptions) -> CompareOptions:
    """Return `options` over those of the last `compare --keep auto`, unless that search had another target."""
    explicit_values = options.get_explicit_values(CompareOptions)
    try:
        last_values = load_records(run, collective=True).last_search
    except CoresetError:  # `create_experiment` rebuilds a corrupt file.
        return options
    if not last_values or explicit_values.get("probe", last_values["probe"]) != last_values["probe"]:
        return options
    model = explicit_values.get("target_model", last_values["model"])  # An explicit None means the run's model.
    if model is None or not is_same_model(model, last_values["model"]):
        return options
    flags = format_flags(last_values | explicit_values)
    logger.info(f"Using the options of the last search: {quote_arguments(*flags)}")
    return merge_option_layers(CompareOptions, last_values, explicit_values)
