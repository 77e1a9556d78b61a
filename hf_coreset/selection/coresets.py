"""Select coresets in a run, and apply decisions to them. This needs no model and decodes no image."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from datasets import Dataset, DatasetDict

from hf_coreset import private_api
from hf_coreset.algorithms.flags import Action
from hf_coreset.algorithms.reliability import NOISE_THRESHOLD, SCORE_COMMAND_ADVICE, describe_reliability
from hf_coreset.console import logger
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import format_command, format_count
from hf_coreset.options import OpenRunOptions, PruneOptions, SelectionOptions, SelectOptions
from hf_coreset.runs.decisions import format_decision_counts, has_same_decisions, merge_decisions, read_decisions
from hf_coreset.runs.exports import export_coreset, get_exported_splits, remove_export
from hf_coreset.runs.extension import NEW_IMAGE_COLUMN
from hf_coreset.runs.file_lists import write_file_lists
from hf_coreset.runs.layout import DEFAULT_CORESET_NAME, SCORES_FILE, add_coreset_suffix
from hf_coreset.runs.manifest import CoresetRecord
from hf_coreset.runs.soft_labels import save_soft_labels
from hf_coreset.runs.state import RunState
from hf_coreset.runs.store import RunStore, load_run_state
from hf_coreset.selection.drop_reasons import record_drop_reasons
from hf_coreset.selection.run_scores import RunScores
from hf_coreset.selection.selector import Selection, select_coreset
from hf_coreset.storage import compute_digest


def filter_split(scored: Dataset | DatasetDict, split: str, mask: np.ndarray) -> Dataset | DatasetDict:
    """Return `scored` with only the rows in `mask` in `split`."""
    if isinstance(scored, DatasetDict):
        return DatasetDict({**scored, split: filter_split(scored[split], split, mask)})
    fingerprint = compute_digest(private_api.get_fingerprint(scored), mask)
    return scored.select(np.flatnonzero(mask), keep_in_memory=True, new_fingerprint=fingerprint)


def open_with_decisions(run: str | Path, options: OpenRunOptions) -> RunState:
    """Open `run`, after storing the decisions file in `options`, if there is one."""
    state = load_run_state(run, options.source)
    return store_decisions(RunStore.from_state(state), options.decisions) if options.decisions else state


def store_decisions(store: RunStore, path: str | Path) -> RunState:
    return store.update_state(lambda run: _reselect_coresets(store, run, _apply_decisions(run, path)))


def store_coreset(
    store: RunStore, options: SelectOptions | PruneOptions, searched_options: SelectionOptions | None
) -> RunState:
    """Select and save the coreset of `options`, with their decisions. `searched_options` are from `--keep auto`."""
    name = options.name or DEFAULT_CORESET_NAME
    splits = options.splits if isinstance(options, PruneOptions) else None

    def save_selection(stored_run: RunState) -> RunState:
        run = stored_run
        selection_options = searched_options or options
        if options.decisions and not searched_options:  # They were stored before the search.
            run = _apply_decisions(run, options.decisions)
            if name in run.manifest.coresets and not options.get_explicit_values(SelectionOptions):
                selection_options = _get_recorded_options(run, name)
        selection = select_coreset(RunScores(run, name), selection_options)  # If this raises, nothing is saved.
        run = _reselect_coresets(store, stored_run, run, skipped_name=name)
        return _save_coreset(store, run, name, selection, options.export, splits)

    return store.update_state(save_selection)


def refresh_coresets(store: RunStore, run: RunState, score_name: str) -> RunState:
    """After `score_name` has changed, select the coresets that rank by it again, and rewrite the others' exports."""
    spellings = {score_name, (run.manifest.options.column_prefix or "") + score_name}
    names = [name for name, record in run.manifest.coresets.items() if not spellings.isdisjoint(record.columns)]
    selections = select_recorded_coresets(run, names, "new values")
    for name in run.manifest.coresets:
        mask = run.get_coreset_mask(name)
        if name not in selections and mask is not None:
            if splits := _list_rewritable_splits(run, name):
                export_coreset(run, name, mask, splits)
            else:
                remove_export(run, name)
    return save_selections(store, run, selections)


def record_coreset(run: RunState, name: str, selection: Selection) -> RunState:
    """Return `run` with the record and the columns of `selection` as its coreset `name`. Nothing is written."""
    mask = selection.mask
    options = selection.options
    row_count = int(mask.sum())
    values = options.get_values(SelectionOptions) | {"strategy": selection.strategy}
    if isinstance(options.keep, float) and row_count != round(options.keep * selection.candidate_mask.sum()):
        values |= {"keep": row_count / selection.candidate_mask.sum(), "keep_rows": row_count}
    record = CoresetRecord(**values, columns=list(selection.columns), rows=row_count)
    old_record = run.manifest.coresets.get(name)
    if old_record and old_record.selection_options == record.selection_options:
        old_mask = run.get_coreset_mask(name)
        if old_mask is not None and np.array_equal(old_mask, mask):
            record = record.model_copy(update={"format_version": old_record.format_version})
    run = run.replace_columns({add_coreset_suffix("in_coreset", name, "_"): pa.array(mask)})
    run = run.replace_manifest_fields(coresets=run.manifest.coresets | {name: record})
    return record_drop_reasons(run, name, mask)


