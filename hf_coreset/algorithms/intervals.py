"""Estimate the difference between two sets of trainings, with an error that covers both test rows and seeds.

Outcomes have the shape (seeds, test rows), and their mean is the metric. Both sets are evaluated on the same rows, so
the rows are paired. Rows of one group, such as a patient's, count as one observation.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

CONFIDENCE_LEVEL = 0.95
# As in Bonett and Price (2012): without one added disagreement in each direction, a few rows that agree prove a tie.
PSEUDO_DISAGREEMENT_COUNT = 2
MAX_ROW_ERROR = 1  # In percentage points. Above this standard error, more seeds alone cannot narrow an interval.


@dataclass(frozen=True)
class Interval:
    """A difference in percentage points, and its 95% confidence interval. The field names are keys in compare.json."""

    points: float
    low: float
    high: float
    limited_by: str = "test rows"  # Or "seeds": more of these would narrow the interval.

    def __neg__(self) -> "Interval":
        return Interval(-self.points, -self.high, -self.low, self.limited_by)


@dataclass(frozen=True)
class Difference:
    """A difference in percentage points, and the components of its variance."""

    points: float
    row_variance: float
    group_count: int
    seed_variances: tuple[float, float]  # One for each set of trainings.
    seed_degrees_of_freedom: int

    @property
    def standard_error(self) -> float:
        return float(np.sqrt(self.row_variance + sum(self.seed_variances)))

    def compute_interval(self) -> Interval:
        """Return the t interval, with Satterthwaite's degrees of freedom."""
        row_variance = self.row_variance + PSEUDO_DISAGREEMENT_COUNT * (100 / self.group_count) ** 2
        variances = np.array([row_variance, *self.seed_variances])
        component_degrees = np.maximum(1, [self.group_count - 1, *[self.seed_degrees_of_freedom] * 2])
        degrees_of_freedom = variances.sum() ** 2 / (variances**2 / component_degrees).sum()
        half_width = stdtrit(degrees_of_freedom, (1 + CONFIDENCE_LEVEL) / 2) * np.sqrt(variances.sum())
        limited_by = "test rows" if row_variance > min(sum(self.seed_variances), MAX_ROW_ERROR**2) else "seeds"
        low, high = np.clip([self.points - half_width, self.points + half_width], -100, 100).tolist()
        return Interval(self.points, low, high, limited_by)


def estimate_difference(first: np.ndarray, second: np.ndarray, groups: np.ndarray) -> Difference:
    """Return `first` minus `second`. If `second` has one seed, assume that it has the seed variance of `first`."""
    _, groups = np.unique(groups, return_inverse=True)
    first = 100 * first
    second = 100 * second
    row_differences = first.mean(axis=0) - second.mean(axis=0)
    first_variance = _estimate_seed_variance(first, groups)
    second_variance = _estimate_seed_variance(second, groups) if len(second) > 1 else first_variance
    return Difference(
        points=float(row_differences.mean()),
        row_variance=_estimate_variance_of_mean(row_differences, groups),
        group_count=int(groups.max()) + 1,
        seed_variances=(first_variance / len(first), second_variance / len(second)),
        seed_degrees_of_freedom=len(first) - 1,
    )


def _estimate_variance_of_mean(values: np.ndarray, groups: np.ndarray) -> float:
    """Return the cluster-robust estimate, which equals the ordinary one if every row is a separate group."""
    group_sums = np.bincount(groups, values - values.mean())
    return float((group_sums**2).sum() / len(values) ** 2 * len(group_sums) / max(1, len(group_sums) - 1))


def _estimate_seed_variance(outcomes: np.ndarray, groups: np.ndarray) -> float:
    """Return the metric's variance between seeds, minus the sampling variance that the row variance already covers."""
    if len(outcomes) < 2:
        return 0
    residuals = outcomes - outcomes.mean(axis=0)
    sampling_variance = sum(_estimate_variance_of_mean(values, groups) for values in residuals) / (len(outcomes) - 1)
    return max(0, float(outcomes.mean(axis=1).var(ddof=1) - sampling_variance))
