"""Load the results of all comparisons of a run, without those that its scores or decisions have outdated."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from hf_coreset.comparison.records import (
    FULL_SUBSET,
    RANDOM_SUBSET,
    SAME_STEPS_SUBSET,
    SOFT_LABELS_SUFFIX,
    Evidence,
    SubsetRecord,
    load_records,
)
from hf_coreset.errors import CoresetError
from hf_coreset.options import SelectionOptions
from hf_coreset.runs.state import RunState
from hf_coreset.selection.config import resolve_strategy
from hf_coreset.selection.run_scores import RunScores
from hf_coreset.storage import compute_digest

BASELINE_SUBSETS = (FULL_SUBSET, RANDOM_SUBSET, SAME_STEPS_SUBSET)


@dataclass(frozen=True)
class TrainingResult:
    subset: SubsetRecord
    seed: int
    steps: int
    seconds: float
    metrics: dict[str, float]  # The first is the primary metric.


@dataclass(frozen=True)
class SetupResults:
    """The current results of one `SetupRecord`."""

    key: str
    options: dict[str, Any]
    tested_on: str
    full_rows: int
    trainings: list[TrainingResult]


@dataclass(frozen=True)
class History:
    setups: list[SetupResults]  # Oldest first, and only those with a current coreset.
    outdated_count: int  # Of trainings.


def load_history(run: RunState) -> History:
    records = load_records(run)
    setups = []
    outdated_count = 0
    for setup_key, setup in records.setups.items():
        trainings = {}  # Selections with different options can have the same rows, and hence the same training.
        for subset in setup.subsets.values():
            if not _is_current(run, subset):
                outdated_count += len(subset.trials)
                continue
            for seed, trial_key in sorted(subset.trials.items()):
                if trial := records.trials.get(trial_key):
                    result = TrainingResult(
                        subset, seed, trial.steps, trial.seconds, trial.tests[setup.set_key].metrics
                    )
                    trainings[subset.subset, *get_rule_options(subset).items(), subset.keep, seed, trial_key] = result
        if any(training.subset.subset not in BASELINE_SUBSETS for training in trainings.values()):
            setups.append(
                SetupResults(setup_key, setup.options, setup.tested_on, setup.full_rows, [*trainings.values()])
            )
    return History(setups, outdated_count)


def convert_evidence(evidence: Evidence) -> SetupResults:
    """Return the trainings behind one verdict. A file of an earlier release has verdicts, but no `setups`."""
    trainings = []
    for result in evidence.results:
        subset = SubsetRecord(
            subset=result.subset.removesuffix(SOFT_LABELS_SUFFIX),
            keep=result.keep,
            rows=result.rows,
            soft_labels=result.soft_labels,
        )
        for index, values in enumerate(zip(*(metric.values for metric in result.metrics.values()), strict=True)):
            metrics = dict(zip(result.metrics, values, strict=True))
            seed = evidence.options.get("seed", 0) + index
            trainings.append(TrainingResult(subset, seed, result.steps, result.seconds, metrics))
    return SetupResults("", evidence.options, evidence.tested_on, evidence.full.rows, trainings)


def get_rule_options(subset: SubsetRecord) -> dict[str, Any]:
    """Return the options that distinguish the rule of `subset` from others of its name, at any size and seed."""
    choice = subset.choice
    if choice is None:
        return {}
    if subset.subset == RANDOM_SUBSET:
        return {"by": choice["by"]}
    defaults = SelectionOptions().get_values(SelectionOptions)
    names = sorted(choice.keys() - {"keep", "keep_rows", "seed", "strategy", "by"})
    options = {name: choice[name] for name in names if choice[name] != defaults.get(name)}
    return options | ({"keep": "clean"} if choice["keep"] == "clean" else {})


def compute_inputs_digest(run: RunState, choice: dict[str, Any] | None, soft_labels: bool) -> str:
    """Return a digest of the values in `run` that determine a subset. `choice` has the options that select it."""
    table = run.table
    parts: list[Any] = [table.compute_subset_digest(table.usable_mask)]
    if choice or soft_labels:
        parts += [table.actions, table.flags]
    if choice:
        scores = RunScores(run)
        _, columns = resolve_strategy(SelectionOptions(**choice), scores.get_numeric_columns())
        # A column of the dataset itself cannot change, and reading it would need the dataset.
        parts += [scores.read_column(name) for name in columns if name not in run.manifest.source.numeric_columns]
    return compute_digest(*parts)


def _is_current(run: RunState, subset: SubsetRecord) -> bool:
    with suppress(CoresetError):  # Its score has been removed.
        return subset.inputs_digest == compute_inputs_digest(run, subset.choice, subset.soft_labels)
    return False
