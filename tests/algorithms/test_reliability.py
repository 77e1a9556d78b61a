"""On simulated trainings, the estimates are close to the correlation between independent seeds."""

from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import spearmanr

from hf_coreset.algorithms.dynamics import FORWARD_FIELDS, Dynamics, create_empty_records
from hf_coreset.algorithms.reliability import describe_reliability, estimate_reliability
from hf_coreset.algorithms.scores import compute_scores

ROW_COUNT = 3000
DIFFICULTY = np.random.default_rng(100).normal(size=ROW_COUNT)


def simulate_training(seed, epochs=3, signal=1.5, snapshot_epochs=(1, 2, 3), skipped_fraction=0.0):
    """In each epoch, a row's margin is its fixed difficulty times `signal`, plus progress and independent noise."""
    rng = np.random.default_rng(seed)
    dynamics = Dynamics(Path(), seed)
    for epoch in range(1, epochs + 1):
        records = create_empty_records(ROW_COUNT, FORWARD_FIELDS + ("el2n",) * (epoch in snapshot_epochs))
        margin, clean_margin = signal * DIFFICULTY + 2 * epoch / epochs + rng.normal(size=(2, ROW_COUNT))
        records["margin"] = np.where(rng.random(ROW_COUNT) < skipped_fraction, np.nan, margin)
        records["probability"] = expit(records["margin"])
        if epoch in snapshot_epochs:
            records["el2n"] = expit(-clean_margin)
        dynamics.write_epoch(epoch, records)
    return dynamics


@pytest.mark.parametrize("run_count", [1, 3])
@pytest.mark.parametrize(
    "settings", [{}, {"signal": 0}, {"epochs": 10}, {"snapshot_epochs": [2]}, {"epochs": 6, "skipped_fraction": 0.2}]
)
def test_estimates_match_the_correlation_between_seeds(settings, run_count):
    runs = [simulate_training(seed, **settings) for seed in range(2 * run_count)]
    window = max(2, settings.get("epochs", 3) // 2)
    first, second = (compute_scores(half, ROW_COUNT, window) for half in (runs[:run_count], runs[run_count:]))
    estimates = estimate_reliability(runs[:run_count], window)
    assert estimates.keys() == first.keys() - {"predicted"}
    for name, estimate in estimates.items():
        measured = spearmanr(first[name], second[name], nan_policy="omit").statistic
        assert measured - 0.2 < estimate < measured + 0.08, name


def test_one_snapshot_alone_or_few_rows_give_no_estimate():
    dynamics = Dynamics(Path())
    records = create_empty_records(ROW_COUNT, ("el2n",))
    records["el2n"] = DIFFICULTY**2
    dynamics.write_epoch(1, records)
    assert estimate_reliability([dynamics], 2) == {}
    records["el2n"][10:] = np.nan
    for epoch in (1, 2):
        dynamics.write_epoch(epoch, records)
    assert estimate_reliability([dynamics], 2) == estimate_reliability([], 2) == {}


def test_description_gives_advice_only_for_noisy_scores():
    reliability = {"du": 0.214, "el2n": 0.8, "dual": 0.1}
    assert describe_reliability(reliability, ["du", "el2n"], "Advice.").endswith(
        "du 0.21, el2n 0.80. Mostly noise: du. Advice."
    )
    assert describe_reliability(reliability, ["el2n", "grand"], "Advice.").endswith("seed: el2n 0.80.")
    assert describe_reliability(reliability, ["grand"], "Advice.") is None
