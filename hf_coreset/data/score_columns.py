"""Attach scores and audit findings to a dataset as columns, and read them back."""

from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, DatasetDict, Features, concatenate_datasets
from datasets.info import SupervisedKeysData

from hf_coreset.algorithms.flags import Flag
from hf_coreset.algorithms.scores import PRIORITY, SCORE_NAMES
from hf_coreset.data.columns import LabelColumn, find_label_column, is_numeric, read_column
from hf_coreset.data.decision_column import read_actions
from hf_coreset.data.split_names import has_word, resolve_split
from hf_coreset.data.targets import UNLABELLED, Classes, Targets, infer_classes, read_labels
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import format_list
from hf_coreset.storage import compute_digest

AUDIT_COLUMNS = ("copy_group", "audit_flag", "label_quality", "suggested_label")
UNAMBIGUOUS_NAMES = {"el2n", PRIORITY, "audit_flag", "copy_group"}  # No ordinary column name ends in these.
PREDICATE_WORDS = {"is", "has", "was"}  # These begin the name of a property, such as `is_grand`.
FLAG_NAMES = pa.array([None if flag is Flag.NONE else flag.name.lower() for flag in Flag], pa.string())


def check_columns_available(column_names: Collection[str], names: Iterable[str], prefix: str | None) -> None:
    """Raise `CoresetError` if any of `names`, after `prefix`, is already one of `column_names`."""
    if conflicts := [column for name in names if (column := (prefix or "") + name) in column_names]:
        raise CoresetError(
            f"The dataset already has the column{'s' * (len(conflicts) > 1)} {format_list(conflicts)}, which scores "
            "would overwrite. Pass --column-prefix (column_prefix= in Python), for example new_."
        )


def find_unused_name(name: str, column_names: Collection[str], prefixes: Collection[str]) -> str:
    """Prepend `coreset_` to `name` until it is not one of `column_names` after any of `prefixes`."""
    while any(prefix + name in column_names for prefix in prefixes):
        name = f"coreset_{name}"
    return name


def to_nullable_array(values: np.ndarray) -> pa.Array:
    """Convert `values` to Arrow, with null for a NaN score or a negative class index."""
    return pa.array(values, mask=np.isnan(values) if values.dtype.kind == "f" else values < 0)


def to_float_array(column: pa.ChunkedArray) -> np.ndarray:
    """Convert `column` to NumPy floats, with NaN for null."""
    return (column if column.type == pa.float32() else column.cast(pa.float64(), safe=False)).to_numpy()


def encode_flags(flags: np.ndarray) -> pa.Array:
    return FLAG_NAMES.take(flags)


def decode_flags(column: pa.ChunkedArray) -> np.ndarray:
    return pc.index_in(column.cast(pa.string()), FLAG_NAMES).fill_null(Flag.NONE).to_numpy().astype(np.int8)


def attach_columns(dataset: Dataset, table: pa.Table, prefix: str | None, label_column: LabelColumn | None) -> Dataset:
    """Return `dataset` with the columns of `table`, and with `label_column` recorded in its `supervised_keys`.

    The schema metadata of `table` may declare the features of its columns, as `datasets` does.
    """
    check_columns_available(dataset.column_names, table.column_names, prefix)
    new_columns = Dataset(table, fingerprint=compute_table_digest(table))
    if prefix:
        new_columns = new_columns.rename_columns({name: prefix + name for name in table.column_names})
    info = dataset.info.copy()
    info.features = None
    label_key = ",".join(label_column) if isinstance(label_column, list) else label_column
    info.supervised_keys = SupervisedKeysData(output=label_key) if label_key else None
    # Clear the format, or flattening a shuffled dataset would write the output of its transform into the table.
    return concatenate_datasets([dataset.with_format(None), new_columns], info=info, split=dataset.split, axis=1)


def attach_to_splits(
    splits: DatasetDict, tables: Mapping[str, pa.Table], prefix: str | None, label_column: LabelColumn | None
) -> DatasetDict:
    """Attach each split's entry in `tables`. Other splits get null columns, because splits need equal features."""
    schema = next(iter(tables.values())).schema
    null_tables = {str(name): build_null_table(schema, len(splits[name])) for name in splits if name not in tables}
    tables = {**tables, **null_tables}
    return DatasetDict({name: attach_columns(splits[name], tables[str(name)], prefix, label_column) for name in splits})


