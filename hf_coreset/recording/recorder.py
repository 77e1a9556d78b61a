"""Collects one epoch's per-row values from the device and from every process."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from accelerate.utils import gather_object
from scipy.sparse import csr_array
from torch import Tensor

from hf_coreset.algorithms.dynamics import create_empty_records
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import format_list


@dataclass
class ObservedLabels:
    """The label that training used for each row."""

    ids: np.ndarray  # The class, or for multi-label data a value of `set_ids`. -1 for a row that was never recorded.
    set_ids: dict[tuple[int, ...], int] = field(default_factory=dict)  # Each set of classes, in order of its id.

    @property
    def class_count(self) -> int:
        """For multi-label data, one more than the highest class of any row."""
        return 1 + max(max(label_set, default=0) for label_set in self.set_ids)

    def encode_labels(self, labels: np.ndarray) -> np.ndarray:
        """Return the ids of `labels`, which are classes or multi-hot vectors. A new set of classes gets a new id."""
        if labels.ndim == 1:
            return labels
        label_sets = (tuple(np.flatnonzero(multi_hot).tolist()) for multi_hot in labels)
        return np.array([self.set_ids.setdefault(label_set, len(self.set_ids)) for label_set in label_sets])

    def to_column(self) -> list[Any]:
        """Return a class or a list of classes per row. A row that was never recorded has -1 or None."""
        if not self.set_ids:
            return self.ids.tolist()
        label_sets = [list(label_set) for label_set in self.set_ids]
        return [label_sets[set_id] if set_id >= 0 else None for set_id in self.ids]

    def to_array(self) -> Any:
        """Return a class or a sparse multi-hot vector per row. A row that was never recorded has -1 or only zeros."""
        if not self.set_ids:
            return self.ids
        offsets = np.cumsum([0, *map(len, self.set_ids), 0])  # Append an empty set, so that id -1 maps to it.
        classes = np.array([index for label_set in self.set_ids for index in label_set], np.int32)
        vectors = csr_array((np.ones(len(classes), bool), classes, offsets), (len(offsets) - 1, self.class_count))
        return vectors[self.ids]


class Recorder:
    """Buffers batches on the device, and moves them into `records`, a structured array with one entry per row."""

    def __init__(self, row_count: int, fields: tuple[str, ...], labels: ObservedLabels | None = None) -> None:
        self.fields = fields
        self.labels = labels or ObservedLabels(np.full(row_count, -1, np.int32))
        self.records = create_empty_records(row_count, fields)
        self.is_ignored = np.zeros(row_count, bool)  # True once a row has had a negative label, which the loss ignores.
        # Batches are copied into these. Keeping each batch's small tensors would fragment the heap between the large,
        # short-lived logits, and nearly double the memory of a training with many classes.
        self._buffers: dict[str, Tensor] = {}
        self._offsets = [0]  # The boundaries of the batches in the buffers.

    def add_batch(self, row_indices: Tensor, labels: Tensor, values: dict[str, Tensor]) -> None:
        """Buffer `values`, which has one tensor for each of `fields`. This never synchronizes with the device."""
        start = self._offsets[-1]
        stop = start + len(row_indices)
        self._offsets.append(stop)
        for name, tensor in {"row": row_indices, "label": labels, **values}.items():
            buffer = self._buffers.get(name, tensor[:0])
            if len(buffer) < stop:
                self._buffers[name] = tensor.new_empty((max(4096, 2 * stop), *tensor.shape[1:]))
                self._buffers[name][:start] = buffer[:start]
            self._buffers[name][start:stop] = tensor

    def flush_buffers(self) -> None:
        """Move the buffered batches into `records`. This synchronizes with the device. All processes must call it."""
        parts = gather_object([self._drain_buffers()] if self._offsets[-1] else [])
        if not parts:
            return
        columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        columns["label"] = self.labels.encode_labels(columns["label"])
        self.is_ignored[columns["row"][columns["label"] < 0]] = True
        # Distributed padding and weighted samplers repeat rows. Keep only each row's first occurrence in the epoch.
        order = np.argsort(columns["batch"], kind="stable")
        kept = order[np.unique(columns["row"][order], return_index=True)[1]]
        is_unrecorded = np.isnan(self.records[self.fields[0]][columns["row"][kept]])
        kept = kept[is_unrecorded & (columns["label"][kept] >= 0)]
        columns = {name: values[kept] for name, values in columns.items()}
        self._validate_columns(columns)
        self.labels.ids[columns["row"]] = columns["label"]
        for name in self.fields:
            self.records[name][columns["row"]] = columns[name]

    def take_records(self) -> np.ndarray:
        """Flush the buffers, return `records`, and replace them with empty ones. All processes must call it."""
        self.flush_buffers()
        records = self.records
        self.records = create_empty_records(len(records), self.fields)
        return records

    def _drain_buffers(self) -> dict[str, np.ndarray]:
        columns = {name: buffer[: self._offsets[-1]].cpu().numpy() for name, buffer in self._buffers.items()}
        columns["batch"] = np.repeat(np.arange(len(self._offsets) - 1), np.diff(self._offsets))
        self._offsets = [0]
        return columns

    def _validate_columns(self, columns: dict[str, np.ndarray]) -> None:
        row_indices = columns["row"]
        is_finite = np.all([np.isfinite(columns[name]) for name in self.fields], axis=0)
        if nonfinite_rows := row_indices[~is_finite].tolist():
            raise CoresetError(
                f"Expected finite logits, found NaN or infinity for rows {format_list(nonfinite_rows)}. "
                "Lower the learning rate, use bf16 instead of fp16, or look for NaN in those rows' inputs."
            )
        previous_ids = self.labels.ids[row_indices]
        if changed_rows := row_indices[(previous_ids >= 0) & (previous_ids != columns["label"])].tolist():
            raise CoresetError(
                f"Expected each row to keep its label, but it changed for rows {format_list(changed_rows)}. "
                "Keep the labels fixed, and give clean_dataset= the training set's rows in the same order."
            )


def merge_records(parts: list[np.ndarray]) -> np.ndarray:
    """Return one structured array with the fields of all `parts`. NumPy's `merge_arrays` would loop over the rows."""
    merged = np.empty(len(parts[0]), [descriptor for part in parts for descriptor in part.dtype.descr])
    for part in parts:
        merged[list(part.dtype.names or ())] = part
    return merged
