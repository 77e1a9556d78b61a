"""Load a run as a dataset, and turn a selection made in Python into a decisions file."""

import csv
from pathlib import Path

import numpy as np
import pyarrow as pa
from datasets import Dataset, DatasetDict

from hf_coreset.console import logger, silence_libraries
from hf_coreset.data.columns import read_column
from hf_coreset.data.score_columns import attach_columns
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import escape_formula, format_command
from hf_coreset.runs.added_columns import get_decision_column, load_scored_splits, resolve_column_name
from hf_coreset.runs.layout import add_coreset_suffix
from hf_coreset.runs.score_table import DROP_REASON_COLUMN
from hf_coreset.runs.store import load_run_state
from hf_coreset.selection.drop_reasons import compute_drop_reasons


@silence_libraries()
def load_run(run: str | Path, *, source: str | Path | None = None) -> DatasetDict:
    """Load the scored dataset of a run.

    Args:
        run: The run directory.
        source: The current location of the source dataset, if it has moved since it was scored.

    Returns:
        Every split, with the scores, the audit columns, `row`, `file`, `decision`, and `in_coreset` and `drop_reason`
        for each coreset (with the suffix `_NAME` for a named one). If the source already has one of the last five, the
        added column gets the prefix `coreset_`.

    Example:
        scored = load_run("runs/photos")
        flagged = scored["train"].filter(lambda flag: flag is not None, input_columns="audit_flag")
    """
    state = load_run_state(run, source)
    splits = load_scored_splits(state)
    decision_column = (state.manifest.options.column_prefix or "") + get_decision_column(state)
    for split, dataset in splits.items():
        columns = {"row": np.arange(len(dataset)), "file": pa.array(state.dataset.load_file_paths(split), pa.string())}
        for name in state.manifest.coresets:
            mask = state.get_coreset_mask(name) if split == state.split else np.ones(len(dataset), bool)
            columns[add_coreset_suffix("in_coreset", name, "_")] = mask
            reasons = compute_drop_reasons(state, name) if split == state.split else pa.nulls(len(dataset), pa.string())
            columns[add_coreset_suffix(DROP_REASON_COLUMN, name, "_")] = reasons
        table = pa.table({resolve_column_name(state, name): values for name, values in columns.items()})
        if decision_column not in dataset.column_names:  # The run has no decisions.
            table = table.append_column(decision_column, pa.nulls(len(dataset), pa.string()))
        dataset = dataset.remove_columns("file") if state.provenance.is_streamed else dataset
        splits[split] = attach_columns(dataset, table, None, state.manifest.source.label_column)
    return splits


def write_decisions(run: str | Path, kept: Dataset | DatasetDict, path: str | Path) -> Path:
    """Write a decisions file that keeps the rows of `kept` and drops all other usable rows.

    Args:
        run: The run directory.
        kept: A subset of the training rows of `load_run(run)`, with their `row` column.
        path: The CSV file to write.

    Returns:
        The path of the file, to pass as `decisions`.

    Example:
        hardest = load_run("runs/photos")["train"].sort("du", reverse=True).take(500)
        select("runs/photos", decisions=write_decisions("runs/photos", hardest, "hardest.csv"))
    """
    state = load_run_state(run)
    kept = kept[state.split] if isinstance(kept, DatasetDict) else kept
    row_column = resolve_column_name(state, "row")
    if not isinstance(kept, Dataset) or row_column not in kept.column_names:
        raise CoresetError(f"kept must be rows of load_run({str(run)!r}), which have the column {row_column!r}.")
    kept_mask = np.isin(np.arange(len(state.table)), read_column(kept, row_column))
    file_paths = state.dataset.load_file_paths(state.split)
    records = [
        (row, escape_formula(file_paths[row]), "keep" if kept_mask[row] else "drop", "")
        for row in np.flatnonzero(state.table.usable_mask).tolist()
    ]
    path = Path(path).expanduser()
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # Excel needs the byte order mark to detect UTF-8.
        csv.writer(file).writerows([("row", "file", "action", "label"), *records])
    logger.info(f"Next: {format_command('select', run, '--decisions', path)}")
    return path
