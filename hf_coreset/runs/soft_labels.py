"""A run's soft labels. They are fitted once, before any decision, and the decisions are applied when they are read."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from hf_coreset.algorithms.features import NormalizedFeatures
from hf_coreset.algorithms.flags import DROPPED_FIRST, Action, Flag
from hf_coreset.algorithms.soft_labels import compute_soft_labels
from hf_coreset.data.soft_label_column import SoftLabelTable
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import format_command
from hf_coreset.runs.layout import INTERNAL_DIRECTORY
from hf_coreset.runs.state import RunState
from hf_coreset.storage import compute_digest, replace_atomically

SOFT_LABELS_FILE = f"{INTERNAL_DIRECTORY}/soft-labels.npz"
KEY_SAMPLE_SIZE = 16  # The features of this many rows identify the model that computed them.


@dataclass(frozen=True)
class _TeacherInputs:
    features: Any
    labels: np.ndarray
    usable_mask: np.ndarray
    flags: np.ndarray

    def compute_key(self) -> str:
        sample_rows = np.flatnonzero(self.usable_mask)[:KEY_SAMPLE_SIZE]
        return compute_digest(self.features[sample_rows], self.labels.astype("<i4"), self.usable_mask, self.flags)


def has_soft_labels(run: RunState) -> bool:
    with suppress(CoresetError):
        check_soft_labels(run)
        return True
    return False


def check_soft_labels(run: RunState) -> None:
    """Raise `CoresetError` with the cause if `run` cannot have soft labels."""
    _load_teacher_inputs(run)


def load_soft_labels(run: RunState) -> SoftLabelTable:
    """Return the soft labels of the training split. If the run does not store them, they are computed in memory.

    A row is one-hot if the user has chosen its label: by relabelling it, or by keeping it against the audit.
    """
    table = run.table
    fitted = _load_fitted_labels(run, _load_teacher_inputs(run))
    labels = table.targets.single_labels
    is_disputed = np.isin(table.audit_flags, (Flag.WRONG_LABEL, Flag.CONFLICT))
    is_confirmed = is_disputed & ((table.actions == Action.KEEP) | (table.flags == Flag.NONE))
    # The label also differs from the fitted one after a relabelling that `--extend` carried over is undone.
    has_new_label = table.relabelled_mask | ((labels >= 0) & (labels != fitted.class_indices[:, 0]))
    return fitted.replace_with_one_hot(is_confirmed | has_new_label, labels)


def save_soft_labels(run: RunState) -> None:
    """Store the soft labels of `run`, within a transaction, unless it has them already or cannot have any."""
    if not has_soft_labels(run):
        return
    inputs = _load_teacher_inputs(run)
    key = inputs.compute_key()
    path = run.directory / SOFT_LABELS_FILE
    if _read_stored_labels(path, key, len(run.classes.names)) is None:
        fitted = _load_fitted_labels(run, inputs)
        class_indices = fitted.class_indices.astype(np.min_scalar_type(fitted.class_count - 1))
        with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, key=key, class_indices=class_indices, probabilities=fitted.probabilities)


def fit_soft_labels(
    features: Any, labels: np.ndarray, usable_mask: np.ndarray, flags: np.ndarray, class_count: int
) -> SoftLabelTable | None:
    """Return every row's soft label, or None unless the usable rows without a flag have at least two classes.

    `features` is indexed by row. A row is one-hot if it is not usable, or if the teacher has no other row of its class.
    """
    fit_mask = _get_fit_mask(labels, usable_mask, flags)
    class_sizes = np.bincount(labels[fit_mask], minlength=class_count)
    if np.count_nonzero(class_sizes) < 2:
        return None
    row_indices = np.flatnonzero(usable_mask & (labels >= 0))
    fitted = compute_soft_labels(NormalizedFeatures(features, row_indices), labels[row_indices], fit_mask[row_indices])
    table = SoftLabelTable.from_labels(labels, class_count, fitted.class_indices.shape[1])
    table.class_indices[row_indices] = fitted.class_indices
    table.probabilities[row_indices] = fitted.probabilities
    return table.replace_with_one_hot(class_sizes[labels] <= fit_mask, labels)


def _get_fit_mask(labels: np.ndarray, usable_mask: np.ndarray, flags: np.ndarray) -> np.ndarray:
    return usable_mask & (labels >= 0) & ~np.isin(flags, DROPPED_FIRST)


def _load_teacher_inputs(run: RunState) -> _TeacherInputs:
    if run.classes.is_multi_label:
        raise CoresetError("Soft labels need one class for each row, and this dataset is multi-label.")
    features = run.dataset.load_features(run.split)
    if features is None:
        command = format_command("audit", run.directory)
        raise CoresetError(f"Soft labels need the stored features, and this run has none. Run `{command}` first.")
    labels = run.manifest.apply_scoring_labels(run.table.original_targets).single_labels
    usable_mask = run.table.usable_mask & np.isin(np.arange(len(labels)), features.readable_indices)
    fit_labels = labels[_get_fit_mask(labels, usable_mask, run.table.audit_flags)]
    if np.count_nonzero(np.bincount(fit_labels)) < 2:
        raise CoresetError("Soft labels need at least two classes among the scored rows without a flag.")
    return _TeacherInputs(features.open_array("features"), labels, usable_mask, run.table.audit_flags)


def _load_fitted_labels(run: RunState, inputs: _TeacherInputs) -> SoftLabelTable:
    key = inputs.compute_key()
    class_count = len(run.classes.names)
    cache = run.dataset.fitted_soft_labels
    if key not in cache:
        table = _read_stored_labels(run.directory / SOFT_LABELS_FILE, key, class_count)
        table = table or fit_soft_labels(inputs.features, inputs.labels, inputs.usable_mask, inputs.flags, class_count)
        assert table is not None, "`_load_teacher_inputs` has checked the classes."
        cache[key] = table
    return cache[key]


def _read_stored_labels(path: Path, key: str, class_count: int) -> SoftLabelTable | None:
    """Return None if the file is missing or corrupt, or was fitted on other inputs than `key`."""
    with suppress(OSError, ValueError, EOFError, KeyError, BadZipFile), path.open("rb") as file:
        arrays = np.load(file)
        if arrays["key"] == key:
            return SoftLabelTable(arrays["class_indices"].astype(np.int32), arrays["probabilities"], class_count)
    return None
