"""The `soft_label` column: a probability vector for each row, or its top classes if there are many classes."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
from datasets import Features, List, Value

from hf_coreset.algorithms.soft_labels import MAX_DENSE_CLASS_COUNT, SoftLabels
from hf_coreset.storage import compute_digest

SOFT_LABEL_COLUMN = "soft_label"
CHUNK_ROW_COUNT = 2**16  # Keeps the offsets of each Arrow chunk within 32 bits.


@dataclass(frozen=True, eq=False)
class SoftLabelTable:
    """The soft labels of one split. Both arrays have the shape (rows, `top_count`), and a row's classes are distinct.

    The first class is the row's label. The probabilities of an unlabelled row are all 0.
    """

    class_indices: np.ndarray
    probabilities: np.ndarray
    class_count: int

    @classmethod
    def from_labels(cls, labels: np.ndarray, class_count: int, top_count: int = 1) -> Self:
        """Return the one-hot vectors of `labels`, padded to `top_count` classes. A negative label is unlabelled."""
        class_indices = (labels[:, None] + np.arange(top_count, dtype=np.int32)) % class_count
        probabilities = np.zeros(class_indices.shape, np.float32)
        probabilities[:, 0] = labels >= 0
        return cls(class_indices.astype(np.int32), probabilities, class_count)

    @property
    def top_count(self) -> int:
        return self.class_indices.shape[1]

    @cached_property
    def digest(self) -> str:
        return compute_digest(self.class_indices, self.probabilities, self.class_count)

    def encode_labels(self, labels: np.ndarray) -> Self:
        """Return the one-hot vectors of another split's `labels`, with the classes and `top_count` of this table."""
        return self.from_labels(labels, self.class_count, self.top_count)

    def replace_with_one_hot(self, row_mask: np.ndarray, labels: np.ndarray) -> Self:
        """Return a copy in which each row of `row_mask` has only its class in `labels`."""
        if not row_mask.any():
            return self
        one_hot = self.encode_labels(labels[row_mask])
        table = replace(self, class_indices=self.class_indices.copy(), probabilities=self.probabilities.copy())
        table.class_indices[row_mask] = one_hot.class_indices
        table.probabilities[row_mask] = one_hot.probabilities
        return table

    def to_dense(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the float32 probability vectors of `row_indices`, with shape (rows, `class_count`)."""
        return SoftLabels(self.class_indices, self.probabilities).to_dense(row_indices, self.class_count)

    def to_arrow(self, row_indices: np.ndarray | None = None) -> pa.ChunkedArray:
        """Return the column of `row_indices` (default: all rows), with null for an unlabelled row."""
        row_indices = np.arange(len(self.probabilities)) if row_indices is None else row_indices
        chunks = np.split(row_indices, range(CHUNK_ROW_COUNT, len(row_indices), CHUNK_ROW_COUNT))
        return pa.chunked_array([self._encode_rows(chunk) for chunk in chunks])

    def _encode_rows(self, row_indices: np.ndarray) -> pa.Array:
        probabilities = self.probabilities[row_indices]
        is_labelled = probabilities.any(axis=1)
        if self.class_count <= MAX_DENSE_CLASS_COUNT:
            return _to_list_array(self.to_dense(row_indices), is_labelled)
        fields = [_to_list_array(values, is_labelled) for values in (self.class_indices[row_indices], probabilities)]
        return pa.StructArray.from_arrays(fields, ["classes", "probabilities"], mask=pa.array(~is_labelled))


def get_soft_label_feature(class_count: int) -> Any:
    probabilities = List(Value("float32"))
    if class_count <= MAX_DENSE_CLASS_COUNT:
        return probabilities
    return {"classes": List(Value("int32")), "probabilities": probabilities}


def build_soft_label_table(name: str, soft_labels: SoftLabelTable, row_indices: np.ndarray) -> pa.Table:
    """Return the soft labels of `row_indices` as a table with the single column `name`."""
    schema = Features({name: get_soft_label_feature(soft_labels.class_count)}).arrow_schema
    return pa.table([soft_labels.to_arrow(row_indices)], schema=schema)


def count_top_classes(column: pa.ChunkedArray) -> int:
    """Return the number of classes that each cell of a sparse `column` lists, or 1 for a dense one."""
    if not pa.types.is_struct(column.type):
        return 1
    return len(column.drop_null()[0]["classes"])


def _to_list_array(matrix: np.ndarray, is_valid: np.ndarray) -> pa.Array:
    offsets = np.append(0, np.cumsum(is_valid) * matrix.shape[1]).astype(np.int32)  # Parquet needs a null to be empty.
    return pa.ListArray.from_arrays(offsets, matrix[is_valid].ravel(), mask=pa.array(~is_valid))
