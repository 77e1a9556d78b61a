"""Estimate from a run's own records how well each score would repeat under another seed.

A score's reliability is its Spearman correlation with the score of an equal run. `benchmarks/reliability.py` compares
the estimates with real seeds.
"""

__lazy_modules__ = ["scipy.stats"]

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import rankdata

from hf_coreset.algorithms.dynamics import SNAPSHOT_FIELDS
from hf_coreset.algorithms.scores import SCORES, RecordSource, compute_scores

MAX_ROW_COUNT = 5000
MIN_ROW_COUNT = 20
MAX_BIN_COUNT = 20
MIN_BIN_SIZE = 10
MAX_INDEPENDENT_SNAPSHOTS = 2  # The snapshots of one training share its seed, so they count as fewer samples.
MAX_SINGLE_RUN_RELIABILITY = 0.9  # One training cannot show the part of the noise that lasts through all its epochs.
NOISE_THRESHOLD = 0.5  # Below it, most of a score's variance depends on the seed.
SCORE_COMMAND_ADVICE = "Score with more --epochs or --runs."


@dataclass(frozen=True)
class _SampledRecords:
    run: RecordSource
    row_indices: np.ndarray

    def map_field(self, field: str) -> list[np.ndarray]:
        return [column[self.row_indices] for column in self.run.map_field(field)]


def estimate_reliability(
    runs: Sequence[RecordSource], window: int, requested: Sequence[str] | None = None
) -> dict[str, float]:
    """Return the reliability, from 0 to 1, of each column of `compute_scores` for the same arguments.

    A score is omitted if the records allow no estimate: with too few rows, or from one snapshot and nothing else.
    """
    row_indices = _sample_recorded_rows(runs[0]) if runs else np.empty(0, np.int64)
    if len(row_indices) < MIN_ROW_COUNT:
        return {}
    samples = [_SampledRecords(run, row_indices) for run in runs]
    scores_by_run = [compute_scores([sample], len(row_indices), window, requested) for sample in samples]
    estimates = {}
    for name in filter(SCORES.__contains__, scores_by_run[0]):
        estimate: float | None
        if len(runs) > 1:
            correlation = _correlate_ranks([scores[name] for scores in scores_by_run])
            estimate = _predict_mean_reliability(correlation, len(runs))
        else:
            estimate = _estimate_from_snapshots(name, samples[0])
        if estimate is None:
            estimate = _estimate_from_margins(scores_by_run[0][name], samples[0].map_field("margin"))
        if estimate is not None:
            estimates[name] = round(estimate if len(runs) > 1 else min(estimate, MAX_SINGLE_RUN_RELIABILITY), 3)
    return estimates


def describe_reliability(reliability: Mapping[str, float], names: Sequence[str], advice: str) -> str | None:
    """Return one line about the scores `names`, with `advice` if one of them is mostly noise."""
    values = {name: reliability[name] for name in names if name in reliability}
    if not values:
        return None
    estimates = ", ".join(f"{name} {value:.2f}" for name, value in values.items())
    line = f"Estimated rank correlation with another seed: {estimates}."
    if noisy_names := [name for name, value in values.items() if value < NOISE_THRESHOLD]:
        return f"{line} Mostly noise: {', '.join(noisy_names)}. {advice}"
    return line


def _sample_recorded_rows(run: RecordSource) -> np.ndarray:
    is_recorded = np.zeros(1, bool)
    for field in ("probability", *SNAPSHOT_FIELDS):
        for column in run.map_field(field)[:1]:
            is_recorded = is_recorded | ~np.isnan(column)
    return np.sort(np.random.default_rng(0).permutation(np.flatnonzero(is_recorded))[:MAX_ROW_COUNT])


def _estimate_from_snapshots(name: str, run: RecordSource) -> float | None:
    fields = SCORES[name].snapshot_fields
    snapshots = zip(*map(run.map_field, fields), strict=True)
    values = [SCORES[name].compute(dict(zip(fields, arrays, strict=True))) for arrays in snapshots]
    return _predict_mean_reliability(_correlate_ranks(values), MAX_INDEPENDENT_SNAPSHOTS) if len(values) > 1 else None


def _estimate_from_margins(values: np.ndarray, margins: list[np.ndarray]) -> float | None:
    """Estimate the reliability of any score from one training, by counting only what a row's difficulty explains.

    A score such as DU cannot be computed from half of a short training, but the mean margin can. The estimate is the
    fraction of the variance of the score's ranks that a step function of the mean margin explains, times the
    reliability of that function between the odd and the even epochs.
    """
    if len(margins) < 2:
        return None
    stacked = np.ma.masked_invalid(margins)
    difficulties = np.stack([part.mean(axis=0).filled(np.nan) for part in (stacked, stacked[::2], stacked[1::2])])
    is_complete = np.isfinite(values) & np.isfinite(difficulties).all(axis=0)
    row_count = int(is_complete.sum())
    if row_count < MIN_ROW_COUNT:
        return None
    ranks = rankdata(values[is_complete])
    if not ranks.var():
        return 0.0
    bin_count = min(MAX_BIN_COUNT, row_count // MIN_BIN_SIZE)
    difficulty_ranks = rankdata(difficulties[:, is_complete], "ordinal", axis=1)
    bins = ((difficulty_ranks - 1) * bin_count // row_count).astype(np.int64)
    bin_means = np.bincount(bins[0], ranks) / np.bincount(bins[0])
    fitted, odd_fitted, even_fitted = bin_means[bins]
    residual_fraction = (ranks - fitted).var() / ranks.var() * (row_count - 1) / (row_count - bin_count)
    split_half_correlation = _correlate_rows(np.stack([odd_fitted, even_fitted]))
    return max(0.0, 1 - float(residual_fraction)) * _predict_mean_reliability(split_half_correlation, 2)


def _correlate_ranks(samples: list[np.ndarray]) -> float:
    """Return the mean Spearman correlation between `samples`, on the rows that all of them have."""
    values = np.stack(samples)
    complete_values = values[:, np.isfinite(values).all(axis=0)]
    return _correlate_rows(rankdata(complete_values, axis=1))


def _correlate_rows(matrix: np.ndarray) -> float:
    """Return the mean correlation over all pairs of rows, but at least 0. A constant row has a correlation of 0."""
    with np.errstate(invalid="ignore", divide="ignore"):
        correlations = np.nan_to_num(np.corrcoef(matrix))
    pair_correlations = correlations[np.triu_indices(len(matrix), 1)]
    return max(0.0, float(pair_correlations.mean()))


def _predict_mean_reliability(correlation: float, sample_count: int) -> float:
    """Apply the Spearman-Brown formula to the mean of `sample_count` samples with the pairwise `correlation`."""
    return sample_count * correlation / (1 + (sample_count - 1) * correlation)
