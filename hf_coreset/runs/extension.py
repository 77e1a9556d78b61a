"""`--extend`: carry options, labels, decisions, user scores and coresets over to a run of a changed dataset."""

from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa

from hf_coreset.algorithms.flags import DROPPED_FIRST, Action
from hf_coreset.console import logger
from hf_coreset.data.file_tree import get_file_name
from hf_coreset.data.row_index import RowIndex
from hf_coreset.data.source import DatasetSource
from hf_coreset.data.targets import Targets
from hf_coreset.errors import CoresetError, warn
from hf_coreset.formatting import format_count
from hf_coreset.options import MachineOptions, ScoreOptions, ScoringOptions, SelectionOptions, TrainingOptions
from hf_coreset.runs.decisions import Decisions, merge_decisions
from hf_coreset.runs.layout import CHECKPOINTS_DIRECTORY, DEFAULT_CORESET_NAME, add_coreset_suffix
from hf_coreset.runs.manifest import Manifest
from hf_coreset.runs.row_matching import RowIdentity, find_previous_duplicates, match_identities
from hf_coreset.runs.state import RunState
from hf_coreset.runs.store import RunStore, load_run_state
from hf_coreset.runs.user_scores import find_name_conflict

PREVIOUS_CORESET_COLUMN = "in_earlier_coreset"
NEW_IMAGE_COLUMN = "new_image"
NEW_CANDIDATE_COLUMN = "new_candidate"


def open_previous_run[Requested: ScoreOptions](options: Requested) -> tuple[RunState | None, Requested]:
    """Return the run that `options.extend` names, if any, and `options` with that run's values as defaults."""
    if not options.extend:
        return None, options
    previous = load_run_state(options.extend)
    if options.output_dir and Path(options.output_dir).expanduser().resolve() == previous.directory.resolve():
        message = f"--extend leaves {previous.directory} unchanged, and writes a new run. Pass another --output-dir."
        raise CoresetError(message)
    manifest = previous.manifest
    explicit_names = options.model_fields_set
    excluded_names = {*manifest.defaults, *MachineOptions.model_fields, "output_dir", "revision", "audit"}
    if manifest.model is None or manifest.model.own_trainer or "model" in explicit_names:
        excluded_names |= {*TrainingOptions.model_fields, *ScoringOptions.model_fields} - {"seed"}
    if "epochs" in explicit_names:
        excluded_names |= {"window", "score_epoch"}
    values = manifest.options.model_dump(exclude=excluded_names, exclude_defaults=True)
    values |= manifest.source.reading or {}
    coreset = manifest.coresets.get(getattr(options, "name", None) or DEFAULT_CORESET_NAME)
    if coreset and isinstance(options, SelectionOptions):
        overridden_pairs = [pair for pair in ({"keep", "keep_rows"}, {"by", "strategy"}) if pair & explicit_names]
        values |= coreset.selection_options.model_dump(exclude={"seed"}.union(*overridden_pairs))
    inherited_values = {name: value for name, value in values.items() if name not in explicit_names}
    return previous, options.model_copy(update=inherited_values)


def carry_over_labels(previous: RunState, store: RunStore, source: DatasetSource) -> None:
    """Record the previous run's relabellings in the manifest, so that the new run is trained and audited with them.

    Once the new run has training records or checkpoints, its labels stay as they are.
    """

    def add_labels(manifest: Manifest) -> Manifest:
        if manifest.is_finished or manifest.timings.runs or (store.directory / CHECKPOINTS_DIRECTORY).exists():
            return manifest
        _, duplicates = _match_rows(previous, source.load_index(source.split), source.targets)
        return manifest.replace_fields(scoring_labels=_get_carried_labels(previous, source.targets, duplicates))

    if previous.table.relabelled_mask.any():
        store.update_manifest(add_labels)


