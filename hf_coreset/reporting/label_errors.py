"""Find a run's likely label errors, and list them in `suspects.csv`."""

import csv
import io
from pathlib import PurePath

import numpy as np

from hf_coreset.algorithms.flags import Flag
from hf_coreset.formatting import escape_formula, escape_surrogates
from hf_coreset.runs.state import RunState

MARGIN_SCORE = "aum"  # Low values indicate label errors, and high values easy rows.
CSV_SCORES = (MARGIN_SCORE, "confidence")


def find_label_errors(run: RunState, *, include_resolved: bool = False) -> np.ndarray:
    """Return the row indices of the likely label errors, most likely first. `include_resolved` adds relabelled ones.

    Without an audit, these are the rows whose most frequently predicted class differs from their label.
    """
    if run.manifest.is_audited:
        was_flagged = include_resolved & (run.table.audit_flags == Flag.WRONG_LABEL)
        row_indices = np.flatnonzero(was_flagged | (run.table.flags == Flag.WRONG_LABEL))
        return row_indices[np.argsort(run.table.label_quality[row_indices], kind="stable")]
    if MARGIN_SCORE not in run.table.scores or run.classes.is_multi_label:
        return np.zeros(0, np.int64)
    row_indices = rank_ascending(run.table.scores[MARGIN_SCORE])
    is_misclassified = run.table.get_integers("predicted") != run.table.original_targets.single_labels
    return row_indices[(is_misclassified & (include_resolved | ~run.table.relabelled_mask))[row_indices]]


def get_suggested_labels(run: RunState) -> np.ndarray:
    """Return the most likely class index of each row, or -1 if there is none."""
    if not run.manifest.is_audited:
        return run.table.get_integers("predicted")
    # A duplicate that inherited its original's flag takes the original's new label, or else its suggestion.
    suggestions = run.table.get_integers("suggested_label").copy()
    groups = run.table.get_integers("copy_group")
    new_labels = run.table.get_integers("new_label")
    for row in np.flatnonzero((run.table.flags == Flag.WRONG_LABEL) & (run.table.audit_flags == Flag.COPY)):
        is_member = groups == groups[row]
        new_label = new_labels[is_member].max()
        suggestions[row] = new_label if new_label >= 0 else suggestions[is_member].max()
    return suggestions


def encode_suspects_csv(run: RunState, mask: np.ndarray | None) -> bytes:
    """Return the content of `suspects.csv`, whose `kept` column refers to the coreset `mask`."""
    row_indices = find_label_errors(run)
    scores = run.table.scores
    if MARGIN_SCORE in scores:
        row_indices = row_indices[np.argsort(scores[MARGIN_SCORE][row_indices], kind="stable")]
    class_names = [*run.classes.names, ""]  # Append "" so that label index -1 (unlabelled) maps to an empty cell.
    file_paths = run.dataset.load_file_paths(run.split)
    labels = run.table.targets.single_labels
    suggested_labels = get_suggested_labels(run)
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(["row", "file", "label", "predicted", *CSV_SCORES, "path", "kept"])
    for row in row_indices.tolist():
        names = [PurePath(file_paths[row]).name, class_names[labels[row]], class_names[suggested_labels[row]]]
        values = [f"{scores[name][row]:.4g}" if name in scores else "" for name in CSV_SCORES]
        is_kept = "" if mask is None else bool(mask[row])
        writer.writerow([row, *map(escape_formula, names), *values, escape_formula(file_paths[row]), is_kept])
    text = escape_surrogates(buffer.getvalue())
    return text.encode("ascii" if text.isascii() else "utf-8-sig")  # Excel needs the byte order mark to detect UTF-8.


def rank_ascending(values: np.ndarray) -> np.ndarray:
    """Return the indices of the non-NaN `values`, from the lowest value to the highest."""
    return np.argsort(values, kind="stable")[: np.count_nonzero(~np.isnan(values))]