def relabel_dataset(dataset: Dataset, classes: Classes, column: LabelColumn | None, new_labels: np.ndarray) -> Dataset:
    """Return `dataset` with `new_labels` in its label `column`. A row whose new label is -1 is unchanged."""
    if not (new_labels >= 0).any():
        return dataset
    names = column if isinstance(column, list) else [str(column)]
    features = Features({name: dataset.features[name] for name in names})
    labels = pa.table([read_column(dataset, name) for name in names], schema=features.arrow_schema)
    labels = relabel_table(labels, classes, column, features, new_labels)
    return attach_columns(dataset.remove_columns(names), labels, None, column).select_columns(dataset.column_names)


def relabel_table(
    table: pa.Table, classes: Classes, column: LabelColumn | None, features: Features, new_labels: np.ndarray
) -> pa.Table:
    """Return `table` with `new_labels` in its label `column`. A row whose new label is -1 is unchanged."""
    if not (new_labels >= 0).any():
        return table
    if isinstance(column, list):  # One indicator column for each class.
        cells: dict[str, Any] = {name: (new_labels == index).astype(np.int8) for index, name in enumerate(column)}
    else:
        cells = {str(column): [classes.to_cell(max(label, 0), features[column]) for label in new_labels.tolist()]}
    for name, values in cells.items():
        updated = pc.if_else(new_labels >= 0, pa.array(values).cast(table[name].type), table[name])
        table = table.set_column(table.column_names.index(name), table.field(name), updated)
    return table


def build_null_table(schema: pa.Schema, row_count: int) -> pa.Table:
    return pa.table([pa.nulls(row_count, field.type) for field in schema], schema=schema)


def compute_table_digest(table: pa.Table) -> str:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return compute_digest(np.frombuffer(sink.getvalue(), np.uint8))


def list_numeric_columns(schema: pa.Schema) -> list[str]:
    return [field.name for field in schema if is_numeric(field.type)]


