import numpy as np
import pytest
from scipy import stats

from hf_coreset.algorithms.intervals import Interval, estimate_difference
from tests.support.simulation import compute_true_accuracy, simulate_outcomes


@pytest.mark.parametrize(
    "row_count, group_size, seed_count, seed_noise",
    [(20, 1, 3, 0), (300, 1, 3, 0), (3000, 1, 3, 0.01), (3000, 1, 3, 0.1), (1000, 1, 2, 0.05), (1000, 25, 3, 0.02)],
)
def test_interval_covers_true_difference_and_is_narrow(row_count, group_size, seed_count, seed_noise):
    rng = np.random.default_rng(0)
    groups = np.arange(row_count) // group_size
    expected = compute_true_accuracy(1.2, 1.09, seed_noise) - compute_true_accuracy(1.1, 1.09, seed_noise)
    intervals = []
    for _ in range(500):
        # Each subset suits some groups better than others.
        difficulty, full_offsets, coreset_offsets = rng.normal(size=(3, row_count))[:, groups]
        full = simulate_outcomes(rng, difficulty + 0.3 * full_offsets, 1.2, seed_count, seed_noise)
        coreset = simulate_outcomes(rng, difficulty + 0.3 * coreset_offsets, 1.1, seed_count, seed_noise)
        intervals.append(estimate_difference(full, coreset, groups).compute_interval())
    assert np.mean([interval.low <= expected <= interval.high for interval in intervals]) >= 0.925
    ideal_width = 2 * 1.96 * np.std([interval.points for interval in intervals])
    assert np.median([interval.high - interval.low for interval in intervals]) < 2 * ideal_width


def test_standard_error_without_seed_noise_equals_paired_t_test():
    first, second = np.random.default_rng(0).integers(2, size=(2, 1, 200)).astype(float)
    difference = estimate_difference(first.repeat(3, axis=0), second.repeat(3, axis=0), np.arange(200))
    expected = stats.ttest_rel(first[0], second[0]).statistic
    assert difference.points / difference.standard_error == pytest.approx(expected)


def test_few_agreeing_rows_give_wide_interval():
    interval = estimate_difference(np.ones((3, 18)), np.ones((3, 18)), np.arange(18)).compute_interval()
    assert interval.points == 0 and interval.high > 10 and interval.limited_by == "test rows"
    single_group = estimate_difference(np.ones((3, 500)), np.ones((3, 500)), np.zeros(500)).compute_interval()
    assert (single_group.low, single_group.high) == (-100, 100)


def test_negation_swaps_bounds():
    assert -Interval(1, -2, 3, "seeds") == Interval(-1, -3, 2, "seeds")
