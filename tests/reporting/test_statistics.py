"""The histograms of the review page."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_coreset.reporting.statistics import BIN_COUNT, compute_histogram


def test_histogram_matches_numpy():
    values = np.random.default_rng(0).normal(size=500)
    kept_mask = np.arange(500) % 3 == 0
    histogram = compute_histogram(values, kept_mask)
    counts, edges = np.histogram(values, BIN_COUNT)
    assert histogram.counts == counts.tolist() and histogram.extreme_count == 0
    assert histogram.kept_counts == np.histogram(values[kept_mask], edges)[0].tolist()


@pytest.mark.parametrize("extreme", [1e9, -1e9, np.inf])
@pytest.mark.parametrize(
    "values", [np.linspace(0, 1, 10), np.linspace(0, 1, 50_000), np.r_[np.zeros(500), 0.4, 0.5, 1]]
)
def test_one_extreme_value_does_not_change_the_range(values, extreme):
    histogram = compute_histogram(np.append(values, extreme), np.ones(len(values) + 1, bool))
    assert (histogram.low, histogram.high, histogram.extreme_count) == (0, 1, 1)


@given(st.lists(st.floats(width=32), max_size=20))
def test_every_value_is_counted(values):
    values = np.array([*values, 1], np.float32)
    histogram = compute_histogram(values, np.ones(len(values), bool))
    assert sum(histogram.counts) == np.count_nonzero(~np.isnan(values)) and histogram.low < histogram.high
