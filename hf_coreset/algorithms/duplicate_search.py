"""Candidate duplicate pairs: neighbors that are unusually close, by features or by low-frequency spectrum."""

from dataclasses import dataclass

import numpy as np
from scipy import fft

from hf_coreset.algorithms.alignment import COARSE_SIDE, downscale_images
from hf_coreset.algorithms.features import NormalizedFeatures, normalize_vectors
from hf_coreset.algorithms.neighbors import find_neighbors

PROPOSED_RANK_COUNT = 6
NEAR_RANKS = np.array([6, 7])
FAR_RANK = 60
# A neighbor is proposed if its distance is at most this fraction of the far neighbor's: by features, and by spectrum.
MAX_DISTANCE_RATIOS = (0.6, 0.45)
FAR_DISTANCE_OFFSET = 0.1  # The far neighbor of an image with a hundred duplicates is itself a duplicate.
MIN_PROPOSAL_COUNT = 2000  # These cost little, and compensate for a weak backbone on a small dataset.
FREQUENCY_COUNT = 8


@dataclass
class Proposals:
    pairs: np.ndarray
    near_neighbors: np.ndarray  # For each image, similar images that are probably not its duplicates. -1 means none.
    far_neighbors: np.ndarray  # The same at a much higher rank.


def propose_duplicates(descriptors: list[np.ndarray]) -> Proposals:
    """Return the union of the proposals by `descriptors`: the whitened features, then the spectra.

    Each pair occurs once, with the lower index first.
    """
    results = [propose_pairs(vectors, ratio) for vectors, ratio in zip(descriptors, MAX_DISTANCE_RATIOS, strict=True)]
    pairs = np.unique(np.sort(np.vstack([result.pairs for result in results]), axis=1), axis=0)
    near_neighbors = np.hstack([result.near_neighbors for result in results])
    return Proposals(pairs, near_neighbors, np.hstack([result.far_neighbors for result in results]))


def propose_pairs(vectors: np.ndarray, max_distance_ratio: float) -> Proposals:
    """Propose the neighbors whose distance is at most `max_distance_ratio` times that of the far neighbor."""
    far_rank = np.clip(len(vectors) * 3 // 4, NEAR_RANKS[-1], FAR_RANK)
    neighbors, similarities = find_neighbors(vectors, np.r_[:PROPOSED_RANK_COUNT, NEAR_RANKS, far_rank])
    ratios = (1 - similarities[:, :PROPOSED_RANK_COUNT]) / (1 - similarities[:, -1:] + FAR_DISTANCE_OFFSET)
    threshold = max(max_distance_ratio, np.quantile(ratios, min(1, MIN_PROPOSAL_COUNT / ratios.size)))
    indices, ranks = np.nonzero((ratios <= threshold) & (neighbors[:, :PROPOSED_RANK_COUNT] >= 0))
    pairs = np.column_stack([indices, neighbors[indices, ranks]])
    return Proposals(pairs, neighbors[:, PROPOSED_RANK_COUNT:-1], neighbors[:, -1:])


def whiten_features(features: NormalizedFeatures) -> np.ndarray:
    """Return half-whitened unit vectors, in which instance-specific directions outweigh class-wide ones."""
    axes, deviations = features.compute_principal_axes()
    return features.project_rows(axes / np.sqrt(deviations + 0.01 * deviations.max() + 1e-9))


def compute_spectra(thumbnails: np.ndarray) -> np.ndarray:
    """Return unit vectors of low-frequency DCT magnitudes, invariant to mirroring and right-angle rotation."""
    images = downscale_images(thumbnails.astype(np.float32), COARSE_SIDE)
    magnitudes = np.abs(fft.dctn(images, axes=(1, 2), norm="ortho")[:, :FREQUENCY_COUNT, :FREQUENCY_COUNT])
    y_frequency, x_frequency = np.indices((FREQUENCY_COUNT, FREQUENCY_COUNT), np.float32)
    magnitudes *= np.hypot(y_frequency, x_frequency)  # The spectra of natural images decay at about this rate.
    folded = np.where(y_frequency <= x_frequency, magnitudes + magnitudes.mT, np.abs(magnitudes - magnitudes.mT))
    folded = normalize_vectors(folded.reshape(len(images), -1))
    typical = normalize_vectors(np.where(y_frequency <= x_frequency, 1, 0.5).astype(np.float32).ravel())
    return normalize_vectors(folded - (folded @ typical)[:, None] * typical)
