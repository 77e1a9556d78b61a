"""Summarize how a dataset is read, for `inspect` and for the first lines that every command prints."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from hf_coreset.data.columns import get_class_names
from hf_coreset.data.shards import FileShard
from hf_coreset.data.source import DatasetSource
from hf_coreset.data.split_names import is_evaluation_split
from hf_coreset.data.targets import Classes, Targets, infer_classes, read_labels
from hf_coreset.formatting import format_count, format_list, format_table

MAX_LISTED_CLASSES = 200
MAX_REMOTE_ROWS = 10_000  # Fetching a remote label column takes about one request per hundred rows.


@dataclass(frozen=True)
class SplitSummary:
    """The fields are keys in the result of `inspect`. A count is None if it would require reading the images."""

    rows: int | None
    role: str
    unlabelled: int | None = None
    empty_labels: int | None = None  # Null labels. Other unlabelled rows have -1, or a class that training lacks.
    class_counts: dict[str, int] | None = None


@dataclass(frozen=True)
class DatasetSummary:
    source: DatasetSource
    classes: Classes
    splits: dict[str, SplitSummary]

    def format_lines(self) -> list[str]:
        """Return a line with the columns and classes, one line for each split, and the provenance notes."""
        column = self.source.label_column
        column_names = format_list(column, 4) if isinstance(column, list) else column
        labels = "no labels" if column is None else f"labels in {column_names}"
        heading = f"{self.source.provenance.name}: images in {self.source.image_column}, {labels}"
        if names := self.classes.names:
            heading += f"; {format_count(len(names), 'class', 'classes')} ({format_list(names, 6)})"
            heading += ", multi-label" if self.classes.is_multi_label else ""
        split_lines = [f"  {name}: {self._format_size(name)}, {split.role}" for name, split in self.splits.items()]
        return [heading, *split_lines, *(f"  {note}" for note in self.source.provenance.notes)]

    def format_class_table(self) -> str:
        """Return a table of the row count of each class in each split, or "" if no row is labelled."""
        all_counts = {name: split.class_counts for name, split in self.splits.items()}
        columns = {name: counts for name, counts in all_counts.items() if counts and any(counts.values())}
        if not columns:
            is_uncounted = None in all_counts.values()
            return "Rows per class are not counted, because that would require the download." if is_uncounted else ""
        names = self.classes.names[:MAX_LISTED_CLASSES]
        lines = [[name, *(f"{counts[name]:,}" for counts in columns.values())] for name in names]
        table = format_table([["class", *columns], *lines])
        omitted_count = len(self.classes.names) - len(names)
        return f"{table}\nand {format_count(omitted_count, 'more class', 'more classes')}" if omitted_count else table

    def _format_size(self, name: str) -> str:
        split = self.splits[name]
        if split.rows is None:
            return f"about {format_count(self.source.splits[name].estimated_row_count, 'row')}"
        if not split.unlabelled:
            return format_count(split.rows, "row")
        quantity = "all" if split.unlabelled == split.rows else f"{split.unlabelled:,}"
        may_have_other_classes = name != self.source.split and split.unlabelled != split.empty_labels
        reason = "unlabelled or of other classes" if may_have_other_classes else "unlabelled"
        return f"{format_count(split.rows, 'row')} ({quantity} {reason})"


def describe_dataset(source: DatasetSource, eval_split: str | None = None) -> list[str]:
    """Return the lines that a command prints about `source`, without reading images or downloading anything."""
    return summarize_dataset(source, eval_split).format_lines()


def summarize_dataset(source: DatasetSource, eval_split: str | None, is_thorough: bool = False) -> DatasetSummary:
    """Count the labels of each split for which that is cheap.

    If `is_thorough`, this also reads local tar files and fetches the label columns of small remote splits.
    """
    countable = [name for name in source.splits if _can_count_labels(source, name, is_thorough)]
    classes = source.stored_classes or Classes(names=get_class_names(source.label_feature) or [])
    labels: dict[str, pa.ChunkedArray] = {}
    if (column := source.label_column) and source.split in countable:
        for name in countable:
            read = source.splits[name].read_column
            labels[name] = source.read_labels(name) if name in source.indexes else read_labels(read, column)
        if not source.stored_classes:
            classes = infer_classes(labels[source.split], source.label_feature, column, source.multi_label)
    targets = {name: classes.encode_labels(values, source.label_feature) for name, values in labels.items()}
    splits = {}
    for name in dict.fromkeys([source.split, *source.splits]):
        role = _infer_split_usage(source, name, targets, eval_split)
        if name not in targets:
            splits[name] = SplitSummary(source.splits[name].row_count, role)
            continue
        unlabelled_count = int(np.sum(~targets[name].labelled_mask))
        class_counts = dict(zip(classes.names, targets[name].count_rows_per_class().tolist(), strict=True))
        splits[name] = SplitSummary(len(targets[name]), role, unlabelled_count, labels[name].null_count, class_counts)
    return DatasetSummary(source, classes, splits)


def _can_count_labels(source: DatasetSource, name: str, is_thorough: bool) -> bool:
    split = source.splits[name]
    has_tar_files = any(isinstance(shard, FileShard) and shard.is_tar for shard in split.shards)
    if is_thorough:
        return split.is_local or (not has_tar_files and split.estimated_row_count <= MAX_REMOTE_ROWS)
    return name in source.indexes or (split.is_local and not has_tar_files)


def _infer_split_usage(source: DatasetSource, name: str, targets: dict[str, Targets], eval_split: str | None) -> str:
    """Return the `role` of the split `name`. One with no class of the training split is not used for evaluation."""
    if name == source.split:
        return "training"
    if name in targets:
        is_training_class = targets[source.split].count_rows_per_class() > 0
        if not targets[name].count_rows_per_class()[is_training_class].any():
            return "carried along"
    return "evaluation" if name == eval_split or is_evaluation_split(name) else "carried along"
