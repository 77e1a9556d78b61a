from hf_coreset.algorithms.intervals import Interval
from hf_coreset.comparison.analysis import classify_difference, compute_payback
from hf_coreset.comparison.records import SubsetResult


def test_verdict_against_random_requires_several_seeds_and_interval_excluding_zero():
    intervals = [Interval(points, points - 1, points + 1) for points in (2, 0.5, -2)]
    verdicts = [classify_difference(interval, 3) for interval in intervals]
    assert verdicts == ["better than random", "no clear difference", "worse"]
    assert classify_difference(intervals[0], 1) == "no clear difference"


def test_payback_is_rounded_up():
    full = SubsetResult(subset="full", keep=1, rows=90, steps=90, seconds=90, metrics={})
    coreset = SubsetResult(subset="auto", keep=0.5, rows=45, steps=50, seconds=50, metrics={})
    assert compute_payback(100, full, coreset) == 3
