"""Soft labels: each row's label, blended with the prediction of a probe that was fitted on all other rows.

They let a coreset carry part of what its dropped rows would have taught. See docs/soft-labels.md.
"""

__lazy_modules__ = ["scipy", "hf_coreset.algorithms.leave_one_out"]

from dataclasses import dataclass

import numpy as np
from scipy import special

from hf_coreset.algorithms.features import NormalizedFeatures
from hf_coreset.algorithms.leave_one_out import LeaveOneOutClassifier

MAX_DENSE_CLASS_COUNT = 256  # Up to this count, every class has a probability. The unlikely ones improve a student too.
TOP_CLASS_COUNT = 32  # Above that count.
LABEL_WEIGHT = 0.1  # The teacher has the remaining weight.
TEMPERATURE = 4.0


@dataclass(frozen=True)
class SoftLabels:
    """Sparse probability vectors. Both arrays have one row per dataset row, and a row's classes are distinct."""

    class_indices: np.ndarray  # int32. The first column is the row's label.
    probabilities: np.ndarray  # float32. Each row sums to 1.

    def to_dense(self, row_indices: np.ndarray, class_count: int) -> np.ndarray:
        """Return the float32 probability vectors of `row_indices`, with shape (rows, `class_count`)."""
        vectors = np.zeros((len(row_indices), class_count), np.float32)
        np.put_along_axis(vectors, self.class_indices[row_indices], self.probabilities[row_indices], axis=1)
        return vectors


def compute_soft_labels(features: NormalizedFeatures, labels: np.ndarray, fit_mask: np.ndarray) -> SoftLabels:
    """Return the blended soft label of every row. The rows in `fit_mask` must have at least two distinct `labels`."""
    teacher = LeaveOneOutClassifier(features, labels, fit_mask)
    class_count = len(teacher.class_sizes)
    top_count = class_count if class_count <= MAX_DENSE_CLASS_COUNT else TOP_CLASS_COUNT
    class_indices = np.empty((len(labels), top_count), np.int32)
    probabilities = np.empty((len(labels), top_count), np.float32)
    for indices in teacher.ridge.chunks:
        logits = teacher.predict_logits(indices)
        is_label = np.arange(logits.shape[1]) == labels[indices, None]
        sort_keys = np.where(is_label, -np.inf, -logits)
        top_classes = np.argpartition(sort_keys, [0, top_count - 1], axis=1)[:, :top_count]
        top_logits = np.take_along_axis(logits, top_classes, axis=1)
        class_indices[indices] = top_classes
        probabilities[indices] = (1 - LABEL_WEIGHT) * special.softmax(top_logits / TEMPERATURE, axis=1)
    probabilities[:, 0] += LABEL_WEIGHT
    return SoftLabels(class_indices, probabilities)
