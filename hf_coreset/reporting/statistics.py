"""Compute the page's statistics: each class's rows by drop reason, histograms and rank correlations."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from hf_coreset.data.targets import Targets
from hf_coreset.reporting.reason_descriptions import REASONS

BIN_COUNT = 30
SAMPLE_SIZE = 20_000  # Enough rows for quantiles, and for rank correlations to two decimal places.
FENCE_FACTOR = 2  # A value is extreme if it is further from the central 98% than this multiple of their width.


@dataclass(frozen=True)
class Histogram:
    low: float
    high: float
    counts: list[int]
    kept_counts: list[int]
    extreme_count: int  # The values beyond `low` and `high`, which are counted in the outermost bins.

    def format_bound(self, value: float) -> str:
        """Return `value` with the decimal places that give the histogram's width three significant digits."""
        return f"{round(value, 2 - math.floor(math.log10(self.high - self.low))):z,g}"


def compute_display_range(values: np.ndarray) -> tuple[float, float]:
    """Return the range of the finite `values` without extreme ones, which would compress the rest into one bin."""
    finite = values[np.isfinite(values)].astype(np.float64)
    sample = np.sort(finite[:: max(1, len(finite) // SAMPLE_SIZE)])
    # In a score such as a count, almost all values can be equal. Then only the outermost ones are trimmed.
    for trimmed_count in (max(1, len(sample) // 100), 1):
        central = sample[trimmed_count:-trimmed_count]
        if len(central) and central[-1] > central[0]:
            margin = FENCE_FACTOR * (central[-1] - central[0])
            finite = finite[(finite >= central[0] - margin) & (finite <= central[-1] + margin)]
            break
    padding = 0 if finite.max() > finite.min() else max(0.5, abs(finite[0]) / 2)
    return float(finite.min() - padding), float(finite.max() + padding)


def compute_histogram(values: np.ndarray, kept_mask: np.ndarray) -> Histogram:
    low, high = compute_display_range(values)
    has_value = ~np.isnan(values)
    present = values[has_value].astype(np.float64)
    bins = ((present - low) / (high - low) * BIN_COUNT).clip(0, BIN_COUNT - 1).astype(np.int64)
    counts = np.bincount(bins, minlength=BIN_COUNT)
    kept_counts = np.bincount(bins, kept_mask[has_value], BIN_COUNT).astype(np.int64)
    return Histogram(low, high, counts.tolist(), kept_counts.tolist(), int(((present < low) | (present > high)).sum()))


def count_rows_by_class_and_reason(targets: Targets, reason_codes: np.ndarray) -> list[list[int]]:
    """Return, for each class, its row count for each of `REASONS`."""
    counts = [targets.count_rows_per_class(reason_codes == code) for code in range(len(REASONS))]
    return np.transpose(counts).tolist()


def compute_rank_correlations(scores: dict[str, np.ndarray]) -> dict[str, list[float | None]]:
    """Return Spearman's correlation of each pair of `scores`, with None where one of them is constant."""
    table = pd.DataFrame(scores).dropna(how="all")
    matrix = table.sample(min(len(table), SAMPLE_SIZE), random_state=0).corr("spearman")
    return {name: [None if np.isnan(value) else value for value in matrix[name]] for name in scores}
