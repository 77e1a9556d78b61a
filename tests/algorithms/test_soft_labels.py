import numpy as np
import pytest
from scipy.special import softmax

from hf_coreset.algorithms.features import NormalizedFeatures
from hf_coreset.algorithms.leave_one_out import LeaveOneOutClassifier
from hf_coreset.algorithms.soft_labels import compute_soft_labels


def make_clusters(class_count, rows_per_class):
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(class_count), rows_per_class)
    features = 2 * rng.normal(size=(class_count, 24))[labels] + rng.normal(size=(len(labels), 24))
    return NormalizedFeatures(features, np.arange(len(labels))), labels


@pytest.mark.parametrize(("class_count", "top_count"), [(2, 2), (40, 40), (300, 32)])
def test_soft_labels_match_the_documented_blend(class_count, top_count):
    features, labels = make_clusters(class_count, 4)
    row_indices = np.arange(len(labels))
    fit_mask = row_indices > 0
    one_hot = np.eye(class_count)[labels]
    logits = LeaveOneOutClassifier(features, labels, fit_mask).predict_logits(row_indices)
    ranks = np.argsort(np.argsort(-logits - 1e6 * one_hot))
    expected = 0.1 * one_hot + 0.9 * softmax(np.where(ranks < top_count, logits / 4, -np.inf), axis=1)
    soft_labels = compute_soft_labels(features, labels, fit_mask)
    assert soft_labels.class_indices[:, 0].tolist() == labels.tolist()
    np.testing.assert_allclose(soft_labels.to_dense(row_indices, class_count), expected, atol=1e-5)


def test_soft_label_of_a_label_error_favors_the_true_class():
    features, true_labels = make_clusters(3, 50)
    labels = true_labels.copy()
    labels[0] = 2
    vectors = compute_soft_labels(features, labels, np.ones(150, bool)).to_dense(np.arange(150), 3)
    assert vectors.argmax(axis=1).tolist() == true_labels.tolist()
