"""Test metrics, computed through `evaluate` without a download, and each row's contribution to the primary one."""

import uuid
from typing import Any

import evaluate
import numpy as np
import torch
from datasets import Features, List, Value
from scipy.special import expit
from sklearn.metrics import accuracy_score, average_precision_score, precision_recall_fscore_support

TOP_CLASS_COUNT = 5  # Keeping all logits would take rows x classes of memory.
SMOOTHING_WIDTH = 0.5  # Relative to a model's median margin. benchmarks/search.py compares it with no smoothing.


class OfflineMetric(evaluate.Metric):
    """A metric that is defined here instead of on the Hub. `evaluate` requires the names `_info` and `_compute`."""

    schema: Features

    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(description="", citation="", features=self.schema)

    @classmethod
    def compute_values(cls, predictions: np.ndarray, references: np.ndarray) -> dict[str, float]:
        metric = cls(keep_in_memory=True, experiment_id=uuid.uuid4().hex, seed=0)
        values = metric.compute(predictions=predictions, references=references)
        return {name: float(value) for name, value in values.items()}


class ClassificationMetrics(OfflineMetric):
    """Accuracy, macro F1 and the lowest recall, over the classes that occur in the test rows."""

    schema = Features(predictions=Value("int32"), references=Value("int32"))

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        _, recall, f1, _ = precision_recall_fscore_support(
            references, predictions, labels=np.unique(references), average=None, zero_division=0
        )
        accuracy = accuracy_score(references, predictions)
        return {"accuracy": accuracy, "macro_f1": f1.mean(), "worst_class_recall": recall.min()}


class MeanAveragePrecision(OfflineMetric):
    """The mean over the classes that occur in the test rows."""

    schema = Features(predictions=List(Value("float32")), references=List(Value("float32")))

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        by_class = zip(np.transpose(references), np.transpose(predictions), strict=True)
        precisions = [average_precision_score(labels, scores) for labels, scores in by_class if labels.any()]
        return {"mean_average_precision": float(np.mean(precisions or 0))}


class OodDetection(OfflineMetric):
    """The average precision with which a low confidence detects out-of-distribution rows, the positive class."""

    schema = Features(predictions=Value("float64"), references=Value("int32"))

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        return {"ood_aupr": average_precision_score(references, -np.asarray(predictions))}


class SingleLabelTask:
    """A row's predictions have the shape (2, TOP_CLASS_COUNT): its top classes, and their log probabilities."""

    def reduce_logits(self, logits: torch.Tensor) -> torch.Tensor:
        log_probabilities, classes = logits.float().log_softmax(dim=1).topk(min(TOP_CLASS_COUNT, logits.shape[1]))
        return torch.stack([classes.float(), log_probabilities], dim=1)

    def compute_metrics(self, predictions: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        return ClassificationMetrics.compute_values(predictions[:, 0, 0].astype(np.int32), labels)

    def compute_outcomes(self, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return predictions[:, 0, 0] == labels

    def compute_smoothed_outcomes(self, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Count a near tie as partly correct. Such rows flip by chance, and cause most of a difference's variance."""
        is_label = predictions[:, 0] == labels[:, None]
        scores = predictions[:, 1]
        margins = np.where(is_label, scores, -np.inf).max(axis=1) - np.where(is_label, -np.inf, scores).max(axis=1)
        width = SMOOTHING_WIDTH * np.median(scores[:, 0] - scores[:, 1]) + np.finfo(np.float32).eps
        return np.clip(0.5 + margins / (2 * width), 0, 1)

    def compute_confidence(self, predictions: np.ndarray) -> np.ndarray:
        return np.exp(predictions[:, 1, 0].astype(np.float64))


class MultiLabelTask:
    """A row's predictions are all its logits, because average precision ranks the rows for every class."""

    def reduce_logits(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.float()

    def compute_metrics(self, predictions: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        return MeanAveragePrecision.compute_values(predictions, labels)

    def compute_outcomes(self, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        classes = np.flatnonzero(labels.any(axis=0))
        outcomes = (_compute_precision_outcomes(predictions[:, index], labels[:, index] > 0) for index in classes)
        return sum(outcomes, np.zeros(len(labels))) / max(1, len(classes))

    compute_smoothed_outcomes = compute_outcomes  # Average precision has no threshold at which a row flips.

    def compute_confidence(self, predictions: np.ndarray) -> np.ndarray:
        return expit(predictions.max(axis=1).astype(np.float64))


def compute_ood_metrics(test_confidence: np.ndarray, ood_confidence: np.ndarray) -> dict[str, float]:
    is_ood = np.repeat([0, 1], [len(test_confidence), len(ood_confidence)])
    return OodDetection.compute_values(np.concatenate([test_confidence, ood_confidence]), is_ood)


def _compute_precision_outcomes(scores: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """Return the average precision plus each row's influence: the derivative by its weight, times the row count.

    Their mean is the average precision, and they vary as it does between samples (the infinitesimal jackknife).
    """
    _, ranks = np.unique(-scores, return_inverse=True)  # Rank 0 has the highest score. Tied rows have equal ranks.
    positive_counts = np.bincount(ranks, is_positive)
    cumulative_counts = np.cumsum(np.bincount(ranks))
    precision = np.cumsum(positive_counts) / cumulative_counts
    average_precision = (positive_counts * precision).sum() / positive_counts.sum()
    # A row changes the precision of every positive row whose score is equal or lower.
    increase = np.cumsum((positive_counts / cumulative_counts)[::-1])[::-1]
    decrease = np.cumsum((positive_counts * precision / cumulative_counts)[::-1])[::-1]
    influence = is_positive * (precision[ranks] - average_precision + increase[ranks]) - decrease[ranks]
    return average_precision + len(scores) * influence / positive_counts.sum()
