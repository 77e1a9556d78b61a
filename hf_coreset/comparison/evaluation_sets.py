"""Choose the evaluation rows, so that a verdict is based on rows that neither training nor the search has seen."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from hf_coreset.algorithms.sampling import sample_holdout
from hf_coreset.comparison.records import DEFAULT_SET, SEARCH_SET, UNSEEN_SET
from hf_coreset.console import logger
from hf_coreset.data.source import DatasetSource
from hf_coreset.data.split_names import infer_role, list_evaluation_splits, resolve_split
from hf_coreset.data.targets import Targets
from hf_coreset.errors import CoresetError, warn
from hf_coreset.formatting import format_count, format_list
from hf_coreset.options import HoldoutOptions
from hf_coreset.runs.state import RunState

HOLDOUT_FRACTION = 0.2
MAX_HOLDOUT_ROWS = 10_000


@dataclass(frozen=True, eq=False)
class EvaluationSet:
    """Rows of one split. The arrays have one entry for each of `row_indices`."""

    split: str
    name: str  # For messages, such as "test" or "held-out".
    targets: Targets  # Of the entire split.
    row_indices: np.ndarray
    group_ids: np.ndarray  # Equal for duplicates, similar images and rows with one --group-column value, in any split.
    duplicate_ids: np.ndarray  # Equal for duplicates only.
    is_novel: np.ndarray  # Whether the row has no duplicate in training. The primary metric uses only these rows.
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return format_count(int(self.is_novel.sum()), f"{self.name} row")

    @property
    def novel_group_ids(self) -> np.ndarray:
        return self.group_ids[self.is_novel]

    def filter_rows(self, mask_or_positions: np.ndarray) -> "EvaluationSet":
        names = ("row_indices", "group_ids", "duplicate_ids", "is_novel")
        return replace(self, **{name: getattr(self, name)[mask_or_positions] for name in names})


@dataclass(frozen=True)
class EvaluationPlan:
    """Every training is evaluated on all three sets, so that a search and a plain comparison can reuse trainings."""

    default: EvaluationSet  # For the verdict on a coreset that no search chose.
    search: EvaluationSet
    unseen: EvaluationSet  # For the verdict on a coreset that a search chose.
    is_held_out: bool = False  # Whether `default` was taken from the training split.

    @property
    def sets(self) -> dict[str, EvaluationSet]:
        """The non-empty sets by their stored keys. `search` or `unseen` is empty if too few rows were divided."""
        sets = {DEFAULT_SET: self.default, SEARCH_SET: self.search, UNSEEN_SET: self.unseen}
        return {key: evaluation_set for key, evaluation_set in sets.items() if evaluation_set.is_novel.any()}


def plan_evaluation(
    run: RunState, options: HoldoutOptions, get_readable_indices: Callable[[str], np.ndarray]
) -> EvaluationPlan:
    """Return the evaluation sets. `get_readable_indices(split)` returns the rows whose images can be decoded."""
    seed = run.manifest.options.seed
    is_trained_class = run.table.targets.count_rows_per_class(run.table.usable_mask) > 0
    targets = _load_split_targets(run, options.eval_split, is_trained_class)
    training, *splits = _build_split_sets(run, targets, options.group_column)
    training = training.filter_rows(run.table.usable_mask)
    candidates = []
    for split_set in splits:
        readable_indices = get_readable_indices(split_set.split)
        mask = _mask_testable_rows(split_set, is_trained_class, readable_indices, is_required=split_set is splits[0])
        is_novel = ~np.isin(split_set.duplicate_ids, training.duplicate_ids)
        if is_novel[mask].any():
            notes = check_group_overlap(run.dataset.source, split_set.split, options.group_column)
            candidates.append(replace(split_set, is_novel=is_novel, notes=notes).filter_rows(mask))

    default = next((candidate for candidate in candidates if options.eval_split in (None, candidate.split)), None)
    if default is None and options.eval_split:
        raise CoresetError(
            f"Expected --eval-split to have rows that are not in training, but every row of {options.eval_split!r} "
            "duplicates a training row. Omit --eval-split to hold out training rows instead."
        )
    if default is None:
        default = _hold_out_rows(training, options.group_column, seed)
        return EvaluationPlan(default, *_split_in_half(default, seed), is_held_out=True)
    test_sets = (candidate for candidate in candidates if infer_role(candidate.split) == "test")
    unseen = default if options.eval_split else next(test_sets, default)
    for candidate in candidates:
        if candidate is not unseen and infer_role(candidate.split) == "validation":
            search = candidate.filter_rows(~np.isin(candidate.duplicate_ids, unseen.duplicate_ids))
            if search.is_novel.any():
                return EvaluationPlan(default, search, unseen)
    return EvaluationPlan(default, *_split_in_half(unseen, seed))


def check_group_overlap(source: DatasetSource, split: str, group_column: str | None) -> tuple[str, ...]:
    """Warn if `split` and the training split have a value of `group_column` in common. Return the caption's notes."""
    if group_column is None:
        return ()
    values, training = (pc.unique(source.read_groups(name, group_column)).drop_null() for name in (split, source.split))
    common = [value for value in values.filter(pc.is_in(values, training)).to_pylist() if value]
    if not common:
        return ()
    note = f"The splits {source.split!r} and {split!r} share {format_count(len(common), 'value')} of {group_column!r}"
    warn(f"{note} ({format_list(common, 3)}), which inflates metrics on {split!r}. Split the dataset by that column.")
    return (f"{note}, which inflates the metrics of every model.",)


