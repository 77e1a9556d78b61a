"""The columns that a run adds to its dataset: scores, findings, decisions, original labels and soft labels."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import ClassLabel, Dataset, DatasetDict, Features, Value

from hf_coreset.data.decision_column import DECISION_COLUMN, FALLBACK_DECISION_COLUMN
from hf_coreset.data.score_columns import (
    attach_columns,
    compute_table_digest,
    encode_flags,
    find_unused_name,
    relabel_dataset,
    to_nullable_array,
)
from hf_coreset.data.soft_label_column import SOFT_LABEL_COLUMN, get_soft_label_feature
from hf_coreset.data.targets import Classes, read_labels
from hf_coreset.runs.score_table import ACTION_NAMES
from hf_coreset.runs.soft_labels import has_soft_labels, load_soft_labels
from hf_coreset.runs.state import RunState


def get_added_features(run: RunState) -> Features:
    """Return the types of the added columns, named without `--column-prefix`."""
    features: dict[str, Any] = dict.fromkeys(run.table.score_columns, Value("float32"))
    features |= dict.fromkeys(run.table.user_scores, Value("float64"))
    if run.manifest.is_audited:
        features["copy_group"] = Value("int64")
    if run.table.has_column("audit_flag"):  # A callback's run has a label-error check without an audit.
        features |= {"audit_flag": Value("string"), "label_quality": Value("float32")}
        features["suggested_label"] = get_class_feature(run.classes)
    if run.table.relabelled_mask.any():
        features[get_original_label_column(run)] = get_class_feature(run.classes)
    # The fallback column is always present, so that the source's own `decision` column is never read as the run's.
    if run.table.actions.any() or get_decision_column(run) == FALLBACK_DECISION_COLUMN:
        features[get_decision_column(run)] = Value("string")
    if has_soft_labels(run):
        features[get_soft_label_column(run)] = get_soft_label_feature(len(run.classes.names))
    return Features(features)


def build_added_columns(run: RunState, split: str) -> pa.Table:
    """Outside the training split, the soft label is one-hot, and every other column but `copy_group` is null."""
    columns = _build_scalar_columns(run, split)
    if has_soft_labels(run):
        soft_labels = load_soft_labels(run)
        if split != run.split:
            soft_labels = soft_labels.encode_labels(run.load_targets(split).single_labels)
        columns[get_soft_label_column(run)] = soft_labels.to_arrow()
    return _build_table(columns, get_added_features(run).arrow_schema, len(run.dataset.load_index(split)))


def create_column_reader(run: RunState, split: str) -> Callable[[np.ndarray, pa.Table], pa.Table]:
    """Return a function that gives the rows of `build_added_columns` for a batch's row indices and source values.

    It holds the dense soft labels of only one batch, and a split that was not audited needs no indexing pass.
    """
    schema = get_added_features(run).arrow_schema
    scalar_columns = _build_scalar_columns(run, split)
    soft_labels = load_soft_labels(run) if has_soft_labels(run) else None
    soft_label_column = get_soft_label_column(run)

    def read_columns(row_indices: np.ndarray, batch: pa.Table) -> pa.Table:
        columns = {name: values.take(row_indices) for name, values in scalar_columns.items()}
        if soft_labels and split == run.split:
            columns[soft_label_column] = soft_labels.to_arrow(row_indices)
        elif soft_labels:
            source = run.dataset.source
            cells = read_labels(batch.column, source.label_column or [])
            labels = run.classes.encode_labels(cells, source.label_feature).single_labels
            columns[soft_label_column] = soft_labels.encode_labels(labels).to_arrow()
        return _build_table(columns, schema, len(row_indices))

    return read_columns


def get_soft_label_column(run: RunState) -> str:
    """Return the name of the column of soft labels, without `--column-prefix`."""
    return find_unused_name(SOFT_LABEL_COLUMN, get_source_columns(run), [run.manifest.options.column_prefix or ""])


def get_original_label_column(run: RunState) -> str:
    column = run.manifest.source.label_column
    return f"original_{column if isinstance(column, str) else 'label'}"


def get_decision_column(run: RunState) -> str:
    """Return the name of the column of keep and drop decisions, without `--column-prefix`."""
    return DECISION_COLUMN if resolve_column_name(run, DECISION_COLUMN) == DECISION_COLUMN else FALLBACK_DECISION_COLUMN


def resolve_column_name(run: RunState, name: str) -> str:
    """Return a variant of `name` that no source column has, with or without `--column-prefix`."""
    return find_unused_name(name, get_source_columns(run), ["", run.manifest.options.column_prefix or ""])


def get_source_columns(run: RunState) -> set[str]:
    return set(run.manifest.source.columns or (() if run.dataset.is_missing else run.dataset.source.features))


def load_scored_splits(run: RunState) -> DatasetDict:
    """Return every split with the added columns. A streamed dataset has file names in place of its images."""
    splits = _load_streamed_splits(run) if run.provenance.is_streamed else run.dataset.source.to_datasets()
    label_column = run.manifest.source.label_column
    new_labels = run.table.get_integers("new_label")
    splits[run.split] = relabel_dataset(splits[run.split], run.classes, label_column, new_labels)
    prefix = run.manifest.options.column_prefix
    for name, dataset in splits.items():
        splits[name] = attach_columns(dataset, build_added_columns(run, str(name)), prefix, label_column)
    return splits


def match_input_type(dataset: Any, run: RunState, splits: DatasetDict) -> Dataset | DatasetDict:
    """Return only the training split if the caller passed a single `Dataset`."""
    return splits[run.split] if isinstance(dataset, Dataset) else splits


def _build_scalar_columns(run: RunState, split: str) -> dict[str, Any]:
    table = run.table
    columns = {"copy_group": to_nullable_array(run.load_duplicate_groups(split))} if run.manifest.is_audited else {}
    if split == run.split:
        scores = table.score_columns | table.user_scores
        columns |= {name: to_nullable_array(values) for name, values in scores.items()}
        columns["audit_flag"] = encode_flags(table.flags)
        columns["label_quality"] = to_nullable_array(table.label_quality)
        columns["suggested_label"] = encode_classes(run.classes, table.get_integers("suggested_label"))
        columns[get_original_label_column(run)] = encode_classes(run.classes, table.original_targets.single_labels)
        columns[get_decision_column(run)] = ACTION_NAMES.take(table.actions)
    return columns


def _build_table(columns: dict[str, Any], schema: pa.Schema, row_count: int) -> pa.Table:
    """Return the table with `schema`, in which a field that is missing from `columns` is null."""
    nulls = pa.nulls(row_count)
    return pa.table([columns.get(field.name, nulls).cast(field.type) for field in schema], schema=schema)


def _load_streamed_splits(run: RunState) -> DatasetDict:
    label_column = run.manifest.source.label_column
    splits = DatasetDict()
    for split in run.manifest.source.splits:
        index = run.dataset.artifacts.load_index(split)
        if not index:
            continue
        labels = {label_column: index.table["label"]} if isinstance(label_column, str) else {}
        if isinstance(label_column, list):
            labels = {name: pc.list_element(index.table["label"], offset) for offset, name in enumerate(label_column)}
        features = Features({"file": Value("string")} | {name: run.dataset.source.features[name] for name in labels})
        table = pa.table({"file": pa.array(index.display_paths, pa.string()), **labels}).cast(features.arrow_schema)
        splits[split] = Dataset(table, fingerprint=compute_table_digest(table))
    return splits


def get_class_feature(classes: Classes) -> Any:
    """Return the label column's type if that holds one class, and otherwise the type of a class name."""
    if classes.is_multi_label or classes.multi_hot or not classes.names or isinstance(classes.values[0], str):
        return Value("string")
    if classes.names != [str(value) for value in classes.values]:
        return ClassLabel(names=classes.names)
    return Value("bool" if isinstance(classes.values[0], bool) else "int64")


def encode_classes(classes: Classes, class_indices: np.ndarray) -> pa.Array:
    feature = get_class_feature(classes)
    has_text_values = all(isinstance(value, str) for value in classes.values)
    values = classes.names if feature == Value("string") and not has_text_values else classes.values
    return pa.array(values, feature.pa_type).take(to_nullable_array(class_indices))
