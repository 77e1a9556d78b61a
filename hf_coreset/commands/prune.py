"""The `prune` command."""

import numpy as np
from datasets import Dataset, DatasetDict

from hf_coreset.algorithms.scores import PRIORITY, get_score_columns
from hf_coreset.algorithms.strategies import compute_keep_count
from hf_coreset.commands.compare import check_search_options
from hf_coreset.commands.decorator import CommandResult, define_command
from hf_coreset.commands.select import ONLY_FOR_AUTO, load_coreset, select_in_run
from hf_coreset.console import logger
from hf_coreset.data.loading import DatasetLike
from hf_coreset.data.score_columns import list_numeric_columns
from hf_coreset.data.source import DatasetSource
from hf_coreset.distributed import run_on_main_process
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import format_flags
from hf_coreset.option_parsing import merge_option_layers
from hf_coreset.options import CompareOptions, PruneOptions, TargetOptions, TrainingOptions
from hf_coreset.publishing.pipeline import check_push_allowed, push_run
from hf_coreset.reporting.html_report import write_report
from hf_coreset.runs.added_columns import match_input_type
from hf_coreset.runs.decisions import read_decisions
from hf_coreset.runs.exports import check_splits
from hf_coreset.runs.extension import open_previous_run
from hf_coreset.runs.state import RunState
from hf_coreset.scoring.pipeline import open_source, score_source
from hf_coreset.selection.config import resolve_strategy
from hf_coreset.selection.user_scores import list_user_scores

PUSH_ONLY_OPTIONS = ("public", "scores_only", "include_scored", "republish", "dry_run", "license")


@define_command(PruneOptions, positional_options=["keep"])
def prune(dataset: DatasetLike, options: PruneOptions) -> CommandResult[Dataset | DatasetDict]:
    """Score and audit a dataset, select its coreset, write a report and, with `push_to_hub`, publish it.

    Args:
        dataset: A Hub name, a local directory or file, a `Dataset` or a `DatasetDict`.

    Returns:
        The coreset: a `Dataset` for a `Dataset`, else a `DatasetDict` whose other splits are complete.

    Example:
        coreset = prune("uoft-cs/cifar10", keep=0.5)
    """
    previous, options = open_previous_run(options)
    repo_id = options.push_to_hub
    if repo_id is None:
        reason = "is about publishing. Add --push-to-hub USER/NAME, or leave it out."
        options.reject_explicit(PUSH_ONLY_OPTIONS, reason)
    if options.keep != "auto":
        options.reject_explicit(TargetOptions.model_fields, ONLY_FOR_AUTO)
    source = open_source(dataset, options)
    _check_selection_options(source, options, previous)
    if repo_id is not None:
        run_on_main_process(lambda: check_push_allowed(repo_id, source.provenance, options))
    # A streamed dataset does not fit the disk, so its coreset is uploaded without a local export.
    if source.provenance.is_streamed and repo_id and "export" not in options.model_fields_set:
        options = options.model_copy(update={"export": False})
    run = score_source(source, options, previous, _estimate_export_bytes(source, options))
    run, verdict = select_in_run(run, options)
    run_on_main_process(lambda: write_report(run, options.name))
    if repo_id is not None:
        run_on_main_process(lambda: push_run(run, repo_id, options))
    if verdict:
        logger.info(verdict)
    next_command = [] if verdict else ["compare", run.directory, *format_flags({"name": options.name})]
    return CommandResult(lambda: match_input_type(dataset, run, load_coreset(run, options.name)), next_command)


def _check_selection_options(source: DatasetSource, options: PruneOptions, previous: RunState | None) -> None:
    """Raise now, before training, the errors that the selection would raise after it."""
    columns = [*get_score_columns(options.scores), *([PRIORITY, "label_quality"] if options.audit else [])]
    if options.by:
        columns += [
            *list_numeric_columns(source.features.arrow_schema),
            *list_user_scores(previous, options.output_dir),
        ]
    resolve_strategy(options, columns)
    check_splits(list(source.splits), options.splits)
    if options.keep == "clean" and not options.audit:
        raise CoresetError("--keep clean drops the rows that the audit flags, so it cannot go with --no-audit.")
    if options.keep == "auto" and options.soft_labels:
        if source.classes.is_multi_label:
            raise CoresetError("--soft-labels needs one class for each row, and this dataset is multi-label.")
        if not options.audit and not options.probe:
            raise CoresetError("--soft-labels needs the features that the audit computes. Omit --no-audit.")
    if options.keep == "auto":
        layers = (options.get_explicit_values(TrainingOptions), options.get_search_values())
        check_search_options(merge_option_layers(CompareOptions, *layers), source)
    if not source.train.is_local:
        return
    labelled_mask = source.targets.labelled_mask
    row_count = min(int(labelled_mask.sum()), options.max_rows or len(labelled_mask))
    if row_count and options.keep_rows is None and isinstance(options.keep, float):
        compute_keep_count(options.keep, row_count)
    if row_count and options.keep_rows and options.keep_rows > row_count:
        raise CoresetError(f"--keep-rows {options.keep_rows} is more than the {row_count:,} usable rows. Lower it.")
    if options.decisions:
        read_decisions(options.decisions, source.load_index(source.split).display_paths, source.classes, labelled_mask)


def _estimate_export_bytes(source: DatasetSource, options: PruneOptions) -> int:
    if not options.export:
        return 0
    fraction = options.keep if isinstance(options.keep, float) and options.keep_rows is None else 1
    fraction *= min(1, (options.max_rows or np.inf) / max(1, source.train.estimated_row_count))
    splits = options.splits or source.splits
    return int(sum(source.splits[name].nbytes * (fraction if name == source.split else 1) for name in splits))
