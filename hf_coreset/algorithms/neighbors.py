"""Nearest neighbor search among low-dimensional unit vectors, by matrix products."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from hf_coreset.algorithms.features import map_chunks, normalize_vectors

MAX_EXACT_ROW_COUNT = 10_000  # Above this, the search is approximate, by cluster.
MAX_COMPARISONS = 12_288  # Per row, regardless of the row count and of the cluster sizes.
QUERY_BLOCK_SIZE = 128  # The queries of a block have one candidate list, so their search is one matrix product.
KMEANS_ITERATIONS = 5
KMEANS_ROWS_PER_CLUSTER = 32
SELECTION_GROUP_SIZE = 8
VOTE_DECAY = 2  # Per standard deviation of a query's dot products with the centroids.


def find_neighbors(vectors: np.ndarray, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each vector's neighbors at `ranks` (0 is the nearest) and their dot products. -1 and 0 mean none."""
    neighbors = np.full((len(vectors), len(ranks)), -1, np.int32)
    similarities = np.zeros(neighbors.shape, np.float32)
    for queries, candidates in _plan_search(vectors):
        products = vectors[queries] @ vectors[candidates].T
        np.fill_diagonal(products, -np.inf)
        valid_ranks = np.flatnonzero(ranks < len(candidates) - 1)
        columns = _select_largest(products, int(ranks.max()) + 1)[:, ranks[valid_ranks]]
        neighbors[queries[:, None], valid_ranks] = candidates[columns]
        similarities[queries[:, None], valid_ranks] = np.take_along_axis(products, columns, axis=1)
    return neighbors, similarities


def _plan_search(vectors: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield blocks of query indices with their candidate indices. The candidates begin with the queries."""
    row_indices = np.arange(len(vectors))
    if len(vectors) <= MAX_EXACT_ROW_COUNT:
        for start in range(0, len(vectors), QUERY_BLOCK_SIZE):
            yield row_indices[start : start + QUERY_BLOCK_SIZE], np.roll(row_indices, -start)
        return
    centroids = _fit_centroids(vectors)
    clusters = _assign_clusters(vectors, centroids)
    sizes = np.bincount(clusters, minlength=len(centroids))
    members = np.split(np.argsort(clusters, kind="stable"), np.cumsum(sizes)[:-1])
    for cluster, indices in enumerate(members):
        for start in range(0, len(indices), QUERY_BLOCK_SIZE):
            queries = indices[start : start + QUERY_BLOCK_SIZE]
            # Each query votes for the clusters to which it was nearly assigned.
            products = vectors[queries] @ centroids.T
            gaps = (products[:, [cluster]] - products) / (products.std(axis=1, keepdims=True) + 1e-6)
            order = np.argsort(-np.exp(-VOTE_DECAY * gaps).sum(axis=0))
            order = order[order != cluster][: np.searchsorted(np.cumsum(sizes[order]), MAX_COMPARISONS) + 1]
            parts = [indices[start:], indices[:start], *(members[other_cluster] for other_cluster in order)]
            yield queries, np.concatenate([part[:MAX_COMPARISONS] for part in parts])[:MAX_COMPARISONS]


def _fit_centroids(vectors: np.ndarray) -> np.ndarray:
    """Run spherical k-means on a sample of `vectors`."""
    cluster_count = int(4 * len(vectors) ** 0.5)
    sample = vectors[np.random.default_rng(0).permutation(len(vectors))[: KMEANS_ROWS_PER_CLUSTER * cluster_count]]
    centroids = sample[:cluster_count]
    for _ in range(KMEANS_ITERATIONS):
        entries = (np.ones(len(sample), np.float32), (_assign_clusters(sample, centroids), np.arange(len(sample))))
        centroids = normalize_vectors(sparse.csr_array(entries, (cluster_count, len(sample))) @ sample)
    return centroids


def _assign_clusters(vectors: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    return map_chunks(lambda indices: (vectors[indices] @ centroids.T).argmax(axis=1), len(vectors), 512)


def _select_largest(values: np.ndarray, count: int) -> np.ndarray:
    """Return the columns of the `count` largest `values` in each row, in descending order of value."""
    group_count, remainder = divmod(values.shape[1], SELECTION_GROUP_SIZE)
    if group_count <= 2 * count:
        return np.argsort(-values, axis=1)[:, :count]
    # The largest values lie in the groups with the largest maxima, and a maximum is far cheaper than a partition.
    grouped = values[:, : values.shape[1] - remainder].reshape(len(values), SELECTION_GROUP_SIZE, group_count)
    groups = np.argpartition(grouped.max(axis=1), -count, axis=1)[:, -count:]
    ungrouped = np.tile(np.arange(values.shape[1] - remainder, values.shape[1]), (len(values), 1))
    columns = np.hstack([*(groups + offset * group_count for offset in range(SELECTION_GROUP_SIZE)), ungrouped])
    order = np.argsort(-np.take_along_axis(values, columns, axis=1), axis=1)[:, :count]
    return np.take_along_axis(columns, order, axis=1)
