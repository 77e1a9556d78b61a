"""Simulated test outcomes whose true accuracy is known."""

import numpy as np
from scipy import stats

ROW_NOISE = 0.3


def simulate_outcomes(rng, difficulty, skill, seed_count, seed_noise):
    """Return 1 where `skill`, plus noise for the seed and for the row, exceeds the row's `difficulty`, and else 0."""
    seed_effects = seed_noise * rng.normal(size=(seed_count, 1))
    noise = seed_effects + ROW_NOISE * rng.normal(size=(seed_count, len(difficulty)))
    return (skill + noise > difficulty).astype(float)


def compute_true_accuracy(skill, difficulty_variance, seed_noise):
    return 100 * stats.norm.cdf(skill / np.sqrt(difficulty_variance + seed_noise**2 + ROW_NOISE**2))