class ScoredDataset:
    """The scores, audit findings and labels in the columns of a dataset, without the run that produced them.

    If `split`, `prefix` or `label_column` is None, it is detected.
    """

    def __init__(
        self, scored: Dataset | DatasetDict, split: str | None, prefix: str | None, label_column: str | None
    ) -> None:
        if not isinstance(scored, Dataset | DatasetDict):
            raise CoresetError(f"Expected a scored Dataset or DatasetDict, found {type(scored).__name__}.")
        splits = scored if isinstance(scored, DatasetDict) else {split or "train": scored}
        first_split = next(iter(splits.values()))
        self.prefix = _detect_prefix(first_split) if prefix is None else prefix
        # Under a mistyped prefix, unprefixed scores would still be read, but not their audit flags.
        has_prefixed_column = any(self.prefix + name in first_split.features for name in (*SCORE_NAMES, *AUDIT_COLUMNS))
        if prefix and "audit_flag" in first_split.features and not has_prefixed_column:
            raise CoresetError(f"No score column starts with column_prefix={prefix!r}. Leave it out, or correct it.")
        scored_splits = [name for name, dataset in splits.items() if self._has_scores(dataset)]
        self.split = resolve_split(splits if split else scored_splits or splits, split)
        self.dataset: Dataset = splits[self.split]
        self._read = partial(read_column, self.dataset)
        self.label_column = label_column and find_label_column(self.dataset.features, self._read, label_column)

    def __len__(self) -> int:
        return len(self.dataset)

    def get_numeric_columns(self) -> list[str]:
        """Return the numeric columns that are not all null. Scores come first, without their prefix."""
        table = self.dataset.data
        columns = [name for name in list_numeric_columns(table.schema) if table.column(name).null_count < len(table)]
        scores = [name for name in (*SCORE_NAMES, "label_quality") if self.prefix + name in columns]
        return scores + [name for name in columns if name not in scores]

    def read_column(self, name: str) -> np.ndarray:
        """Return the column `name` as floats. For a score or an audit column, the prefixed one takes precedence."""
        is_prefixed = name in (*SCORE_NAMES, *AUDIT_COLUMNS) and self.prefix + name in self.dataset.column_names
        return to_float_array(self._read(self.prefix + name if is_prefixed else name))

    def get_targets(self) -> Targets:
        """Return the labels. Only an audited dataset may have none."""
        column = self.label_column or self._detect_label_column()
        if not column:
            if self.prefix + "audit_flag" not in self.dataset.column_names:
                choices = format_list(self.dataset.column_names)
                raise CoresetError(f"Found no label among {choices}. Pass label_column=.")
            return Targets.from_labels(Classes(), np.full(len(self), UNLABELLED))
        labels = read_labels(self._read, column)
        feature = self.dataset.features[column] if isinstance(column, str) else None
        return infer_classes(labels, feature, column).encode_labels(labels, feature)

    def get_flags(self) -> np.ndarray | None:
        name = self.prefix + "audit_flag"
        return decode_flags(self._read(name)) if name in self.dataset.column_names else None

    def get_actions(self) -> np.ndarray:
        return read_actions(self.dataset.column_names, self._read, self.prefix, len(self))

    def get_usable_mask(self) -> None:
        """Return None: without a run, the usable rows are those whose scores are not null."""

    def get_previous_coreset_mask(self) -> None:
        """Return None: only a run records the coreset of the run that it extends."""

    def get_new_candidate_mask(self) -> np.ndarray:
        return np.zeros(len(self), bool)

    def _detect_label_column(self) -> LabelColumn | None:
        """Return the label column that scoring recorded, if it still exists, or else the detected one."""
        features = self.dataset.features.copy()
        recorded = getattr(self.dataset.info.supervised_keys, "output", None) or ""
        exists = recorded in features or set(recorded.split(",")) <= set(features)
        for name in (*SCORE_NAMES, *AUDIT_COLUMNS):
            features.pop(self.prefix + name, None)
        try:
            return find_label_column(features, self._read, recorded if exists else None)
        except CoresetError as error:
            raise CoresetError(str(error).replace("--label-column", "label_column=")) from None

    def _has_scores(self, dataset: Dataset) -> bool:
        columns = [self.prefix + name for name in SCORE_NAMES if self.prefix + name in dataset.column_names]
        return any(read_column(dataset, name).null_count < len(dataset) for name in columns)


def _detect_prefix(dataset: Dataset) -> str:
    """Return the prefix with the most score and audit columns, so that a user's `confidence` is not read as a score."""
    names_by_prefix: dict[str, set[str]] = {}
    for column in dataset.column_names:
        for name in (*SCORE_NAMES, *AUDIT_COLUMNS):
            if column.endswith(name):
                names_by_prefix.setdefault(column.removesuffix(name), set()).add(name)
    counts = {key: len(names) for key, names in names_by_prefix.items() if _is_score_prefix(dataset, key, names)}
    best = [prefix for prefix, count in counts.items() if count == max(counts.values())]
    if len(best) > 1 and max(counts.values()) > 1:
        raise CoresetError(f"Found scores under the prefixes {best}. Pass column_prefix= with one of them.")
    return best[0] if len(best) == 1 else ""


def _is_score_prefix(dataset: Dataset, prefix: str, names: set[str]) -> bool:
    """Return whether the columns `prefix + name` are scores, unlike `urdu`, `is_grand` or `model_confidence`."""
    if not prefix or names & UNAMBIGUOUS_NAMES:
        return True
    if len(names) > 1:  # The other history scores are always written together with `du`.
        return bool(names & {"du", "grand"})
    (name,) = names
    is_separate_word = not prefix[-1].isalnum()
    is_plausible = (name == "grand" or (name == "du" and is_separate_word)) and not has_word(prefix, PREDICATE_WORDS)
    column = dataset.data.column(prefix + name)
    if not is_plausible or column.type != pa.float32():
        return False
    values = column.drop_null().to_numpy()  # Scores are continuous, or all null in a split that was not scored.
    return not len(values) or not np.array_equal(values, values.round(), equal_nan=True)
