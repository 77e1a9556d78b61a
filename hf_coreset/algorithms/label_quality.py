"""The probability that each label is correct, and the label errors that follow from it. See docs/audit.md."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from hf_coreset.algorithms.features import NormalizedFeatures
from hf_coreset.algorithms.leave_one_out import LeaveOneOutClassifier

AUM_WEIGHT = 0.5
LABEL_ERROR_THRESHOLD = 0.5
MIN_CLASS_SIZE = 5
MIN_RECALL = 0.25
MIN_KAPPA = 0.25


@dataclass
class LabelAssessment:
    quality: np.ndarray  # From 0 to 1.
    predicted_labels: np.ndarray
    is_error: np.ndarray
    unlearned_classes: np.ndarray  # Classes that the features cannot identify. None of their rows is an error.
    is_informative: bool  # False if the features predict the labels barely above chance. Then no row is an error.


def assess_labels(
    features: NormalizedFeatures, labels: np.ndarray, fit_mask: np.ndarray, aum: np.ndarray | None = None
) -> LabelAssessment:
    """Estimate the quality of all `labels`. Rows outside `fit_mask`, such as duplicates, do not influence the model."""
    model = LeaveOneOutClassifier(features, labels, fit_mask)
    sizes = model.class_sizes
    predicted = model.predicted_labels
    log_odds = model.label_log_odds
    if aum is not None:
        log_odds += AUM_WEIGHT * np.nan_to_num(aum).clip(-3, 3)
    is_correct = (predicted == labels)[fit_mask]
    recall = np.bincount(labels[fit_mask], is_correct, len(sizes)) / np.maximum(sizes, 1)
    is_unlearned = (sizes < MIN_CLASS_SIZE) | (recall < MIN_RECALL)
    chance = sizes @ np.bincount(predicted[fit_mask], minlength=len(sizes)) / len(is_correct) ** 2
    is_informative = bool((is_correct.mean() - chance) / (1 - chance) >= MIN_KAPPA)  # Cohen's kappa.
    quality = special.expit(log_odds).astype(np.float32)
    quality = np.where(is_unlearned[labels] | (not is_informative), np.maximum(quality, LABEL_ERROR_THRESHOLD), quality)
    is_error = (quality < LABEL_ERROR_THRESHOLD) & (predicted != labels)
    return LabelAssessment(quality, predicted, is_error, np.flatnonzero(is_unlearned & (sizes > 0)), is_informative)
