import numpy as np
import pytest

from hf_coreset.algorithms import neighbors
from hf_coreset.algorithms.features import normalize_vectors


@pytest.mark.parametrize("row_count", [1, 3, 200, 1003])
def test_exact_search_matches_brute_force(row_count):
    vectors = normalize_vectors(np.random.default_rng(0).normal(size=(row_count, 8)).astype(np.float32))
    order = np.argsort(-(vectors @ vectors.T), axis=1)[:, 1:]
    expected = np.pad(order, ((0, 0), (0, 9)), constant_values=-1)[:, [0, 1, 7]]
    assert neighbors.find_neighbors(vectors, np.array([0, 1, 7]))[0].tolist() == expected.tolist()


def test_approximate_search_finds_duplicates_with_bounded_comparisons(monkeypatch):
    monkeypatch.setattr(neighbors, "MAX_EXACT_ROW_COUNT", 100)
    monkeypatch.setattr(neighbors, "MAX_COMPARISONS", 500)
    rng = np.random.default_rng(0)
    originals = rng.normal(size=(1000, 16))
    duplicates = originals + 0.01 * rng.normal(size=originals.shape)
    dense_cluster = np.ones((4000, 16))
    vectors = normalize_vectors(np.vstack([originals, duplicates, dense_cluster]).astype(np.float32))
    nearest = neighbors.find_neighbors(vectors, np.array([0]))[0][:, 0]
    assert np.mean(nearest[:1000] == np.arange(1000, 2000)) > 0.98
    assert (nearest[2000:] >= 2000).all()
    assert max(len(candidates) for _, candidates in neighbors._plan_search(vectors)) == 500
