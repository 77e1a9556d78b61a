import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score

from hf_coreset.algorithms.intervals import estimate_difference
from hf_coreset.comparison.metrics import MultiLabelTask, SingleLabelTask, compute_ood_metrics

pytestmark = pytest.mark.filterwarnings("error::FutureWarning")


def test_single_label_metrics_match_worked_example():
    task = SingleLabelTask()
    labels = np.array([0, 0, 0, 1, 1, 2])
    logits = 9.0 * torch.eye(3)[[0, 0, 1, 1, 1, 0]]
    logits[0] = torch.tensor([0.1, 0, 0])
    predictions = task.reduce_logits(logits).numpy()
    expected = {"accuracy": 4 / 6, "macro_f1": (2 / 3 + 4 / 5) / 3, "worst_class_recall": 0}
    assert task.compute_metrics(predictions, labels) == pytest.approx(expected)
    assert task.compute_outcomes(predictions, labels).tolist() == [1, 1, 0, 1, 1, 0]
    assert task.compute_smoothed_outcomes(predictions, labels) == pytest.approx([0.5 + 0.1 / 9, 1, 0, 1, 1, 0])

    ood_predictions = task.reduce_logits(torch.tensor([[0.0, 0, 0], [1, 0, 0]])).numpy()
    ood_metrics = compute_ood_metrics(task.compute_confidence(predictions), task.compute_confidence(ood_predictions))
    assert ood_metrics == {"ood_aupr": pytest.approx(5 / 6)}


def test_prediction_size_is_independent_of_class_count():
    logits = torch.randn(4, 20_000, generator=torch.Generator().manual_seed(0))
    predictions = SingleLabelTask().reduce_logits(logits)
    assert predictions.shape == (4, 2, 5) and predictions[:, 0, 0].tolist() == logits.argmax(dim=1).tolist()


@pytest.mark.parametrize("decimals", [0, 6], ids=["with ties", "without ties"])
def test_multi_label_outcomes_match_derivatives_of_mean_average_precision(decimals):
    rng = np.random.default_rng(0)
    task = MultiLabelTask()
    labels = (rng.random((40, 4)) < [0.5, 0.2, 0.1, 0]).astype(np.float32)
    scores = (labels + rng.normal(size=labels.shape)).round(decimals).astype(np.float32)

    def compute_weighted_precision(weights):
        return average_precision_score(labels[:, :3], scores[:, :3], sample_weight=weights)

    precision = compute_weighted_precision(np.ones(40))
    derivatives = np.array([(compute_weighted_precision(1 + 1e-6 * step) - precision) / 1e-6 for step in np.eye(40)])
    assert task.compute_metrics(scores, labels) == {"mean_average_precision": pytest.approx(precision)}
    assert task.compute_outcomes(scores, labels) == pytest.approx(precision + 40 * derivatives, abs=1e-3)


def test_interval_of_mean_average_precision_covers_true_difference():
    rng = np.random.default_rng(0)

    def simulate_outcome_pair(row_count):
        labels = rng.random((row_count, 3)) < [0.3, 0.1, 0.05]
        common_noise = rng.normal(size=labels.shape)
        score_pair = (skill * labels + common_noise + 0.4 * rng.normal(size=labels.shape) for skill in (2, 1.8))
        return [MultiLabelTask().compute_outcomes(scores, labels)[None] for scores in score_pair]

    expected = 100 * np.subtract(*simulate_outcome_pair(300_000)).mean()
    differences = [estimate_difference(*simulate_outcome_pair(800), np.arange(800)) for _ in range(400)]
    intervals = [difference.compute_interval() for difference in differences]
    assert 0.92 <= np.mean([interval.low <= expected <= interval.high for interval in intervals]) <= 0.99
