"""Detect a training whose model performs near chance level, so that its scores are noise."""

from collections.abc import Mapping
from typing import Any

import numpy as np

MIN_RELATIVE_GAIN = 0.05  # Over chance level.


def diagnose_training(columns: Mapping[str, np.ndarray], labels: Any) -> str | None:
    """Return a warning if the model is barely better than one that knows only the class frequencies, else None.

    `columns` is the result of `compute_scores`. `labels` holds class indices (-1 for unlabelled), or multi-hot rows,
    dense or sparse.
    """
    if "predicted" not in columns:
        evidence = _check_brier_score(columns, labels)
    elif labels.ndim == 1:
        evidence = _check_accuracy(columns["predicted"], labels) or _check_confidence(columns, labels)
    else:
        evidence = _check_accuracy(columns["predicted"], labels)
        row_indices, class_indices = get_label_pairs(labels)
        # If most rows have one class in common, a good model predicts it first too, so accuracy is uninformative.
        if evidence and np.bincount(class_indices).max() > len(np.unique(row_indices)) / 2:
            evidence = _check_brier_score(columns, labels)
    return evidence and (
        f"The model performs near chance level, so its scores are noise: {evidence}. "
        "Check the labels, and try another learning rate, more epochs or a pretrained model."
    )


def get_label_pairs(labels: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return row indices and class indices, with one entry for each class of each row in `labels`."""
    return labels.nonzero() if labels.ndim == 2 else (np.flatnonzero(labels >= 0), labels[labels >= 0])


def _check_accuracy(predicted: np.ndarray, labels: Any) -> str | None:
    row_indices, class_indices = get_label_pairs(labels)
    has_prediction = predicted[row_indices] >= 0
    evaluated_rows = np.unique(row_indices[has_prediction])
    if not len(evaluated_rows):
        return None
    accuracy = np.sum(predicted[row_indices] == class_indices) / len(evaluated_rows)
    frequencies = np.bincount(class_indices[has_prediction], minlength=predicted.max() + 1) / len(evaluated_rows)
    chance = frequencies[predicted[evaluated_rows]].mean()  # The expected accuracy of the same predictions, shuffled.
    standard_error = np.sqrt(chance * (1 - chance) / len(evaluated_rows))
    if accuracy > chance + min(MIN_RELATIVE_GAIN * (1 - chance), chance) + 2 * standard_error:
        return None
    return f"its training accuracy is {accuracy:.0%}, against {chance:.0%} by chance"


def _check_confidence(columns: Mapping[str, np.ndarray], labels: Any) -> str | None:
    """Detect untrained weights, which can be accurate by accident but give all classes nearly equal probability."""
    if np.isnan(columns.get("confidence", np.nan)).all():
        return None
    confidence = np.nanmean(columns["confidence"])
    uniform_probability = 1 / (max(labels.max(), columns["predicted"].max()) + 1)
    if abs(confidence - uniform_probability) > MIN_RELATIVE_GAIN * uniform_probability:
        return None
    return f"its mean label probability is {confidence:.0%}, against {uniform_probability:.0%} for uniform outputs"


def _check_brier_score(columns: Mapping[str, np.ndarray], labels: Any) -> str | None:
    """Compare the Brier score, which is the mean square of EL2N, with that of the class frequencies."""
    is_scored = ~np.isnan(columns.get("el2n", np.empty(0)))
    if not is_scored.any():
        return None
    row_indices, class_indices = get_label_pairs(labels)
    frequencies = np.bincount(class_indices[is_scored[row_indices]]) / is_scored.sum()
    brier_score = np.mean(columns["el2n"][is_scored] ** 2)
    chance = np.sum(frequencies * (1 - frequencies))
    if brier_score < (1 - MIN_RELATIVE_GAIN) * chance:
        return None
    return f"its Brier score is {brier_score:.2f}, against {chance:.2f} by chance"
