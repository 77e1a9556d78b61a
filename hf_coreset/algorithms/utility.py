"""A row's utility in a coreset, estimated from its scores: high if it is uncertain, yet learnable from few rows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hf_coreset.algorithms.scores import compute_hardness

NOISE_WEIGHT = 0.3  # Noise increases the diversity of a small coreset.
MEMORIZED_ROW_COUNT = 5000  # The size at which a dataset counts as half memorized.


@dataclass
class Utility:
    log_uncertainty: np.ndarray
    log_learnability: np.ndarray
    noise: np.ndarray

    @classmethod
    def from_scores(cls, uncertainty: np.ndarray, confidence: np.ndarray, noise: np.ndarray) -> "Utility":
        # A small dataset is memorized, so even its hardest rows reach a high confidence. Their rank identifies them.
        memorization = 1 / (1 + (len(confidence) / MEMORIZED_ROW_COUNT) ** 3)
        log_rank = compute_safe_log(np.minimum(1, 2 * compute_quantile_ranks(confidence)))
        log_learnability = (1 - memorization) * compute_safe_log(confidence) + 2 * memorization * log_rank
        return cls(compute_safe_log(uncertainty), log_learnability, noise)

    def __getitem__(self, indices: np.ndarray) -> "Utility":
        return Utility(self.log_uncertainty[indices], self.log_learnability[indices], self.noise[indices])

    def compute_values(self, keep: float) -> np.ndarray:
        """Return each row's utility for a coreset that keeps the fraction `keep` of the rows."""
        learnability_term = math.log(1 / keep) * self.log_learnability
        return self.log_uncertainty + (1 - keep) * (learnability_term + NOISE_WEIGHT * self.noise)


def estimate_difficulty(
    columns: Mapping[str, np.ndarray], reliability: Mapping[str, float]
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return each row's uncertainty and confidence from the best scores in `columns`, or None if it has none.

    A score's factor in the uncertainty is raised to the power of its `reliability`, or of 1 if that is unknown. A score
    that is pure noise therefore has no effect.
    """
    if "du" in columns:
        uncertainty = columns["du"] ** reliability.get("du", 1)
        if "aum" in columns:
            # An easy row that is drawn early in the first epoch jumps from chance level to certainty, so in a short
            # training its DU is high. Its large margin distinguishes it from rows that stay near the decision boundary.
            closeness = _apply_sigmoid(columns["aum"]) * _apply_sigmoid(-columns["aum"])
            uncertainty = np.sqrt(uncertainty * closeness ** reliability.get("aum", 1))
        return uncertainty, columns.get("confidence", np.full(len(uncertainty), 0.5))
    for name in ("confidence", "el2n", "grand"):
        if name in columns:  # The rank substitutes for confidence, and the middle ranks are the most uncertain.
            rank = compute_quantile_ranks(-compute_hardness(name, columns[name])) - 0.5 / len(columns[name])
            return (rank * (1 - rank)) ** reliability.get(name, 1), rank
    return None


def compute_quantile_ranks(values: np.ndarray) -> np.ndarray:
    """Return, for each of `values`, the fraction of `values` that are less than or equal to it."""
    _, unique_indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.cumsum(counts)[unique_indices] / len(values)


def compute_safe_log(values: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(values, np.finfo(np.float32).tiny))


def _apply_sigmoid(values: np.ndarray) -> np.ndarray:
    """Return the logistic function of `values` without SciPy, whose import would slow down `select`."""
    return np.exp(-np.logaddexp(0, -values))