def _apply_decisions(run: RunState, path: str | Path) -> RunState:
    """Return `run` with the decisions in `path`, or `run` itself if it already has them."""
    decisions = read_decisions(path, run.dataset.load_file_paths(run.split), run.classes, run.table.usable_mask)
    updated_run = merge_decisions(run, decisions)
    logger.info(format_decision_counts(updated_run))
    return run if has_same_decisions(run, updated_run) else updated_run


def _reselect_coresets(store: RunStore, old_run: RunState, run: RunState, skipped_name: str | None = None) -> RunState:
    """If `run` has other decisions than `old_run`, select and save each of its coresets but `skipped_name` again."""
    names = [] if run is old_run else [name for name in run.manifest.coresets if name != skipped_name]
    return save_selections(store, run, select_recorded_coresets(run, names))


def select_recorded_coresets(run: RunState, names: Iterable[str], cause: str = "decisions") -> dict[str, Selection]:
    """Select all coresets in `names` before any is written, so that a change which contradicts one changes nothing."""
    selections = {}
    for name in names:
        try:
            selections[name] = select_coreset(RunScores(run, name), _get_recorded_options(run, name))
        except CoresetError as error:
            raise CoresetError(f"The {cause} do not fit the coreset {name!r}: {error}") from None
    return selections


def save_selections(store: RunStore, run: RunState, selections: dict[str, Selection]) -> RunState:
    for name, selection in selections.items():
        splits = _list_rewritable_splits(run, name)
        run = _save_coreset(store, run, name, selection, bool(splits), splits)
    return run


def _list_rewritable_splits(run: RunState, name: str) -> list[str]:
    """Return the splits of the coreset's export, or none if rewriting it would download the dataset again."""
    return [] if run.provenance.is_streamed else get_exported_splits(run, name)


def _get_recorded_options(run: RunState, name: str) -> SelectionOptions:
    """Return the options that the coreset `name` was selected with, at the nearest size that the decisions allow."""
    record = run.manifest.coresets[name]
    min_size = (run.table.actions == Action.KEEP).sum()
    max_size = (run.table.usable_mask & (run.table.actions != Action.DROP)).sum()
    if record.keep == "clean" or min_size <= record.rows <= max_size:
        return record.selection_options
    return record.selection_options.model_copy(update={"keep_rows": int(np.clip(record.rows, min_size, max_size))})


def _save_coreset(
    store: RunStore, run: RunState, name: str, selection: Selection, export: bool, splits: Sequence[str] | None
) -> RunState:
    """Write the coreset's export, column, record and file lists, in a transaction, and return the new state."""
    mask = selection.mask
    run.dataset.check_unchanged()
    save_soft_labels(run)  # A run of an earlier release has none yet.
    if export:
        export_coreset(run, name, mask, splits)
    else:
        remove_export(run, name)
    run = record_coreset(run, name, selection)
    store.save_state(run)
    write_file_lists(run, name, mask)
    path = run.directory / (add_coreset_suffix("coreset", name) if export else SCORES_FILE)
    logger.info(f"Kept {mask.sum():,} of {len(mask):,} rows with the {selection.strategy} strategy, in {path}.")
    for note in [*selection.notes, *_collect_run_notes(run, name, mask)]:
        logger.info(note)
    return run


def _collect_run_notes(run: RunState, name: str, mask: np.ndarray) -> list[str]:
    notes = []
    sampled_rows = run.get_sampled_row_indices()
    if sampled_rows is not None:
        unscored_rows = format_count(int((run.table.original_targets.strata >= 0).sum()) - len(sampled_rows), "row")
        notes.append(f"--max-rows left {unscored_rows} unscored. The coreset is a fraction of the others.")
    if run.manifest.is_audited and run.manifest.audited_duplicates is None:
        command = format_command("audit", run.directory)
        notes.append(f"This run's audit did not verify its duplicates, and may flag good rows. Run `{command}`.")
    record = run.manifest.coresets[name]
    if record.strategy not in ("auto", "random"):
        reliability = run.manifest.reliability
        noisy_names = [column for column in record.columns if reliability.get(column, 1) < NOISE_THRESHOLD]
        notes += filter(None, [describe_reliability(reliability, noisy_names, SCORE_COMMAND_ADVICE)])
    previous_mask = RunScores(run, name).get_previous_coreset_mask()
    if previous_mask is not None:
        new_image_count = (mask & run.table.arrow[NEW_IMAGE_COLUMN].to_numpy()).sum()
        notes.append(
            f"Against the previous coreset: {format_count((previous_mask & mask).sum(), 'row')} kept, "
            f"{(previous_mask & ~mask).sum():,} removed, {(mask & ~previous_mask).sum():,} added "
            f"({new_image_count:,} of them new images)."
        )
    return notes
