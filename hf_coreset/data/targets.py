"""Encode any label column as class indices, single-label or multi-label. The column itself is never modified."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel, Field

from hf_coreset.data.class_names import normalize_label, normalize_label_column
from hf_coreset.data.columns import ColumnReader, LabelColumn, get_class_names, is_list, is_text, to_indicator_mask
from hf_coreset.data.label_cells import compute_offsets, detect_multi_hot_width, find_separator, flatten_labels
from hf_coreset.errors import CoresetError
from hf_coreset.storage import compute_digest

MAX_CLASSES = 100_000
MAX_EMPTY_ONE_HOT_FRACTION = 0.1
UNLABELLED = -1
MISSING_CLASS_ID = -2  # Matches no cell, not even an unlabelled one.


class Classes(BaseModel, validate_by_name=True, serialize_by_alias=True):
    """The classes of a dataset. Class `i` is called `names[i]` and is stored in the label column as `values[i]`."""

    names: list[str] = []
    values: list[Any] = []
    is_multi_label: bool = Field(default=False, validation_alias="several", serialization_alias="several")
    separator: str | None = None  # Joins the labels in a text cell.
    multi_hot: bool = False  # A cell is a vector with a 1 for each class of the row.
    is_normalized: bool = False  # Text is compared after `normalize_label`. False under reading version 1.

    def encode_labels(self, column: pa.ChunkedArray, feature: Any) -> "Targets":
        """Return the targets of the label `column`, whose `datasets` feature is `feature`.

        A null, negative, empty or unknown label makes its row unlabelled. An empty list is labelled, with no class.
        """
        if column.null_count == len(column) or not self.names:
            return Targets.from_labels(self, np.full(len(column), UNLABELLED))
        values = self.values
        if self.is_normalized:
            column = normalize_label_column(column)
            values = [normalize_label(value) if isinstance(value, str) else value for value in values]
        offsets, labels = flatten_labels(column, self.separator, self.multi_hot)
        if not self.multi_hot and (feature_names := get_class_names(feature)):  # Match `ClassLabel` ids by name.
            class_ids = {name: index for index, name in enumerate(feature_names)}
            values = [class_ids.get(name, MISSING_CLASS_ID) for name in self.names]
        try:
            class_indices = pc.index_in(labels, pa.array(values).cast(labels.type)).fill_null(UNLABELLED).to_numpy()
        except pa.ArrowException:  # The labels have an incompatible type.
            class_indices = np.full(len(labels), UNLABELLED)
        row_indices = np.repeat(np.arange(len(column)), np.diff(offsets))
        is_valid = class_indices >= 0
        labelled_mask = column.is_valid().to_numpy() & (np.bincount(row_indices, ~is_valid, len(column)) == 0)
        targets = Targets.from_pairs(self, row_indices[is_valid], class_indices[is_valid], labelled_mask)
        return targets if self.is_multi_label else Targets.from_labels(self, targets.single_labels)

    def to_cell(self, class_index: int, feature: Any) -> Any:
        """Return the value that a label column of type `feature` holds for a row of the class `class_index`."""
        if self.multi_hot:
            return [int(index == class_index) for index in range(len(self.names))]
        return [self.values[class_index]] if hasattr(feature, "feature") else self.values[class_index]


@dataclass(frozen=True)
class Targets:
    """The classes of each row in CSR layout: row `r` has `class_indices[offsets[r]:offsets[r + 1]]`."""

    classes: Classes
    offsets: np.ndarray
    class_indices: np.ndarray
    labelled_mask: np.ndarray

    @classmethod
    def from_labels(cls, classes: Classes, labels: np.ndarray) -> Self:
        """Build single-label targets from a class index for each row. A negative index is unlabelled."""
        is_labelled = labels >= 0
        return cls(classes, np.append(0, np.cumsum(is_labelled)), labels[is_labelled].astype(np.int32), is_labelled)

    @classmethod
    def from_pairs(
        cls, classes: Classes, row_indices: np.ndarray, class_indices: np.ndarray, labelled_mask: np.ndarray
    ) -> Self:
        """Build targets in which row `row_indices[i]` has `class_indices[i]`. Pairs may repeat, in any order."""
        class_count = max(1, len(classes.names))
        is_labelled = labelled_mask[row_indices]
        keys = row_indices[is_labelled] * class_count + class_indices[is_labelled]
        row_indices, class_indices = np.divmod(keys if (np.diff(keys) > 0).all() else np.unique(keys), class_count)
        offsets = compute_offsets(row_indices, len(labelled_mask))
        return cls(classes, offsets, class_indices.astype(np.int32), labelled_mask)

    @classmethod
    def from_arrow(cls, classes: Classes, column: pa.ChunkedArray) -> Self:
        """Decode a column that `to_arrow` wrote."""
        if not classes.is_multi_label:
            return cls.from_labels(classes, column.fill_null(UNLABELLED).to_numpy())
        offsets, class_indices = flatten_labels(column)
        return cls(classes, offsets, class_indices.to_numpy().astype(np.int32), column.is_valid().to_numpy())

    def to_arrow(self) -> pa.Array:
        if self.classes.is_multi_label:
            return pa.ListArray.from_arrays(self.offsets, self.class_indices, mask=pa.array(~self.labelled_mask))
        return pa.array(self.single_labels, mask=~self.labelled_mask)

    def __len__(self) -> int:
        return len(self.labelled_mask)

    @cached_property
    def _row_indices(self) -> np.ndarray:
        """The row of each element of `class_indices`."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    @cached_property
    def single_labels(self) -> np.ndarray:
        """Each row's class index, or -1 unless it has exactly one class."""
        labels = np.full(len(self), UNLABELLED, np.int32)
        has_one_class = np.diff(self.offsets) == 1
        starts = self.offsets[:-1][has_one_class]
        labels[has_one_class] = self.class_indices[starts]
        return labels

    @cached_property
    def strata(self) -> np.ndarray:
        """Each row's stratum for class budgets and holdouts.

        It is the row's rarest class, the class count for a labelled row without classes, or -1 for an unlabelled row.
        """
        if not self.classes.is_multi_label:
            return self.single_labels if self.classes.names else np.zeros(len(self), np.int32)
        strata = np.where(self.labelled_mask, len(self.classes.names), UNLABELLED).astype(np.int32)
        order = np.lexsort((self.class_indices, self.count_rows_per_class()[self.class_indices], self._row_indices))
        starts = self.offsets[:-1][np.diff(self.offsets) > 0]
        rarest = order[starts]
        strata[self._row_indices[rarest]] = self.class_indices[rarest]
        return strata

    @cached_property
    def label_set_ids(self) -> np.ndarray:
        """An id that is equal for rows with the same set of classes, and -1 for an unlabelled row."""
        if not self.classes.is_multi_label:
            return self.single_labels
        class_keys = np.random.default_rng(0).integers(2**36, size=len(self.classes.names))
        key_sums = np.bincount(self._row_indices, class_keys[self.class_indices], len(self))
        return np.where(self.labelled_mask, key_sums, UNLABELLED).astype(np.int64)

    @property
    def digest(self) -> str | np.ndarray:
        """The input to `compute_digest` that identifies these targets."""
        if not self.classes.is_multi_label:
            return self.single_labels
        return compute_digest(self.offsets, self.class_indices, self.labelled_mask)

    def has_any_class(self, class_indices: np.ndarray) -> np.ndarray:
        """Return a mask of the rows that have one of `class_indices`."""
        return np.bincount(self._row_indices, np.isin(self.class_indices, class_indices), len(self)) > 0

    def count_rows_per_class(self, mask: np.ndarray | None = None) -> np.ndarray:
        """Return the row count of each class among the rows in `mask`, or among all rows."""
        class_indices = self.class_indices if mask is None else self.class_indices[mask[self._row_indices]]
        return np.bincount(class_indices, minlength=len(self.classes.names))

    def get_row_classes(self, row_index: int) -> list[int]:
        return self.class_indices[self.offsets[row_index] : self.offsets[row_index + 1]].tolist()

    def format_label(self, row_index: int) -> str:
        """Return the class names of the row at `row_index`, joined by `|`."""
        return "|".join(self.classes.names[index] for index in self.get_row_classes(row_index))

    def to_training_labels(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the class index of each of `row_indices`, or its multi-hot vector for multi-label data."""
        if not self.classes.is_multi_label:
            return self.single_labels[row_indices].astype(np.int64)
        vectors = np.zeros((len(row_indices), len(self.classes.names)), np.float32)
        for vector, row_index in zip(vectors, row_indices, strict=True):
            vector[self.get_row_classes(row_index)] = 1
        return vectors

    def relabel_rows(self, changes: dict[int, list[int]]) -> Self:
        """Return a copy in which each row index in `changes` has the listed classes."""
        if not changes:
            return self
        is_unchanged = ~np.isin(self._row_indices, list(changes))
        new_rows = np.array([row_index for row_index, classes in changes.items() for _ in classes], np.int64)
        new_classes = np.array([index for classes in changes.values() for index in classes], np.int32)
        row_indices = np.append(self._row_indices[is_unchanged], new_rows)
        class_indices = np.append(self.class_indices[is_unchanged], new_classes)
        return self.from_pairs(self.classes, row_indices, class_indices, self.labelled_mask)


def read_labels(read: ColumnReader, column: LabelColumn) -> pa.ChunkedArray:
    """Return the label `column`. A list of indicator columns becomes one column of multi-hot vectors."""
    if isinstance(column, str):
        return read(column)
    indicators = [read(name) for name in column]
    vectors = np.stack([to_indicator_mask(indicator) for indicator in indicators], axis=1)
    is_null = pa.array(np.all([indicator.is_null().to_numpy() for indicator in indicators], axis=0))
    offsets = np.arange(len(vectors) + 1, dtype=np.int32) * len(indicators)
    return pa.chunked_array([pa.ListArray.from_arrays(offsets, vectors.ravel(), mask=is_null)])


def infer_classes(column: pa.ChunkedArray, feature: Any, name: LabelColumn, multi_label: bool | None = None) -> Classes:
    """Return the classes of the label `column`, which is called `name` and has the `datasets` type `feature`.

    `multi_label` states whether a text cell joins multiple labels. None detects it.
    """
    data_type = column.type
    if pa.types.is_nested(data_type) and (not is_list(data_type) or pa.types.is_nested(data_type.value_type)):
        raise CoresetError(
            f"Expected a class or a list of classes per row, but {name!r} holds {data_type}, as boxes or masks would. "
            "Pass --label-column if another column has the classes."
        )
    names = name if isinstance(name, list) else get_class_names(feature)
    normalized = normalize_label_column(column)
    separator = None
    if is_text(data_type) and multi_label is not False:
        separator = find_separator(pc.unique(normalized).drop_null().to_pylist(), bool(multi_label) or name == "tags")
    width = detect_multi_hot_width(normalized, names)
    try:
        offsets, labels = flatten_labels(normalized, separator, bool(width))
    except pa.ArrowInvalid:
        raise CoresetError(
            f"Expected classes, but {name!r} holds fractions, as regression targets do. Pass --label-column."
        ) from None
    values: list[Any] = list(range(width or len(names or ())))
    values = values or sorted(filter(_is_class_value, pc.unique(labels).to_pylist()))
    if len(values) > MAX_CLASSES:
        raise CoresetError(
            f"Expected at most {MAX_CLASSES:,} classes, found {len(values):,} in {name!r}. "
            "If that is not the label, pass --label-column."
        )
    label_counts = np.diff(offsets)[normalized.is_valid().to_numpy()]
    is_declared_multi_label = bool(multi_label and (separator or is_list(data_type)))
    names = names if names and len(names) == len(values) else [str(value) for value in values]
    if is_text(labels.type) and not separator:
        spellings = _find_dominant_spellings(column)
        values = [spellings[value] for value in values]
    return Classes(
        names=names,
        values=values,
        is_multi_label=is_declared_multi_label or has_multi_label_rows(label_counts, bool(width)),
        separator=separator,
        multi_hot=bool(width),
        is_normalized=True,
    )


def has_multi_label_rows(label_counts: np.ndarray, are_vectors: bool) -> bool:
    """Return whether the number of classes of each labelled row, in `label_counts`, implies multi-label data.

    If `are_vectors`, a few all-zero rows among one-hot vectors count as unlabelled rather than as multi-label.
    """
    max_empty_rows = MAX_EMPTY_ONE_HOT_FRACTION * len(label_counts) if are_vectors else 0
    return bool((label_counts > 1).any() or np.sum(label_counts == 0) > max_empty_rows)


def _find_dominant_spellings(column: pa.ChunkedArray) -> dict[str, str]:
    """Map each normalized label to its most frequent form in `column`, which a relabelled row then receives."""
    _, labels = flatten_labels(column)
    counts = sorted(pc.value_counts(labels.drop_null()).to_pylist(), key=lambda entry: entry["counts"])
    return {normalize_label(entry["values"]): entry["values"] for entry in counts}


def _is_class_value(value: Any) -> bool:
    return value.strip() not in ("", "-1") if isinstance(value, str) else value is not None and value >= 0
