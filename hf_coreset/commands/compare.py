"""The `compare` command."""

from pathlib import Path
from typing import Any

import numpy as np

from hf_coreset.commands.decorator import CommandResult, define_command
from hf_coreset.comparison.coresets import build_clean_coreset, build_coreset, find_recorded_mask, list_selections
from hf_coreset.comparison.evaluation_sets import check_group_overlap
from hf_coreset.comparison.experiment import create_experiment
from hf_coreset.comparison.pipeline import compare_coresets
from hf_coreset.comparison.records import compute_verdict_key
from hf_coreset.comparison.search import save_search_options, search_fractions
from hf_coreset.comparison.target import load_target, resolve_target_options
from hf_coreset.console import logger
from hf_coreset.data.source import DatasetSource
from hf_coreset.data.split_names import list_evaluation_splits
from hf_coreset.devices import start_processes
from hf_coreset.formatting import format_command, format_flags
from hf_coreset.options import CompareOptions, SelectionOptions, TargetOptions, TrainingOptions
from hf_coreset.selection.coresets import open_with_decisions


@define_command(CompareOptions)
def compare(run: str | Path, options: CompareOptions) -> CommandResult[dict[str, Any]]:
    """Train on coresets, on random subsets and on all rows, and report the differences in accuracy.

    Without `keep`, it tests the recorded coreset. With `keep="auto"`, it searches for the smallest fraction within
    `tolerance`. Omitted training options are those of the run. Finished trainings are stored, and never repeated.
    `results.csv` and `curve.png` in the run directory show the current results of this and all earlier calls.

    Args:
        run: The run directory that `score` or `prune` wrote.

    Returns:
        The content of `compare.json`. `sentence` is the recommendation, and `results` has one entry for each row of
        the table. An entry's `loss` is the metric on all rows minus that on the subset, in percentage points.

    Example:
        comparison = compare("runs/photos", keep=[0.3, 0.5], by=["du", "el2n"], seeds=3)
        print(comparison["sentence"])
    """
    start_processes(options)
    state = open_with_decisions(run, options)
    name = options.name
    # Any of these options selects from the current scores, which may differ from those of the recorded coreset.
    is_recorded_requested = not (options.keep or options.keep_rows or options.strategy or options.by)
    searches = []
    coresets = []
    for selection in list_selections(state, options):
        if selection.keep == "auto":
            build_clean_coreset(state, selection, name)  # Invalid options must raise before any training.
            searches.append(selection)
        else:
            recorded_mask = find_recorded_mask(state, selection, name) if is_recorded_requested else None
            coresets.append(build_coreset(state, selection, name, recorded_mask))

    experiment = create_experiment(state, options, is_search=bool(searches))
    if searches:
        save_search_options(experiment)
    searched_coresets = [search_fractions(experiment, selection) for selection in searches]
    records, best = compare_coresets(experiment, searched_coresets + coresets)

    recorded_mask = find_recorded_mask(state, best.options, name)
    is_recorded = recorded_mask is not None and np.array_equal(recorded_mask, best.mask)
    evidence = records.verdicts[compute_verdict_key(state, best.mask)]
    if not is_recorded and (best.is_search_failed or evidence.is_within_tolerance):
        logger.info(f"\nTo keep those rows: {format_command('select', run, *_format_select_flags(best.options, name))}")
    logger.info(f"\n{records.sentence}")
    return CommandResult(records.to_json)


def check_search_options(options: CompareOptions, source: DatasetSource) -> None:
    """Raise before scoring if a search on `source` would fail after it. `options` includes those of scoring."""
    if options.target_model or not options.probe:  # A probe on the run's features loads no other model.
        scoring_values = options.get_explicit_values(TrainingOptions) | {"probe": options.probe}
        explicit_values = options.get_explicit_values(TargetOptions) | {"probe": options.probe}
        load_target(resolve_target_options(scoring_values, explicit_values), class_count=2)
    if options.group_column:
        source.read_groups(source.split, options.group_column)  # Raises for an unknown column.
        for split in set(list_evaluation_splits(source.splits)) - {source.split}:
            check_group_overlap(source, split, options.group_column)


def _format_select_flags(options: SelectionOptions, name: str | None) -> list[str]:
    """Return the flags of `select` for the size, and for every other option that differs from its default."""
    defaults = SelectionOptions(strategy="auto").get_values(SelectionOptions)
    size = {"keep_rows": options.keep_rows} if options.keep_rows else {"keep": options.keep}
    values = options.get_values(SelectionOptions)
    changed = {key: value for key, value in values.items() if value != defaults[key] and key != "keep"}
    return format_flags(size | changed | {"name": name})
