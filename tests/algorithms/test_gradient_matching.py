import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cosine

import hf_coreset
from hf_coreset.algorithms import gradient_matching
from hf_coreset.algorithms.dynamics import FORWARD_FIELDS, Dynamics, create_empty_records
from hf_coreset.algorithms.features import NormalizedFeatures
from hf_coreset.algorithms.gradient_matching import CANDIDATE_FRACTION, REPRESENTATIVE_ROW_COUNT, compute_priorities
from hf_coreset.algorithms.utility import Utility
from tests.support import factories


def compute_all_priorities(features, labels, columns=None, runs=()):
    row_indices = np.arange(len(labels))
    features = NormalizedFeatures(features, row_indices)
    return compute_priorities(features, labels, columns or {}, {}, runs, row_indices, len(labels))


def compute_reference_order(gradient_sets, weights, log_uncertainty, log_learnability, noise, partition_count):
    """Apply the method of docs/selection.md to explicit gradients."""
    order = []
    for step in range(len(weights)):
        keep = max(0.1, (step + 1) / len(weights))
        utility = log_uncertainty + (1 - keep) * math.log(1 / keep) * log_learnability + 0.3 * (1 - keep) * noise
        remaining = [row for row in np.argsort(-utility) if row not in order]
        fraction = CANDIDATE_FRACTION / (1 + (step * partition_count / REPRESENTATIVE_ROW_COUNT) ** 2)
        distances = {
            row: sum(cosine(gradients[[*order, row]].sum(0), weights @ gradients) for gradients in gradient_sets)
            for row in remaining[: math.ceil(fraction * len(remaining))]
        }
        order.append(min(distances, key=distances.get))
    return order


@given(st.integers(1, 25), st.integers(1, 40), st.integers(0, 1000))
def test_order_matches_reference_on_explicit_gradients(row_count, partition_count, seed):
    rng = np.random.default_rng(seed)
    gradients = rng.normal(size=(2, row_count, 6))
    weights = rng.uniform(0.01, 1, row_count)
    utility_terms = rng.normal(size=(3, row_count))
    order = gradient_matching.order_rows(gradients @ gradients.mT, weights, Utility(*utility_terms), partition_count)
    assert order.tolist() == compute_reference_order(gradients, weights, *utility_terms, partition_count)


def test_gradient_products_match_explicit_linear_layer_gradients():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(9, 5))
    probability = rng.random((3, 9))
    predicted = rng.integers(4, size=(3, 9))
    probability[0, 0] = np.nan  # Epoch 0 did not record row 0.
    predicted[0, 0] = -1
    errors = np.zeros((9, 4))
    for epoch, row in zip(*np.nonzero(predicted >= 0), strict=True):
        errors[row, 2] += probability[epoch, row] - 1
        errors[row, predicted[epoch, row]] += (1 - probability[epoch, row]) * (predicted[epoch, row] != 2)
    gradients = np.stack([np.outer(errors[row], [*features[row], 1]).ravel() for row in range(9)])
    summed_errors = gradient_matching._sum_errors(list(probability), list(predicted), np.arange(9), label=2)
    products = gradient_matching._compute_gradient_products(features, summed_errors)
    np.testing.assert_allclose(products[1], gradients @ gradients.T)


@pytest.mark.parametrize("partition_size", [1024, 100])
@pytest.mark.parametrize("is_scored", [True, False])
def test_top_priorities_cover_feature_clusters_proportionally(tmp_path, monkeypatch, partition_size, is_scored):
    monkeypatch.setattr(gradient_matching, "MAX_PARTITION_SIZE", partition_size)
    clusters = np.repeat(np.arange(4), [100, 60, 40, 200])
    labels = (clusters == 3).astype(int)
    records = create_empty_records(400, FORWARD_FIELDS)
    records["probability"] = 0.6
    records["predicted"] = labels
    Dynamics(tmp_path).write_epoch(1, records)
    columns = {"du": np.random.default_rng(0).random(400), "confidence": np.full(400, 0.6)}
    score_arguments = [columns, [Dynamics(tmp_path)]] if is_scored else []
    priorities = compute_all_priorities(np.eye(4)[clusters], labels, *score_arguments)
    np.testing.assert_allclose(np.bincount(clusters[priorities > 0.9]), [10, 6, 4, 20], atol=1)
    assert len(set(priorities[labels == 0])) == 200


def test_scores_dominate_priority_in_a_large_class():
    rng = np.random.default_rng(0)
    du = np.exp(rng.normal(-4, 1, 6000))
    columns = {"du": du, "confidence": np.full(6000, 0.8)}
    priorities = compute_all_priorities(rng.normal(size=(6000, 8)), np.zeros(6000, int), columns)
    assert (du[priorities > 0.5] > np.median(du)).mean() > 0.9


def test_identical_features_and_single_row_class_get_priorities():
    priorities = compute_all_priorities(np.ones((5, 3)), np.array([0, 0, 2, 0, 0]))
    assert priorities[2] == 0.5
    assert sorted(np.delete(priorities, 2)) == [0.125, 0.375, 0.625, 0.875]


def test_excluded_rows_are_nan_and_unscored_row_ranks_last():
    row_indices = np.array([1, 2, 4, 5])
    features = NormalizedFeatures(np.random.default_rng(0).normal(size=(6, 3)), row_indices)
    columns = {"du": np.array([0.9, 0.1, np.nan, 0.9, 0.3, 0.2]), "confidence": np.full(6, 0.5)}
    priorities = compute_priorities(features, np.zeros(4, int), columns, {}, [], row_indices, 6)
    assert np.flatnonzero(np.isnan(priorities)).tolist() == [0, 3]
    assert np.nanargmin(priorities) == 2


@pytest.mark.parametrize("probe", [False, True])
def test_scored_dataset_and_run_directory_give_the_same_coreset(quick, probe):
    scored = hf_coreset.score(factories.make_dataset(60), output_dir="run", probe=probe, max_rows=50, **quick)
    assert [value is None for value in scored["auto_priority"]] == [value is None for value in scored["du"]]
    assert list(hf_coreset.select(scored, keep=0.4)["du"]) == list(hf_coreset.select("run", keep=0.4)["train"]["du"])
