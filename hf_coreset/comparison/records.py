"""The content of `compare.json`: every finished training, what it was trained for, and the last verdicts."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict

from hf_coreset.algorithms.intervals import Interval
from hf_coreset.console import logger
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import format_command
from hf_coreset.options import CompareOptions, TargetOptions
from hf_coreset.runs.layout import COMPARISON_FILE
from hf_coreset.runs.migrations.version_1 import upgrade_comparison
from hf_coreset.runs.state import RunState
from hf_coreset.runs.store import RunStore
from hf_coreset.storage import compute_digest, wrap_read_errors

# Stored values of `SubsetResult.subset` and `SubsetResult.verdict`.
FULL_SUBSET = "full"
RANDOM_SUBSET = "random"
SAME_STEPS_SUBSET = "full, same steps"
SOFT_LABELS_SUFFIX = ", soft labels"
BETTER_THAN_RANDOM = "better than random"

# Stored keys of `TrialResult.tests`. They are also part of every training's key.
DEFAULT_SET = "usual"
SEARCH_SET = "search"
UNSEEN_SET = "unseen"

# The JSON key of each field whose name differs from it.
ALIASES = {"explicit_options": "given", "is_search_failed": "no_share_passed", "trials": "cells"}


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, validate_by_name=True, alias_generator=lambda name: ALIASES.get(name, name))

    def to_json(self) -> dict[str, Any]:
        """Return the fields that were set, as JSON values under their stored keys."""
        return self.model_dump(mode="json", by_alias=True, exclude_unset=True)


class Measurement(Record):
    """The performance of one model on one evaluation set."""

    metrics: dict[str, float]  # The first is the primary metric, on which verdicts are based.
    outcomes: str  # Each row's contribution to the primary metric, from `trials.encode_outcomes`.


class TrialResult(Record):
    """One finished training."""

    model_config = ConfigDict(extra="allow")  # Format versions 1 and 2 stored metrics as extra keys. Preserve them.
    seed: int
    steps: int
    seconds: float
    tests: dict[str, Measurement] = {}  # By evaluation set. Empty in format version 1.


class MetricSummary(Record):
    mean: float
    spread: float | None  # The standard deviation between seeds.
    values: list[float]


class SubsetResult(Record):
    """One row of the table. The fields from `choice` on are set only for a coreset."""

    subset: str
    keep: float
    rows: int
    steps: int
    seconds: float
    metrics: dict[str, MetricSummary]
    soft_labels: bool = False  # If so, `subset` ends with `SOFT_LABELS_SUFFIX`.
    loss: Interval | None = None  # All rows minus this subset. Messages show the negation.
    choice: dict[str, Any] | None = None  # The `SelectionOptions`.
    over_random: Interval | None = None
    over_same_steps: Interval | None = None
    soft_label_gain: Interval | None = None  # The random subset with soft labels minus that with hard labels.
    verdict: str | None = None  # Against the random baseline.
    payback: int | None = None
    bytes_saved: int | None = None

    @property
    def percentage(self) -> float:
        """The mean of the primary metric, in percent."""
        return 100 * next(iter(self.metrics.values())).mean


class Evidence(Record):
    """The results of one comparison for one coreset."""

    options: dict[str, Any]  # Resolved, without local paths.
    explicit_options: dict[str, Any]  # Those that a command needs to repeat the comparison.
    tested_on: str
    results: list[SubsetResult]  # All rows, the coreset, then the other baselines.
    kept_rows: int  # In the run itself. The trainings had fewer if rows were held out.
    usable_rows: int
    notes: list[str] = []
    is_search_failed: bool = False

    @property
    def full(self) -> SubsetResult:
        return self.results[0]

    @property
    def coreset(self) -> SubsetResult:
        return self.results[1]

    @property
    def tolerance(self) -> float:
        return self.options.get("tolerance", TargetOptions().tolerance)  # Format version 1 had no tolerance.

    @property
    def is_within_tolerance(self) -> bool:
        return round(self.full.percentage - self.coreset.percentage, 6) <= self.tolerance

    def find_baseline(self, subset: str) -> SubsetResult | None:
        """Return the baseline `subset` with the same kind of labels as the coreset."""
        return self.find_result(add_label_suffix(subset, self.coreset.soft_labels))

    def find_result(self, subset: str) -> SubsetResult | None:
        return next((result for result in self.results[2:] if result.subset == subset), None)


class SubsetRecord(Record):
    """The finished trainings of one subset."""

    subset: str  # Without `SOFT_LABELS_SUFFIX`.
    keep: float
    rows: int
    soft_labels: bool
    choice: dict[str, Any] | None = None  # The `SelectionOptions` of `Subset.coreset`.
    inputs_digest: str = ""  # From `history.compute_inputs_digest`. The record is outdated once that changes.
    data_digest: str = ""  # Of the coreset's rows and the soft labels. Seeds accumulate while it stays the same.
    trials: dict[int, str] = {}  # `TrainingJob.key` by seed.


class SetupRecord(Record):
    """Subsets whose results are comparable, because they have the same target, budget and test rows."""

    options: dict[str, Any]  # Those of the target, without local paths.
    tested_on: str
    set_key: str
    full_rows: int
    subsets: dict[str, SubsetRecord]


class Records(Record):
    options: dict[str, Any] | None = None
    tested_on: str | None = None
    results: list[SubsetResult] | None = None
    sentence: str | None = None
    verdicts: dict[str, Evidence] = {}  # By `compute_verdict_key`.
    searched: list[str] = []  # The `Coreset.options_key` of each coreset that `--keep auto` chose.
    last_search: dict[str, Any] = {}  # The options of the last `compare --keep auto`, for `select`.
    setups: dict[str, SetupRecord] = {}  # By `Experiment.compute_setup_key`.
    trials: dict[str, TrialResult] = {}  # By `TrainingJob.key`.


def add_label_suffix(subset: str, soft_labels: bool) -> str:
    return subset + SOFT_LABELS_SUFFIX if soft_labels else subset


def is_converged_probe(options: dict[str, Any]) -> bool:
    """Return whether the recorded `options` are those of a solved probe. Earlier releases trained it for `epochs`."""
    return bool(options.get("probe")) and options.get("epochs") is None


def load_records(run: RunState, *, collective: bool = False) -> Records:
    """Return the run's records, and raise `CoresetError` if the file is corrupt. `collective` is as in `RunStore`."""
    store = RunStore.from_state(run, collective=collective)
    return _parse_records(run, store.read_json(COMPARISON_FILE, _format_advice(run)))


