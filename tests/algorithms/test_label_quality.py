import numpy as np
import pytest
from sklearn.linear_model import Ridge

from hf_coreset.algorithms.features import NormalizedFeatures
from hf_coreset.algorithms.label_quality import assess_labels
from hf_coreset.algorithms.leave_one_out import RIDGE_PENALTY, RidgeClassifier


def make_clustered_features(labels, distance):
    features = np.random.default_rng(0).normal(size=(len(labels), 16))
    features[np.arange(len(labels)), labels] += distance
    return NormalizedFeatures(features, np.arange(len(labels)))


def assess_all_labels(features, labels, aum=None):
    return assess_labels(features, labels, np.ones(len(labels), bool), aum)


def test_leave_one_out_predictions_match_refitting_without_the_row():
    labels = np.arange(30) % 3
    features = make_clustered_features(labels, 2)
    weights = np.linspace(0, 2, 30, dtype=np.float32)
    expected = [
        Ridge(RIDGE_PENALTY, fit_intercept=False)
        .fit(features[:], np.eye(3)[labels], np.where(np.arange(30) == row, 0, weights))
        .predict(features[[row]])[0]
        for row in range(30)
    ]
    actual = RidgeClassifier(features, labels, weights).predict_leave_one_out(np.arange(30))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("row_count", "class_count", "error_count"), [(48, 3, 6), (120, 2, 6), (2000, 10, 1), (2000, 10, 800)]
)
def test_label_errors_are_detected_at_any_noise_rate(row_count, class_count, error_count):
    true_labels = np.arange(row_count) % class_count
    labels = true_labels.copy()
    labels[:error_count] += np.random.default_rng(0).integers(1, class_count, error_count)
    assessment = assess_all_labels(make_clustered_features(true_labels, 20), labels % class_count)
    assert np.flatnonzero(assessment.is_error).tolist() == list(range(error_count))
    assert (assessment.predicted_labels == true_labels).all()


@pytest.mark.parametrize("class_count", [2, 3, 10])
@pytest.mark.parametrize("distance", [0, 2, 4])
def test_weak_features_cause_few_false_positives(class_count, distance):
    labels = np.arange(600) % class_count
    assessment = assess_all_labels(make_clustered_features(labels, distance), labels)
    assert assessment.is_error.mean() <= 0.02
    assert assessment.is_informative == (distance > 0)


def test_unlearned_rare_class_is_reported_and_has_no_label_errors():
    clusters = np.arange(300) % 3
    assessment = assess_all_labels(make_clustered_features(clusters, 10), np.where(np.arange(300) < 8, 3, clusters))
    assert assessment.unlearned_classes.tolist() == [3]
    assert not assessment.is_error.any()


def test_aum_shifts_quality_unless_it_is_nan():
    labels = np.arange(90) % 3
    features = make_clustered_features(labels, 2)
    baseline = assess_all_labels(features, labels).quality
    shifted = assess_all_labels(features, labels, aum=np.repeat([-2, np.nan, 2], 30)).quality
    is_unsaturated = baseline < 0.999
    assert is_unsaturated.sum() > 15
    assert (np.sign(shifted - baseline) == np.repeat([-1, 0, 1], 30))[is_unsaturated].all()
