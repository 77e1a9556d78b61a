"""Filter candidate pairs by their thumbnails. Only the full images can confirm that a match is a duplicate.

No fixed threshold separates duplicates from similar images in both photos and digits. A pair must therefore match far
better than either image matches its nearest non-duplicate neighbors.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import joblib
import numpy as np

from hf_coreset.algorithms.alignment import compute_mismatches, measure_complexity
from hf_coreset.algorithms.duplicate_search import Proposals
from hf_coreset.algorithms.features import map_chunks

MAX_MISMATCH = 0.25
DENSE_CLUSTER_MISMATCH = 0.05  # Near neighbors that match this well may be duplicates themselves.
MISMATCH_PER_RANK = 0.06  # Low-rank patterns match by chance, so their limit is lower.
ROUNDING_MISMATCH = 0.002  # The limit of even the simplest pattern.
CERTAIN_PATCH_MISMATCH = 0.03  # If no patch exceeds this, the neighbors are ignored: they may all be duplicates too.
DETAILED_MISMATCH_FRACTION = 0.25  # Of the nearest neighbors' mismatch. See `_compute_limits`.
MAX_PLAIN_COVERAGE = 0.5  # An image with less detail is a plain shape, which a shift can map onto a different one.
MAX_THREADS = 4  # The arrays are small, so more threads would only wait for the GIL.
BATCH_SIZE = 64  # The working arrays of this many pairs fit the CPU cache.


class ThumbnailMatcher:
    """Compares `thumbnails[row_indices]`. `is_detailed` marks the images that are larger than a thumbnail."""

    def __init__(self, thumbnails: Any, row_indices: np.ndarray, is_detailed: np.ndarray, proposals: Proposals) -> None:
        self.thumbnails = thumbnails
        self.row_indices = row_indices
        self.is_detailed = is_detailed
        self.proposals = proposals
        self.cached_limits = np.full(len(row_indices), np.nan, np.float32)

    def filter_pairs(self, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the `pairs` whose thumbnails match, and the mismatch of each."""
        mismatches = self._compare_pairs(pairs, reject_early=True)
        is_close = mismatches[:, 0] <= MAX_MISMATCH
        pairs = pairs[is_close]
        mean_mismatch, worst_mismatch = mismatches[is_close].T
        coverage, rank = self._measure_complexity(pairs[:, 0]).T
        is_match = mean_mismatch <= np.maximum(MISMATCH_PER_RANK * (rank - 1), ROUNDING_MISMATCH)
        is_certain = (worst_mismatch <= _scale_limit(CERTAIN_PATCH_MISMATCH, rank)) & (coverage > MAX_PLAIN_COVERAGE)
        for indices in pairs.T:
            uncertain = np.flatnonzero(is_match & ~is_certain)
            is_match[uncertain] = mean_mismatch[uncertain] <= self._get_limits(indices[uncertain])
        return pairs[is_match], mean_mismatch[is_match]

    def _get_limits(self, indices: np.ndarray) -> np.ndarray:
        """Return each image's mismatch limit, from its near neighbors, or from its far ones if the near ones match."""
        uncached = np.unique(indices[np.isnan(self.cached_limits[indices])])
        coverage, rank = self._measure_complexity(uncached).T
        is_plain = coverage <= MAX_PLAIN_COVERAGE
        near_mismatches = self._compare_neighbors(uncached, self.proposals.near_neighbors)
        # The closest neighbor may be another duplicate.
        near_mismatch = np.where(is_plain, near_mismatches[:, 0], near_mismatches[:, 1])
        self.cached_limits[uncached] = _compute_limits(near_mismatch, self.is_detailed[uncached])
        is_dense = (near_mismatch <= _scale_limit(DENSE_CLUSTER_MISMATCH, rank)) & ~is_plain
        dense = uncached[is_dense]
        far_mismatch = self._compare_neighbors(dense, self.proposals.far_neighbors)[:, -1]
        far_limits = _compute_limits(far_mismatch, self.is_detailed[dense])
        has_duplicates = near_mismatch[is_dense] <= far_limits
        self.cached_limits[dense[has_duplicates]] = far_limits[has_duplicates].clip(max=2 * DENSE_CLUSTER_MISMATCH)
        return self.cached_limits[indices]

    def _compare_neighbors(self, indices: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
        """Return the sorted mismatches of each of `indices` with its `neighbors`. A missing neighbor gives 1."""
        is_present = neighbors[indices] >= 0
        mismatches = np.ones(is_present.shape, np.float32)
        pairs = np.column_stack([indices[is_present.nonzero()[0]], neighbors[indices][is_present]])
        mismatches[is_present] = self._compare_pairs(pairs, reject_early=False)[:, 0]
        return np.sort(mismatches, axis=1)

    def _compare_pairs(self, pairs: np.ndarray, reject_early: bool) -> np.ndarray:
        def compare_batch(batch: np.ndarray) -> np.ndarray:
            return compute_mismatches(self.thumbnails[batch[:, 0]], self.thumbnails[batch[:, 1]], reject_early)

        batches = np.array_split(self.row_indices[pairs], math.ceil(len(pairs) / BATCH_SIZE)) if len(pairs) else []
        with ThreadPoolExecutor(min(MAX_THREADS, joblib.cpu_count())) as executor:
            return np.concatenate([np.empty((0, 2), np.float32), *executor.map(compare_batch, batches)])

    def _measure_complexity(self, indices: np.ndarray) -> np.ndarray:
        def measure_batch(batch: np.ndarray) -> np.ndarray:
            return measure_complexity(self.thumbnails[self.row_indices[indices[batch]]])

        return map_chunks(measure_batch, len(indices), BATCH_SIZE) if len(indices) else np.empty((0, 2))


def _compute_limits(neighbor_mismatch: np.ndarray, is_detailed: np.ndarray) -> np.ndarray:
    """Return limits that are quadratic in `neighbor_mismatch`: the closer the neighbors, the closer a chance match.

    An image that `is_detailed` gets a higher limit, because its verification sees detail that the thumbnail lacks.
    """
    return np.maximum(0.4 * neighbor_mismatch**2, DETAILED_MISMATCH_FRACTION * neighbor_mismatch * is_detailed)


def _scale_limit(limit: float, rank: np.ndarray) -> np.ndarray:
    """Multiply `limit` by 1 for digits and garment outlines, and about 3 for photos, which rarely match by chance."""
    return limit * np.maximum(rank - 3, 1)