def merge_groups(groupings: Sequence[np.ndarray]) -> np.ndarray:
    """Return a group ID per row, equal for rows that any of `groupings` joins, transitively. The ID -1 joins none."""
    graph = csr_array((len(groupings[0]), len(groupings[0])), dtype=bool)
    for group_ids in groupings:  # Link each row to the first row of its group.
        row_indices = np.flatnonzero(group_ids != -1)
        _, first_positions, inverse = np.unique(group_ids[row_indices], return_index=True, return_inverse=True)
        edges = (row_indices, row_indices[first_positions][inverse])
        graph += csr_array((np.ones(len(row_indices), bool), edges), graph.shape)
    return connected_components(graph, directed=False)[1]


def _load_split_targets(run: RunState, eval_split: str | None, is_trained_class: np.ndarray) -> dict[str, Targets]:
    """Return the targets of the training split, then of each evaluation split with a class that occurs in training."""
    splits = list_evaluation_splits(run.dataset.source.splits)
    if eval_split is not None:
        splits = [resolve_split(run.dataset.source.splits, eval_split, "--eval-split"), *splits]
    loaded = {split: run.load_targets(split) for split in dict.fromkeys(splits) if split != run.split}
    testable = {split: targets for split, targets in loaded.items() if is_trained_class[targets.class_indices].any()}
    if eval_split is not None and eval_split not in testable:
        advice = f"Pass one of: {format_list(list(testable))}." if testable else "Omit it."
        raise CoresetError(
            "Expected --eval-split to be labelled with classes of the training split, and not to be that split, "
            f"but it is {eval_split!r}. {advice}"
        )
    return {run.split: run.table.targets} | testable


def _build_split_sets(run: RunState, targets: dict[str, Targets], group_column: str | None) -> list[EvaluationSet]:
    """Return a set of all rows for each split in `targets`. Identical files are duplicates even without an audit."""
    hashes = np.concatenate([run.dataset.load_index(split).hashes for split in targets])
    audit_duplicate_ids = np.concatenate([run.load_duplicate_groups(split) for split in targets])
    duplicate_ids = merge_groups([hashes.view(np.int64)[::2], audit_duplicate_ids])
    related_ids = [run.dataset.artifacts.load_related_groups(split, len(targets[split])) for split in targets]
    group_ids = merge_groups([duplicate_ids, np.concatenate(related_ids)])
    if group_column is not None:
        columns = [run.dataset.source.read_groups(split, group_column).combine_chunks() for split in targets]
        values = pa.concat_arrays(columns)
        values = pc.if_else(pc.equal(values, ""), None, values)
        group_ids = merge_groups([group_ids, values.dictionary_encode().indices.fill_null(-1).to_numpy()])
    boundaries = np.cumsum([len(labels) for labels in targets.values()])[:-1]
    parts = zip(targets.items(), np.split(group_ids, boundaries), np.split(duplicate_ids, boundaries), strict=True)
    return [
        EvaluationSet(split, split, labels, np.arange(len(labels)), groups, duplicates, np.ones(len(labels), bool))
        for (split, labels), groups, duplicates in parts
    ]


def _mask_testable_rows(
    split_set: EvaluationSet, is_trained_class: np.ndarray, readable_indices: np.ndarray, is_required: bool
) -> np.ndarray:
    """Return a mask of the readable rows whose classes occur in training. If `is_required`, half must be readable."""
    split = split_set.split
    is_labelled = split_set.targets.labelled_mask & ~split_set.targets.has_any_class(np.flatnonzero(~is_trained_class))
    if excluded_count := int((~is_labelled).sum()):
        logger.info(f"Excluded from {split!r}: {format_count(excluded_count, 'row')} without a training class.")
    unreadable = np.setdiff1d(split_set.row_indices[is_labelled], readable_indices).tolist()
    if is_required and len(unreadable) > is_labelled.sum() / 2:
        raise CoresetError(
            f"Expected most images of {split!r} to be readable, but {len(unreadable):,} of {is_labelled.sum():,} "
            "are not. Repair them, or pass another --eval-split."
        )
    if unreadable:
        count = format_count(len(unreadable), "unreadable row")
        logger.info(f"Excluded from {split!r}: {count} ({format_list(unreadable)}).")
    return is_labelled & np.isin(split_set.row_indices, readable_indices)


def _hold_out_rows(training: EvaluationSet, group_column: str | None, seed: int) -> EvaluationSet:
    row_count = min(MAX_HOLDOUT_ROWS, round(HOLDOUT_FRACTION * len(training.row_indices)))
    positions = sample_holdout(training.targets.strata[training.row_indices], training.group_ids, row_count, seed)
    if not len(positions):
        groups = format_count(len(np.unique(training.group_ids)), "group" if group_column else "distinct image")
        raise CoresetError(
            f"There is no labelled test split, and none of the {groups} can be held out without losing a class. "
            "Add a test split" + (", or pass another --group-column." if group_column else ".")
        )
    return replace(training.filter_rows(positions), name="held-out")


def _split_in_half(evaluation_set: EvaluationSet, seed: int) -> tuple[EvaluationSet, EvaluationSet]:
    """Return one half for the search and one for the verdict, with no group in both."""
    strata = evaluation_set.targets.strata[evaluation_set.row_indices]
    half_count = len(strata) // 2
    positions = sample_holdout(strata, evaluation_set.group_ids, half_count, seed)
    if len(positions) < half_count / 2:  # Most classes have a single group, so stratification is impossible.
        positions = sample_holdout(np.zeros_like(strata), evaluation_set.group_ids, half_count, seed)
    search_mask = np.isin(np.arange(len(strata)), positions)
    return evaluation_set.filter_rows(search_mask), evaluation_set.filter_rows(~search_mask)
