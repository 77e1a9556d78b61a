"""The `select` command."""

from pathlib import Path

from datasets import Dataset, DatasetDict

from hf_coreset.commands.decorator import CommandResult, define_command
from hf_coreset.console import logger, silence_libraries
from hf_coreset.data.score_columns import ScoredDataset
from hf_coreset.data.split_column import partition_dataset
from hf_coreset.formatting import format_flags
from hf_coreset.options import ColumnOptions, CompareOptions, PruneOptions, SelectionOptions, SelectOptions
from hf_coreset.runs.added_columns import load_scored_splits
from hf_coreset.runs.state import RunState
from hf_coreset.runs.store import RunStore, load_run_state
from hf_coreset.selection.coresets import filter_split, store_coreset, store_decisions
from hf_coreset.selection.selector import select_coreset

ONLY_FOR_AUTO = "applies to the search of --keep auto. Add that, or leave it out."


@define_command(SelectOptions, positional_options=["keep"])
def select(scored: Dataset | DatasetDict | str | Path, options: SelectOptions) -> CommandResult[Dataset | DatasetDict]:
    """Select a coreset of exactly `round(keep * usable rows)` rows, in their original order.

    Args:
        scored: A dataset with score columns, or a run directory, in which the coreset is also recorded and exported.

    Returns:
        The coreset: a `Dataset` for a `Dataset`, else a `DatasetDict` whose other splits are complete.

    Example:
        coreset = select("runs/cifar10", keep=0.5)
    """
    if options.keep != "auto":
        options.reject_explicit(options.get_search_values(), ONLY_FOR_AUTO)
    if not isinstance(scored, str | Path):
        return _select_from_dataset(scored, options)
    reason = "cannot apply to a run directory, which was scored with its own. Score again."
    options.reject_explicit(ColumnOptions.model_fields, reason)
    run, verdict = select_in_run(load_run_state(scored, options.source), options)
    if verdict:
        logger.info(verdict)
    next_command = [] if verdict else ["push", run.directory, "USER/NAME", *format_flags({"name": options.name})]
    return CommandResult(lambda: load_coreset(run, options.name), next_command)


def select_in_run(run: RunState, options: SelectOptions | PruneOptions) -> tuple[RunState, str | None]:
    """Record the coreset in the run. Return the new state and, after `--keep auto`, the search's verdict."""
    store = RunStore.from_state(run, collective=True)
    if options.keep != "auto" or options.keep_rows is not None:
        return store_coreset(store, options, None), None
    from hf_coreset.comparison.search import find_smallest_coreset  # It imports torch.

    run = store_decisions(store, options.decisions) if options.decisions else run
    with silence_libraries():  # Again, for those that were just imported.
        selection_options = SelectionOptions(**options.get_values(SelectionOptions))
        compare_options = CompareOptions(**options.get_search_values(), name=options.name)
        searched_options, verdict = find_smallest_coreset(run, selection_options, compare_options)
    return store_coreset(store, options, searched_options), verdict


def load_coreset(run: RunState, name: str | None) -> DatasetDict:
    mask = run.get_coreset_mask(name)
    assert mask is not None, "The coreset has been selected."
    return filter_split(load_scored_splits(run), run.split, mask)


def _select_from_dataset(scored: Dataset | DatasetDict, options: SelectOptions) -> CommandResult[Dataset | DatasetDict]:
    reason = "is for a run directory, and this is a dataset. Pass the run's path instead."
    options.reject_explicit(["decisions", "export", "name", "source"], reason)
    splits = partition_dataset(scored)
    reader = ScoredDataset(splits, options.split, options.column_prefix, options.label_column)
    selection = select_coreset(reader, options)
    for note in selection.notes:
        logger.info(note)
    rows = reader.dataset if isinstance(scored, Dataset) else splits
    return CommandResult(lambda: filter_split(rows, reader.split, selection.mask))