def carry_over_decisions(previous: RunState, run: RunState) -> RunState:
    """Return `run` with the previous decisions and user scores, and a column for the rows of each previous coreset."""
    # Do this once only, so that repeating the command never overrides later decisions.
    if run.table.has_column(NEW_IMAGE_COLUMN) or previous.directory.resolve() == run.directory.resolve():
        return run
    targets = run.table.original_targets
    matches, duplicates = _match_rows(previous, run.dataset.load_index(run.split), targets)
    is_matched = matches >= 0
    is_label_changed = np.zeros(len(matches), bool)
    for row in np.flatnonzero(is_matched).tolist():
        is_label_changed[row] = targets.format_label(row) != previous.table.original_targets.format_label(matches[row])
    actions = np.where((duplicates >= 0) & run.table.usable_mask, previous.table.actions[duplicates], Action.NONE)
    # A new duplicate of a dropped image is dropped too, but a new duplicate of a kept image is not forced in.
    actions[~is_matched & (actions == Action.KEEP)] = Action.NONE
    labels = _get_carried_labels(previous, targets, duplicates)
    decisions = Decisions(
        {row: Action(actions[row]) for row in np.flatnonzero(actions).tolist()},
        {row: label for row, label in labels.items() if run.table.usable_mask[row]},
    )
    logger.info(
        f"Since {previous.directory}: {format_count(int((~is_matched).sum()), 'image')} added, "
        f"{len(previous.table) - is_matched.sum():,} removed and {is_label_changed.sum():,} relabelled; "
        f"{format_count(len({*decisions.actions, *decisions.labels}), 'decision')} carried over."
    )
    columns = {}
    for name in previous.manifest.coresets:
        if (mask := previous.get_coreset_mask(name)) is not None:
            columns[add_coreset_suffix(PREVIOUS_CORESET_COLUMN, name, "_")] = pa.array(is_matched & mask[matches])
    # The previous selection did not rank these rows as they are now, so they compete like added rows.
    was_excluded = ~previous.table.usable_mask | np.isin(previous.table.flags, DROPPED_FIRST)
    was_excluded |= previous.table.relabelled_mask
    columns[NEW_IMAGE_COLUMN] = pa.array(~is_matched)
    columns[NEW_CANDIDATE_COLUMN] = pa.array(~is_matched | is_label_changed | was_excluded[matches])
    return _carry_over_user_scores(previous, merge_decisions(run, decisions).replace_columns(columns), matches)


def _carry_over_user_scores(previous: RunState, run: RunState, matches: np.ndarray) -> RunState:
    """Give each row the user scores of its previous row in `matches`. An added row gets none."""
    for name, previous_values in previous.table.user_scores.items():
        if conflict := find_name_conflict(run, name):
            warn(f"The score {name!r} was not carried over, because it conflicts with {conflict}.")
        elif name not in run.table.user_scores:
            run = run.replace_user_score(name, np.where(matches >= 0, previous_values[matches], np.nan))
            if added_count := int((matches < 0).sum()):
                rows = format_count(added_count, "added row")
                logger.info(f"The score {name!r} has no value for {rows}. Call `add_score` again to include them.")
    return run


def _get_carried_labels(previous: RunState, targets: Targets, duplicates: np.ndarray) -> dict[int, int]:
    """Return the new class index by row. A label that was changed in the dataset wins over a previous relabelling."""
    if targets.classes.is_multi_label or not previous.table.relabelled_mask.any():
        return {}
    previous_labels = np.where(duplicates >= 0, previous.table.original_targets.single_labels[duplicates], -1)
    class_indices = _map_classes(previous.classes.names, targets, previous_labels)
    new_labels = class_indices[previous.table.get_integers("new_label")[duplicates]]
    is_carried = (previous_labels >= 0) & (class_indices[previous_labels] == targets.single_labels) & (new_labels >= 0)
    return {row: int(new_labels[row]) for row in np.flatnonzero(is_carried & targets.labelled_mask).tolist()}


def _map_classes(previous_names: list[str], targets: Targets, previous_labels: np.ndarray) -> np.ndarray:
    """Return the index in `targets` of each previous class, followed by -1 so that label index -1 maps to -1.

    A class whose name is missing was renamed if most of its rows now share a class. Otherwise it maps to -1.
    """
    indices_by_name = {name: index for index, name in enumerate(targets.classes.names)}
    class_indices = np.array([*(indices_by_name.get(name, -1) for name in previous_names), -1])
    has_missing_class = (previous_labels >= 0) & (class_indices[previous_labels] < 0)
    row_counts = Counter(previous_labels[has_missing_class].tolist())
    pairs = np.column_stack([previous_labels, targets.single_labels])[has_missing_class]
    for (previous_label, label), row_count in Counter(map(tuple, pairs.tolist())).items():
        if 2 * row_count > row_counts[previous_label]:
            class_indices[previous_label] = label
    return class_indices


def _match_rows(previous: RunState, index: RowIndex, targets: Targets) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each row of `index`, its row in `previous` and any row there with the same image, or -1."""
    previous_index = previous.dataset.load_index(previous.split)
    previous_rows = _build_identities(previous_index, previous.table.original_targets, previous.table.targets)
    rows = _build_identities(index, targets, targets)
    matches = match_identities(previous_rows, rows, previous.table.actions == Action.DROP)
    return matches, find_previous_duplicates(previous_rows, rows, matches)


def _build_identities(index: RowIndex, targets: Targets, corrected: Targets) -> list[RowIdentity]:
    return [
        RowIdentity(image_hash, path, get_file_name(path), targets.format_label(row), corrected.format_label(row))
        for row, (image_hash, path) in enumerate(zip(index.hashes.tolist(), index.display_paths, strict=True))
    ]
