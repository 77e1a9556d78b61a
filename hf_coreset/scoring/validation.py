"""Check a dataset before any expensive work on it."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from hf_coreset.console import logger
from hf_coreset.data.score_columns import check_columns_available
from hf_coreset.data.source import DatasetSource
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import format_count, format_list
from hf_coreset.options import NewRunOptions
from hf_coreset.preprocessing.results import PreprocessedSplit
from hf_coreset.runs.manifest import UnreadableRow


def check_columns(source: DatasetSource, options: NewRunOptions, added_columns: Iterable[str]) -> None:
    check_columns_available(source.features, added_columns, options.column_prefix)
    if options.group_column:
        source.check_group_column(options.group_column)


def check_labels(source: DatasetSource) -> None:
    """Reject labels that a classifier cannot learn from, and log the unlabelled rows."""
    targets = source.targets
    labelled_count = int(targets.labelled_mask.sum())
    _check_usable_count(labelled_count, len(targets), f"have a label in {source.label_column!r}; pass --label-column")
    class_count = np.count_nonzero(targets.count_rows_per_class())
    if class_count < 2 or (class_count == labelled_count > 20 and not targets.classes.is_multi_label):
        raise CoresetError(
            f"Expected two or more classes that rows share, found {class_count:,} in the {labelled_count:,} rows of "
            f"{source.label_column!r}. If that is not the label, pass --label-column."
        )
    if unlabelled_rows := np.flatnonzero(~targets.labelled_mask).tolist():
        logger.info(f"{len(unlabelled_rows):,} unlabelled rows get no scores: {format_list(unlabelled_rows)}.")


def find_unreadable_rows(source: DatasetSource, output: PreprocessedSplit) -> list[UnreadableRow]:
    """Return and log the labelled rows that could not be decoded. Reject a dataset in which they are the majority."""
    labelled_rows = output.row_indices[source.targets.strata[output.row_indices] >= 0]
    row_indices = np.intersect1d(labelled_rows, list(output.unreadable_reasons)).astype(int).tolist()
    paths = source.load_index(source.split).file_paths if row_indices else []
    entries = [
        UnreadableRow(row=row, file=Path(paths[row]).name, reason=output.unreadable_reasons[row]) for row in row_indices
    ]
    descriptions = [f"row {entry.row} {entry.file} ({entry.reason})".replace("  ", " ") for entry in entries]
    predicate = f"can be decoded. Unreadable: {format_list(descriptions, 3)}"
    _check_usable_count(len(labelled_rows) - len(entries), len(labelled_rows), predicate)
    if entries:
        subject = format_count(len(entries), "unreadable row gets", "unreadable rows get")
        logger.info(f"{subject} no scores: {format_list(descriptions)}.")
    return entries


def _check_usable_count(usable_count: int, row_count: int, predicate: str) -> None:
    if usable_count < row_count / 2 or not usable_count:
        raise CoresetError(f"Expected most rows to be usable, but only {usable_count:,} of {row_count:,} {predicate}.")
