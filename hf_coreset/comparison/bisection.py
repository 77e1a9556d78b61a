"""The rule of `--keep auto`: which fractions are tried, in which order, and when one passes."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from hf_coreset.algorithms.intervals import Difference

# From 10% on, a fraction is at most a third larger than the previous one.
CANDIDATE_PERCENTAGES = (1, 2, 3, 4, 5, 6, 8, 10, 12, 15, 20, 25, 30, 35, 40, 45, 50, 60, 70, 80, 90)
CANDIDATE_FRACTIONS = tuple(percentage / 100 for percentage in CANDIDATE_PERCENTAGES)
# On new rows, the loss should stay within the tolerance plus SLACK_POINTS with a probability of 90%.
SLACK_POINTS = 0.5
ONE_SIDED_Z_90 = 1.28


def is_acceptable(loss: Difference, tolerance: float) -> bool:
    return loss.points <= tolerance and loss.points + ONE_SIDED_Z_90 * loss.standard_error <= tolerance + SLACK_POINTS


def find_smallest_fraction(
    fractions: Sequence[float], measure_loss: Callable[[float, int], Difference], tolerance: float, seed_count: int
) -> float | None:
    """Bisect `fractions` with one seed, then ascend until a fraction also passes with `seed_count` seeds.

    `measure_loss(fraction, seed_count)` returns the metric on all rows minus the metric on that fraction. It may be
    called twice with the same arguments, so it should cache its trainings. Return None if no fraction passes.
    """

    def is_passing(fraction: float, count: int = 1) -> bool:
        return is_acceptable(measure_loss(fraction, count), tolerance)

    remaining = fractions[bisect_left(fractions, True, key=is_passing) :]
    return next((fraction for fraction in remaining if is_passing(fraction) and is_passing(fraction, seed_count)), None)
