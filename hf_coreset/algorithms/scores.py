"""The score registry. Scores are pure functions of the recorded training dynamics.

To add a score, add a `ScoreDefinition` to `_DEFINITIONS`. Options, recording, selection and reports read the registry.
"""

# `--help` reads the registry.
__lazy_modules__ = ["numpy"]

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any, Protocol

import numpy as np

type Array = np.ndarray  # For dataclass fields, whose annotations would otherwise import NumPy.
CHUNK_VALUE_COUNT = 2**17  # Rows times epochs in one chunk: small enough to stay in the CPU cache.
PRIORITY = "auto_priority"  # Not in the registry: `gradient_matching` computes it from features and the other scores.


class RecordSource(Protocol):
    """The records of one training run, such as a `Dynamics`."""

    def map_field(self, field: str) -> list[np.ndarray]: ...


@dataclass
class History:
    """Per-epoch records of rows that were all recorded equally often. Arrays have shape (recorded epochs, rows)."""

    probability: Array  # Of the row's label.
    margin: Array  # The label's logit minus the largest other logit.
    window: int
    epoch_count: int  # Of the training, including the epochs that did not record these rows.

    @cached_property
    def window_statistics(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the sample standard deviation of `probability` in every sliding window."""
        record_count = len(self.probability)
        width = min(self.window, record_count)
        offsets = np.arange(record_count) - np.arange(record_count - width + 1)[:, None]
        averaging_matrix = ((offsets >= 0) & (offsets < width)) / width
        centered = self.probability - self.probability[-1]  # Centering keeps a constant history free of rounding error.
        mean = averaging_matrix @ centered
        variance = np.maximum(averaging_matrix @ centered**2 - mean**2, 0)
        return mean + self.probability[-1], np.sqrt(variance * (width / (width - 1) if width > 1 else np.nan))


@dataclass(frozen=True)
class ScoreDefinition:
    """One score column.

    Attributes:
        name: The column name, which is also the value for `--scores` and `--by`.
        description: A short definition for reports.
        compute: Returns one value per row for one training run. It receives a `History`, or, if `snapshot_fields` is
            set, the result of `average_snapshots`.
        snapshot_fields: The fields that the score needs from an eval-mode snapshot pass: "el2n" or "grand".
        included_with: A score that needs the same records, and whose request also adds this column. If None,
            `--scores` accepts `name` itself.
        low_is_hard: Whether low values, and not high values, mark hard rows.
    """

    name: str
    description: str
    compute: Callable[[Any], Array]
    snapshot_fields: tuple[str, ...] = ()
    included_with: str | None = None
    low_is_hard: bool = False


def compute_dynamic_uncertainty(history: History) -> np.ndarray:
    _, deviation = history.window_statistics
    return deviation[: max(1, len(deviation) - 1)].mean(axis=0)  # He et al. (2024) omit the last window.


def compute_confidence(history: History) -> np.ndarray:
    return history.probability.mean(axis=0)


def compute_variability(history: History) -> np.ndarray:
    return history.probability.std(axis=0)


def count_forgetting_events(history: History) -> np.ndarray:
    is_correct = history.margin > 0
    return np.where(is_correct.any(axis=0), (is_correct[:-1] & ~is_correct[1:]).sum(axis=0), history.epoch_count)


def compute_mean_margin(history: History) -> np.ndarray:
    return history.margin.mean(axis=0, dtype=np.float64)


def compute_dual(history: History) -> np.ndarray:
    mean, deviation = history.window_statistics
    return ((1 - mean) * deviation).mean(axis=0)


_DEFINITIONS = (
    ScoreDefinition("du", "Dynamic uncertainty: mean deviation of confidence per window", compute_dynamic_uncertainty),
    ScoreDefinition("el2n", "L2 norm of the prediction error", itemgetter("el2n"), snapshot_fields=("el2n",)),
    ScoreDefinition("grand", "L2 norm of the loss gradient", itemgetter("grand"), snapshot_fields=("grand",)),
    ScoreDefinition("confidence", "Mean label probability", compute_confidence, included_with="du", low_is_hard=True),
    ScoreDefinition("variability", "Deviation of the label probability", compute_variability, included_with="du"),
    ScoreDefinition("forgetting", "Number of correct-to-incorrect flips", count_forgetting_events, included_with="du"),
    ScoreDefinition("aum", "Area under the margin", compute_mean_margin, included_with="du", low_is_hard=True),
    ScoreDefinition("dual", "Dynamic uncertainty weighted by difficulty", compute_dual, included_with="du"),
)
SCORES = {definition.name: definition for definition in _DEFINITIONS}
# All score columns in column order. The view is live, so do not copy it at import time.
SCORE_NAMES = ChainMap[str, Any]({PRIORITY: None}, SCORES).keys()


def list_requestable_scores() -> list[str]:
    """Return the names that `--scores` accepts."""
    return [name for name, score in SCORES.items() if not score.included_with]


def get_score_columns(requested: Sequence[str]) -> list[str]:
    """Return the `requested` scores and those that are included with them, in column order."""
    return [name for name, score in SCORES.items() if (score.included_with or name) in requested]


def get_history_scores(requested: Sequence[str]) -> tuple[str, ...]:
    """Return the `requested` scores that need a record of every epoch."""
    return tuple(name for name in requested if not SCORES[name].snapshot_fields)


def get_snapshot_fields(requested: Sequence[str]) -> tuple[str, ...]:
    """Return the fields that the `requested` scores need from an eval-mode snapshot pass, sorted by name."""
    return tuple(sorted({field for name in get_score_columns(requested) for field in SCORES[name].snapshot_fields}))


def compute_hardness(name: str, values: np.ndarray) -> np.ndarray:
    """Return the `values` of the column `name`, negated if necessary so that high values mark hard rows."""
    return -values if name in SCORES and SCORES[name].low_is_hard else values


def compute_scores(
    runs: Sequence[RecordSource], row_count: int, window: int, requested: Sequence[str] | None = None
) -> dict[str, np.ndarray]:
    """Return the columns of the `requested` scores (default: all) as float32 means over `runs`.

    A score is omitted if its records are missing. History scores come with `predicted`, the most frequent prediction.
    """
    names = get_score_columns(list_requestable_scores() if requested is None else requested)
    columns = {}
    for name in names:
        fields = SCORES[name].snapshot_fields
        snapshots_by_run = [{field: run.map_field(field) for field in fields} for run in runs]
        if fields and all(snapshots_by_run[0].values()):
            values = [SCORES[name].compute(average_snapshots(snapshots)) for snapshots in snapshots_by_run]
            columns[name] = _average_runs(values)
    epoch_count = len(runs[0].map_field("probability"))
    if epoch_count > window:
        history_names = get_history_scores(names)
        columns |= {name: np.empty(row_count, np.float32) for name in history_names}
        columns["predicted"] = np.empty(row_count, np.int32)
        records = [(run.map_field("probability"), run.map_field("margin")) for run in runs]
        predicted = _collect_field(runs, "predicted")
        chunk_size = max(1024, CHUNK_VALUE_COUNT // epoch_count)
        for chunk in (slice(start, start + chunk_size) for start in range(0, row_count, chunk_size)):
            run_scores = [
                score_history(_stack_chunk(probability, chunk), _stack_chunk(margin, chunk), window, history_names)
                for probability, margin in records
            ]
            for name in history_names:
                columns[name][chunk] = _average_runs([scores[name] for scores in run_scores])
            columns["predicted"][chunk] = find_majority_classes(_stack_chunk(predicted, chunk))
    return {name: columns[name] for name in (*names, "predicted") if name in columns}


def average_snapshots(snapshots: Mapping[str, Sequence[np.ndarray]]) -> dict[str, np.ndarray]:
    """Return each field's geometric mean over its snapshots, of which each is an array with one value per row.

    EL2N and GraNd shrink during training, so the first and noisiest snapshot would dominate an arithmetic mean.
    """
    return {
        field: np.prod(np.power(arrays, 1 / len(arrays), dtype=np.float64), axis=0)
        for field, arrays in snapshots.items()
    }


def score_history(
    probability: np.ndarray, margin: np.ndarray, window: int, names: Sequence[str] | None = None
) -> dict[str, np.ndarray]:
    """Return the history scores `names` (default: all) of arrays with shape (epochs, rows).

    NaN in `probability` marks an epoch that did not record the row. Each row is scored on its other epochs.
    """
    epoch_count, row_count = probability.shape
    is_recorded = ~np.isnan(probability)
    record_counts = is_recorded.sum(axis=0)
    scores = {name: np.full(row_count, np.nan) for name in names or get_history_scores(list(SCORES))}
    for record_count in np.unique(record_counts[record_counts > 0]):
        row_mask = record_counts == record_count
        records = [probability, margin]
        if record_count < epoch_count or not row_mask.all():
            records = [array.T[row_mask][is_recorded.T[row_mask]].reshape(-1, record_count).T for array in records]
        history = History(records[0].astype(np.float64), records[1], window, epoch_count)
        for name, values in scores.items():
            values[row_mask] = SCORES[name].compute(history)
    return scores


def find_majority_classes(predicted: np.ndarray) -> np.ndarray:
    """Return each row's most frequent class in `predicted` (epochs, rows): the lowest on a tie, -1 if all are -1."""
    from scipy.stats import mode  # A top-level import would double the duration of `select`.

    # Replace each -1 with a large sentinel that is unique to its epoch, so that it never is the mode.
    sentinels = np.iinfo(np.int32).max - np.arange(len(predicted), dtype=np.int32)[:, None]
    return np.where((predicted < 0).all(axis=0), -1, mode(np.where(predicted < 0, sentinels, predicted)).mode)


def _collect_field(runs: Sequence[RecordSource], field: str) -> list[np.ndarray]:
    return [column for run in runs for column in run.map_field(field)]


def _stack_chunk(columns: list[np.ndarray], chunk: slice) -> np.ndarray:
    return np.stack([column[chunk] for column in columns])


def _average_runs(values: list[np.ndarray]) -> np.ndarray:
    """Return the float32 mean of `values`, ignoring NaN."""
    if len(values) == 1:
        return values[0].astype(np.float32)
    return np.ma.masked_invalid(values).mean(axis=0, dtype=np.float64).filled(np.nan).astype(np.float32)
