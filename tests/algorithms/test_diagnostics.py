import numpy as np
import pytest
from scipy.sparse import csr_array

from hf_coreset.algorithms.diagnostics import diagnose_training


def simulate_columns(labels, correct_fraction, class_count, rng):
    """Predict the label for about `correct_fraction` of the rows, and a random class for the others."""
    is_correct = rng.random(len(labels)) < correct_fraction
    predicted = np.where(is_correct, labels, rng.integers(class_count, size=len(labels)))
    return {"predicted": predicted, "confidence": np.full(len(labels), 1.5 / class_count)}


@pytest.mark.parametrize(("row_count", "class_count"), [(300, 3), (5000, 2), (5000, 100), (50_000, 1000)])
def test_random_model_gets_a_warning_and_weak_model_does_not(row_count, class_count):
    rng = np.random.default_rng(0)
    labels = rng.integers(class_count, size=row_count)
    assert "noise" in diagnose_training(simulate_columns(labels, 0, class_count, rng), labels)
    correct_fraction = 0.25 if class_count < 10 else 0.04
    assert diagnose_training(simulate_columns(labels, correct_fraction, class_count, rng), labels) is None


def test_majority_class_predictor_is_at_chance_level():
    labels = np.array([0] * 950 + [1] * 50 + [-1] * 9)
    columns = {"predicted": np.where(labels < 0, -1, 0), "confidence": np.where(labels, 0.05, 0.95)}
    assert "accuracy is 95%, against 95% by chance" in diagnose_training(columns, labels)


def test_accurate_model_with_uniform_outputs_gets_a_warning():
    labels = np.arange(300) % 3
    assert "probability is 34%" in diagnose_training({"predicted": labels, "confidence": np.full(300, 0.34)}, labels)


@pytest.mark.parametrize("to_matrix", [np.asarray, csr_array])
def test_random_multi_label_model_gets_a_warning(to_matrix):
    rng = np.random.default_rng(0)
    labels = rng.random((2000, 6)) < 0.3
    assert "noise" in diagnose_training({"predicted": rng.integers(7, size=2000)}, to_matrix(labels))
    assert diagnose_training({"predicted": labels.argmax(axis=1)}, to_matrix(labels)) is None


@pytest.mark.parametrize("labels", [np.arange(300) % 3, np.random.default_rng(0).random((300, 3)) < 0.3])
def test_el2n_alone_detects_a_class_frequency_predictor(labels):
    targets = np.eye(3)[labels] if labels.ndim == 1 else labels
    chance_el2n = np.linalg.norm(targets - targets.mean(axis=0), axis=1)
    assert "Brier" in diagnose_training({"el2n": chance_el2n}, labels)
    assert diagnose_training({"el2n": 0.8 * chance_el2n}, labels) is None


def test_multi_label_data_with_a_majority_class_is_diagnosed_by_brier_score():
    labels = np.array([[1, 0], [1, 1], [0, 0]] * 100)
    columns = {"predicted": np.zeros(300, int)}
    assert diagnose_training(columns, labels) is None
    assert diagnose_training(columns | {"el2n": np.full(300, 0.2)}, labels) is None
    assert "Brier" in diagnose_training(columns | {"el2n": np.full(300, 0.7)}, labels)
