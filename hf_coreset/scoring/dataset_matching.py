"""Check that a user's dataset has the rows that the callback recorded, and find its label column."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from datasets import ClassLabel, Dataset, Features, List, Value

from hf_coreset.data.columns import LABEL_NAMES, LabelColumn, find_label_candidates, find_label_column, read_column
from hf_coreset.data.split_names import find_training_split
from hf_coreset.data.targets import Targets, infer_classes, read_labels
from hf_coreset.errors import CoresetError
from hf_coreset.private_api import get_row_indices
from hf_coreset.recording.observer import Observer
from hf_coreset.recording.recorder import ObservedLabels

ROWS_PER_BATCH = 256


@dataclass
class LabelledDataset:
    """The training rows without a transform, and the column that holds their labels."""

    dataset: Dataset
    label_column: LabelColumn
    targets: Targets

    @property
    def label_columns(self) -> list[str]:
        return self.label_column if isinstance(self.label_column, list) else [self.label_column]


def match_training_split(
    splits: Mapping[str, Any], observer: Observer, label_column: str | None
) -> tuple[str, LabelledDataset]:
    """Return the name and rows of the split that was trained on. If none was, raise the likeliest split's error."""
    errors = []
    for name in sorted(splits, key=lambda name: name != find_training_split(splits)):
        try:
            return name, match_training_set(splits[name], observer, label_column)
        except CoresetError as error:
            errors.append(error)
    raise errors[0] if errors else _build_mismatch_error("the DatasetDict has no splits")


def match_training_set(dataset: Any, observer: Observer, label_column: str | None) -> LabelledDataset:
    """Return `dataset` with its labels. Raise an error unless it has the rows of `observer`, in the same order."""
    if not isinstance(dataset, Dataset):
        if dataset is not observer.dataset and dataset is not observer.request.clean_dataset:
            raise _build_mismatch_error(f"it is a {type(dataset).__name__} that was not passed to the Trainer")
        return build_index_dataset(observer.recorder.labels)
    if len(dataset) != observer.row_count:
        raise _build_mismatch_error(f"it has {len(dataset):,} rows instead of {observer.row_count:,}")
    if isinstance(observer.dataset, Dataset) and (column := _find_different_column(dataset, observer.dataset)):
        raise _build_mismatch_error(f"its column {column!r} has other values, or another order")
    if labelled := find_labels(dataset, observer.recorder.labels, label_column):
        return labelled
    raise _build_mismatch_error("no column has the training labels in the same order")


def find_labels(dataset: Any, labels: ObservedLabels, label_column: str | None = None) -> LabelledDataset | None:
    """Find a column whose values map one-to-one to `labels`, which a transform may have encoded from it."""
    if not isinstance(dataset, Dataset):
        return None
    dataset = dataset.with_format(None)
    is_recorded = labels.ids >= 0
    training_ids = labels.ids[is_recorded].astype(np.int64)
    for column in _list_label_candidates(dataset, label_column):
        with suppress(CoresetError):  # The column holds no classes.
            targets = _read_targets(dataset, column, labels)
            column_values, column_ids = np.unique(targets.label_set_ids[is_recorded], return_inverse=True)
            if len(np.unique(training_ids << 32 | column_ids)) == len(np.unique(training_ids)) == len(column_values):
                return LabelledDataset(dataset, column, targets)
    return None


def build_index_dataset(labels: ObservedLabels) -> LabelledDataset:
    """Return a dataset of row indices and `labels`, as a substitute for a training set that has no columns."""
    label_feature = List(ClassLabel(num_classes=labels.class_count)) if labels.set_ids else Value("int32")
    columns = {"row": np.arange(len(labels.ids)), "label": labels.to_column()}
    dataset = Dataset.from_dict(columns, Features(row=Value("int64"), label=label_feature))
    return LabelledDataset(dataset, "label", _read_targets(dataset, "label", labels))


def list_scalar_columns(features: Features) -> list[str]:
    names = [name for name, feature in features.items() if isinstance(feature, ClassLabel | Value)]
    return [name for name in names if "binary" not in features[name].dtype]


def _find_different_column(dataset: Dataset, train: Dataset) -> str | None:
    """Return a column of both `dataset` and `train`, which have equal lengths, whose values differ."""
    names = [name for name, feature in dataset.features.items() if train.features.get(name) == feature]
    if not names or (dataset.data.table is train.data.table and get_row_indices(dataset) == get_row_indices(train)):
        return None
    batches = (source.with_format("arrow").select_columns(names).iter(ROWS_PER_BATCH) for source in (dataset, train))
    for first, second in zip(*batches, strict=True):
        for name in names:
            # Arrow's comparison is fast, but treats NaN as unequal to itself.
            if first[name] != second[name] and repr(first[name].to_pylist()) != repr(second[name].to_pylist()):
                return name
    return None


def _list_label_candidates(dataset: Dataset, label_column: str | None) -> list[LabelColumn]:
    """Return `label_column` if it is set, and otherwise every column that could hold labels, the likeliest first."""
    features = dataset.features
    if label_column and (column := find_label_column(features, partial(read_column, dataset), label_column)):
        return [column]
    likely_columns = find_label_candidates(features, partial(read_column, dataset))
    lists = [name for name in features if isinstance(getattr(features[name], "feature", None), ClassLabel | Value)]
    other_columns = [name for name in (*list_scalar_columns(features), *lists) if name not in likely_columns]
    return [*likely_columns, *sorted(other_columns, key=lambda name: name not in LABEL_NAMES)]


def _read_targets(dataset: Dataset, column: LabelColumn, labels: ObservedLabels) -> Targets:
    cells = read_labels(partial(read_column, dataset), column)
    feature = dataset.features[column] if isinstance(column, str) else None
    is_multi_label = any(len(label_set) > 1 for label_set in labels.set_ids)
    return infer_classes(cells, feature, column, is_multi_label).encode_labels(cells, feature)


def _build_mismatch_error(reason: str) -> CoresetError:
    return CoresetError(f"This is not the dataset that was trained on: {reason}. Pass the Trainer's train_dataset.")
