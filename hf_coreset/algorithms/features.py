"""Backbone features as standardized unit vectors, computed in chunks."""

from collections.abc import Callable
from typing import Any

import numpy as np

STATISTICS_SAMPLE_SIZE = 20_000
PCA_SAMPLE_SIZE = 10_000
PRINCIPAL_AXIS_COUNT = 128


class NormalizedFeatures:
    """A view of `features[row_indices]`, standardized and scaled to unit length when it is indexed.

    `features` may be memory-mapped and larger than RAM.
    """

    def __init__(self, features: Any, row_indices: np.ndarray) -> None:
        self.features = features
        self.row_indices = row_indices
        sample = self.read_raw(_sample_evenly(len(row_indices), STATISTICS_SAMPLE_SIZE))
        self.mean = sample.mean(axis=0)
        deviation = sample.std(axis=0)
        self.scale = deviation + 0.1 * deviation.mean() + np.float32(1e-12)  # Nearly constant features stay small.
        self.dimension = len(self.mean)

    def __len__(self) -> int:
        return len(self.row_indices)

    def __getitem__(self, indices: Any) -> np.ndarray:
        return normalize_vectors((self.read_raw(indices) - self.mean) / self.scale)

    def read_raw(self, indices: Any) -> np.ndarray:
        return np.asarray(self.features[self.row_indices[indices]], np.float32)

    def compute_principal_axes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the axes of highest variance as columns, and the standard deviation along each."""
        sample = self[_sample_evenly(len(self), PCA_SAMPLE_SIZE)]
        if len(sample) < self.dimension:  # The smaller of the two Gram matrices has the same eigenvalues.
            variances, weights = np.linalg.eigh(sample @ sample.T)
            axes = sample.T @ weights / np.sqrt(variances.clip(1e-6))
        else:
            variances, axes = np.linalg.eigh(sample.T @ sample)
        return axes[:, -PRINCIPAL_AXIS_COUNT:], np.sqrt(variances[-PRINCIPAL_AXIS_COUNT:].clip(0) / len(sample))

    def project_rows(self, projection: np.ndarray) -> np.ndarray:
        """Return all rows multiplied by the matrix `projection` and scaled to unit length."""
        return map_chunks(lambda indices: normalize_vectors(self[indices] @ projection), len(self))


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + np.float32(1e-12))


def map_chunks(function: Callable[[np.ndarray], np.ndarray], count: int, chunk_size: int = 4096) -> np.ndarray:
    """Return `function(np.arange(count))`, evaluated on `chunk_size` indices at a time to bound memory."""
    first_chunk = function(np.arange(min(chunk_size, count)))
    result = np.empty((count, *first_chunk.shape[1:]), first_chunk.dtype)
    result[:chunk_size] = first_chunk
    for start in range(chunk_size, count, chunk_size):
        result[start : start + chunk_size] = function(np.arange(start, min(start + chunk_size, count)))
    return result


def _sample_evenly(count: int, max_size: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, max_size)).astype(np.int64)