def update_records(run: RunState, get_changes: Callable[[Records], dict[str, Any]]) -> Records:
    """Atomically set the fields that `get_changes(current records)` returns. A corrupt file is rebuilt."""

    def apply_changes(content: Any) -> dict[str, Any]:
        try:
            records = _parse_records(run, content)
        except CoresetError:
            logger.info(f"{run.directory / COMPARISON_FILE} is corrupt, so it is rebuilt and its trainings repeated.")
            records = _parse_records(run, None)
        return records.model_copy(update=get_changes(records)).to_json()

    return Records.model_validate(RunStore.from_state(run, collective=True).update_json(COMPARISON_FILE, apply_changes))


def compute_verdict_key(run: RunState, mask: np.ndarray) -> str:
    """Return a digest of the rows and labels of the coreset `mask`, and of the usable rows that it is compared with."""
    return compute_digest(run.table.compute_subset_digest(mask), run.table.compute_subset_digest(run.table.usable_mask))


def load_evidence(run: RunState, name: str | None) -> Evidence | None:
    """Return the last comparison of exactly the rows and labels of the coreset `name`, or None if there is none."""
    mask = run.get_coreset_mask(name)
    return None if mask is None else load_records(run).verdicts.get(compute_verdict_key(run, mask))


def strip_local_paths(options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` with each local model or dataset reduced to its base name, because verdicts are published."""
    names = [name for name in ("model", "target_model", "ood_dataset") if options.get(name)]
    paths = {name: Path(options[name]).expanduser() for name in names}
    return options | {name: path.resolve().name for name, path in paths.items() if path.is_absolute() or path.exists()}


def _format_advice(run: RunState) -> str:
    return f"Run `{format_command('compare', run.directory)}` to rebuild it, or delete it."


def _parse_records(run: RunState, content: Any) -> Records:
    with wrap_read_errors(run.directory / COMPARISON_FILE, _format_advice(run)):
        records = Records.model_validate({"verdicts": {}, "cells": {}} if content is None else content)
        if not records.results or "verdicts" in content:
            return records
        options = records.options or {}  # The file has format version 1, so derive its verdicts.
        defaults = CompareOptions().get_values(CompareOptions) | run.manifest.options.get_values(CompareOptions)
        shared_evidence = {
            "options": strip_local_paths(options),
            "given": strip_local_paths({name: value for name, value in options.items() if value != defaults.get(name)}),
            "tested_on": str(records.tested_on),
            "usable_rows": int(run.table.usable_mask.sum()),
        }
        coresets = []  # Those whose rows and labels are unchanged since format version 1 selected them.
        for name, coreset in run.manifest.coresets.items():
            mask = run.get_coreset_mask(name)
            if mask is not None and coreset.format_version == 1 and not run.table.relabelled_mask.any():
                coresets.append(coreset.model_dump(mode="json") | {"verdict_key": compute_verdict_key(run, mask)})
        return Records.model_validate(upgrade_comparison(content, coresets, shared_evidence))
