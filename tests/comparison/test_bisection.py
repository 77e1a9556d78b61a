import numpy as np
import pytest

from hf_coreset.algorithms.intervals import estimate_difference
from hf_coreset.comparison.bisection import CANDIDATE_FRACTIONS, find_smallest_fraction
from tests.support.simulation import compute_true_accuracy, simulate_outcomes


@pytest.mark.parametrize("steepness, row_count", [(0.02, 5000), (0.1, 5000), (0.4, 5000), (0.1, 500)])
def test_search_stays_within_tolerance_and_near_exhaustive_sweep(steepness, row_count):
    def compute_skill(fraction):
        return 1.3 - steepness * (fraction**-0.7 - 1)

    def compute_true_loss(fraction):
        full = compute_true_accuracy(compute_skill(1), 1, 0.01)
        return full - compute_true_accuracy(compute_skill(fraction), 1, 0.01)

    def run_search(rng):
        difficulty = rng.normal(size=row_count)
        full = simulate_outcomes(rng, difficulty, compute_skill(1), 3, 0.01)
        outcomes_by_fraction = {}

        def measure_loss(fraction, seed_count):
            outcomes = outcomes_by_fraction.setdefault(fraction, [])
            missing_count = max(0, seed_count - len(outcomes))
            outcomes.extend(simulate_outcomes(rng, difficulty, compute_skill(fraction), missing_count, 0.01))
            return estimate_difference(full, np.array(outcomes[:seed_count]), np.arange(row_count))

        smallest = find_smallest_fraction(CANDIDATE_FRACTIONS, measure_loss, 1, 3) or 1
        return smallest, sum(fraction * len(outcomes) for fraction, outcomes in outcomes_by_fraction.items())

    fractions, costs = np.transpose([run_search(np.random.default_rng(seed)) for seed in range(60)])
    assert np.mean([compute_true_loss(fraction) <= 1.5 for fraction in fractions]) >= 0.9
    assert np.median(costs) < 3 * (1 + sum(CANDIDATE_FRACTIONS)) / 4
    if row_count == 5000:
        optimum = min(fraction for fraction in (*CANDIDATE_FRACTIONS, 1) if compute_true_loss(fraction) <= 1)
        assert np.median(fractions) <= 1.25 * optimum


@pytest.mark.parametrize("expected", [*CANDIDATE_FRACTIONS, None])
def test_noiseless_search_finds_smallest_fraction(expected):
    def measure_loss(fraction, seed_count):
        outcomes = np.full((seed_count, 9), float(fraction >= (expected or 1)))
        return estimate_difference(np.ones((3, 9)), outcomes, np.arange(9))

    assert find_smallest_fraction(CANDIDATE_FRACTIONS, measure_loss, 1, 3) == expected
