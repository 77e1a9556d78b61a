"""Find label errors with the features of the model that is being trained on those labels.

Those features can be much weaker than a pretrained backbone's, so the audit's verdict needs further evidence here.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from hf_coreset.algorithms.features import NormalizedFeatures
from hf_coreset.algorithms.flags import Flag
from hf_coreset.algorithms.label_quality import LABEL_ERROR_THRESHOLD, assess_labels

# Below this leave-one-out accuracy, the features also contradict many labels that are merely hard.
MIN_TRUSTED_ACCURACY = 0.8
MISCLASSIFIED_EL2N = 0.5**0.5  # The label and one other class each have a probability of 0.5.
CONFIDENT_EL2N = 1.2  # Another class has a probability of at least two thirds. The maximum is the square root of 2.


class LabelCheck(NamedTuple):
    flags: np.ndarray
    quality: np.ndarray  # NaN for an unlabelled row.
    suggested_labels: np.ndarray  # A class for each label error, else -1.


def check_training_labels(features: Any, labels: np.ndarray, scores: Mapping[str, np.ndarray]) -> LabelCheck:
    """Flag the label errors among `labels`, in which -1 is unlabelled. `scores` is the result of `compute_scores`."""
    row_count = len(labels)
    check = LabelCheck(
        np.zeros(row_count, np.int8), np.full(row_count, np.nan, np.float32), np.full(row_count, -1, np.int32)
    )
    row_indices = np.flatnonzero(labels >= 0)
    labels = labels[row_indices]
    if len(np.unique(labels)) < 2:
        return check
    scores = {name: values[row_indices] for name, values in scores.items()}
    fit_mask = np.ones(len(labels), bool)
    assessment = assess_labels(NormalizedFeatures(features, row_indices), labels, fit_mask, scores.get("aum"))
    predicted = assessment.predicted_labels
    is_error = assessment.is_error & _is_confirmed_by_training(predicted, scores)
    if np.mean(predicted == labels) < MIN_TRUSTED_ACCURACY:
        is_error &= scores.get("el2n", 0) > CONFIDENT_EL2N
    is_overflagged = np.bincount(labels, is_error) > np.bincount(labels) / 2
    is_error &= ~is_overflagged[labels]
    is_cleared = assessment.is_error & ~is_error
    check.quality[row_indices] = np.where(is_cleared, LABEL_ERROR_THRESHOLD, assessment.quality)
    check.flags[row_indices[is_error]] = Flag.WRONG_LABEL
    check.suggested_labels[row_indices[is_error]] = predicted[is_error]
    return check


def _is_confirmed_by_training(predicted: np.ndarray, scores: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return whether the trained model itself prefers `predicted` to each row's label."""
    if "predicted" in scores:
        return scores["predicted"] == predicted
    return scores.get("el2n", np.zeros(len(predicted))) > MISCLASSIFIED_EL2N
