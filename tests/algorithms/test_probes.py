import numpy as np
import pytest
from scipy import special
from sklearn.linear_model import LogisticRegression

from hf_coreset.algorithms import probes

CLASS_COUNT = 5
FEATURE_COUNT = 40


def make_features(row_count=600):
    """Return float16 features that are correlated and differ in scale, and the logits of imbalanced classes."""
    generator = np.random.default_rng(0)
    factors = generator.normal(size=(row_count, 8))
    features = factors @ generator.normal(size=(8, FEATURE_COUNT)) + generator.normal(0, 0.3, (row_count, 40))
    logits = factors[:, :CLASS_COUNT] * 2 + generator.gumbel(size=(row_count, CLASS_COUNT)) - np.arange(CLASS_COUNT) / 2
    return (features * np.geomspace(0.1, 100, FEATURE_COUNT) + 3).astype(np.float16), logits


def standardize_features(features, row_indices):
    features = features.astype(np.float64)
    return (features - features[row_indices].mean(0)) / (features[row_indices].std(0) + probes.DEVIATION_EPSILON)


def fit_reference(inputs, labels, weights=None):
    alpha = probes.PENALTY_PER_FEATURE * FEATURE_COUNT
    return LogisticRegression(alpha=alpha, solver="newton-cg", tol=1e-10).fit(inputs, labels, weights)


@pytest.mark.parametrize("row_count", [30, 150, 500])
def test_softmax_probe_matches_scikit_learn_at_every_size(row_count):
    features, logits = make_features()
    labels = logits.argmax(1)
    labels[100 : 100 + CLASS_COUNT] = range(CLASS_COUNT)
    row_indices = np.arange(100, 100 + row_count)
    probe = probes.fit_probe(features, row_indices, lambda rows: np.eye(CLASS_COUNT)[labels[rows]])
    inputs = standardize_features(features, row_indices)
    expected = fit_reference(inputs[row_indices], labels[row_indices]).predict_proba(inputs)
    np.testing.assert_allclose(special.softmax(probe.compute_logits(features), axis=1), expected, atol=0.01)


def test_soft_targets_match_weighted_copies_of_each_row():
    features, logits = make_features(200)
    targets = special.softmax(logits / 2, axis=1)
    row_indices = np.arange(200)
    probe = probes.fit_probe(features, row_indices, lambda rows: targets[rows])
    inputs = standardize_features(features, row_indices)
    reference = fit_reference(inputs.repeat(CLASS_COUNT, 0), np.tile(range(CLASS_COUNT), 200), targets.ravel())
    probabilities = special.softmax(probe.compute_logits(features), axis=1)
    np.testing.assert_allclose(probabilities, reference.predict_proba(inputs), atol=0.005)


def test_multi_label_probe_matches_one_regression_per_class():
    features, logits = make_features()
    labels = logits > 1
    row_indices = np.arange(400)
    probe = probes.fit_probe(features, row_indices, lambda rows: labels[rows], is_multi_label=True)
    inputs = standardize_features(features, row_indices)
    expected = [fit_reference(inputs[:400], column[:400]).predict_proba(inputs)[:, 1] for column in labels.T]
    np.testing.assert_allclose(special.expit(probe.compute_logits(features)).T, expected, atol=0.005)


def test_uncached_chunks_give_the_same_probe_with_a_missing_class_and_a_constant_feature(monkeypatch):
    features, logits = make_features(200)
    features[:, 0] = 7
    labels = logits[:, :-1].argmax(1)
    read_sizes = []

    def read_targets(row_indices):
        read_sizes.append(len(row_indices))
        return np.eye(CLASS_COUNT)[labels[row_indices]]

    expected = special.softmax(probes.fit_probe(features, np.arange(200), read_targets).compute_logits(features), 1)
    read_sizes.clear()
    monkeypatch.setattr(probes, "CHUNK_VALUE_COUNT", 30 * FEATURE_COUNT)
    monkeypatch.setattr(probes, "MAX_CACHED_VALUE_COUNT", 0)
    probe = probes.fit_probe(features, np.arange(200), read_targets)
    np.testing.assert_allclose(special.softmax(probe.compute_logits(features), 1), expected, atol=0.005)
    assert max(read_sizes) == 30 and expected[:, -1].max() < 0.01 and probe.iteration_count < 100
