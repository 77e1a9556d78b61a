import numpy as np
import pytest

from hf_coreset.algorithms.flags import Flag
from hf_coreset.algorithms.training_label_check import check_training_labels

TRUE_LABELS = np.arange(400) % 4
ERROR_ROWS = [0, 9, 18, 27]


def make_features(separation, seed=0):
    return np.eye(4, 16)[TRUE_LABELS] * separation + np.random.default_rng(seed).normal(size=(400, 16))


def make_labels():
    labels = TRUE_LABELS.copy()
    labels[ERROR_ROWS] = (labels[ERROR_ROWS] + 1) % 4
    labels[-1] = -1
    return labels


@pytest.mark.parametrize("scores", [{"predicted": TRUE_LABELS}, {"el2n": 1.0 * (make_labels() != TRUE_LABELS)}])
def test_errors_that_training_confirms_are_flagged(scores):
    check = check_training_labels(make_features(8), make_labels(), scores)
    assert np.flatnonzero(check.flags == Flag.WRONG_LABEL).tolist() == ERROR_ROWS
    assert np.flatnonzero(check.quality < 0.5).tolist() == np.flatnonzero(check.suggested_labels >= 0).tolist()
    assert check.suggested_labels[ERROR_ROWS].tolist() == TRUE_LABELS[ERROR_ROWS].tolist()
    assert np.flatnonzero(np.isnan(check.quality)).tolist() == [399]


def test_labels_that_training_predicts_are_not_flagged():
    check = check_training_labels(make_features(8), make_labels(), {"predicted": make_labels()})
    assert not check.flags.any() and np.nanmin(check.quality) == 0.5


def test_weak_features_flag_only_labels_that_training_confidently_contradicts():
    labels = np.where(np.arange(400) % 7 < 2, (TRUE_LABELS + np.arange(400) % 3 + 1) % 4, TRUE_LABELS)
    features = make_features(2.5)
    scores = {"predicted": features[:, :4].argmax(axis=1), "el2n": np.where(np.arange(400) < 200, 1.3, 1.0)}
    flags = check_training_labels(features, labels, scores).flags
    assert flags[:200].any() and not flags[200:].any()


def test_most_of_a_class_is_never_flagged():
    labels = TRUE_LABELS.copy()
    labels[np.flatnonzero(TRUE_LABELS == 3)[12:]] = -1
    labels[np.flatnonzero(TRUE_LABELS < 3)[:18]] = 3
    assert not check_training_labels(make_features(8), labels, {"predicted": TRUE_LABELS}).flags.any()


def test_constant_features_flag_nothing():
    assert not check_training_labels(np.zeros((400, 8)), TRUE_LABELS, {"predicted": TRUE_LABELS[::-1]}).flags.any()
