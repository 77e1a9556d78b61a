"""Parse a user's decisions to keep, drop or relabel rows, and merge them into a run."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from hf_coreset.algorithms.flags import Action, Flag
from hf_coreset.data.class_names import normalize_label
from hf_coreset.data.imagefolder.grids import Line, read_grids
from hf_coreset.data.score_columns import check_columns_available, to_nullable_array
from hf_coreset.data.targets import Classes
from hf_coreset.errors import CoresetError, warn
from hf_coreset.formatting import format_count, format_list
from hf_coreset.runs.added_columns import get_original_label_column
from hf_coreset.runs.score_table import ACTION_NAMES
from hf_coreset.runs.state import RunState
from hf_coreset.storage import wrap_read_errors

FILE_ACTIONS = ("keep", "drop", "relabel", "undo")


@dataclass(frozen=True)
class Decisions:
    """Actions and class indices by row, which are independent. `Action.NONE` and the class -1 undo a stored one."""

    actions: dict[int, Action] = field(default_factory=dict)
    labels: dict[int, int] = field(default_factory=dict)
    undropped_rows: set[int] = field(default_factory=set)  # A stored drop of these rows is undone, but not a keep.
    ignored_labels: dict[int, int] = field(default_factory=dict)  # The `label` cells of lines that only keep a row.


def read_decisions(path: str | Path, file_paths: list[str], classes: Classes, usable_mask: np.ndarray) -> Decisions:
    """Parse a decisions file. If any line is invalid, raise `CoresetError` with each such line's number."""
    decisions = Decisions()
    row_lookup = _RowLookup(file_paths)
    undone_rows = []
    errors = []
    for line_number, cells in _read_lines(Path(path).expanduser()):
        try:
            actions = _parse_actions(cells["action"])
            row = row_lookup.find_row(cells.get("path") or cells.get("file", ""), cells.get("row", ""))
            if "undo" in actions:
                undone_rows.append(row)
            _add_decision(decisions, row, actions, cells.get("label", ""), classes, usable_mask)
        except CoresetError as error:
            errors.append(f"line {line_number} {error}")
    if errors:
        raise CoresetError(f"In {path}, {format_list(errors, 5)}. Correct or delete those lines; nothing was changed.")
    for row in undone_rows:  # The row's other lines apply after the undo, wherever they are in the file.
        decisions.actions.setdefault(row, Action.NONE)
        decisions.labels.setdefault(row, -1)
    return decisions


def merge_decisions(run: RunState, decisions: Decisions) -> RunState:
    """Return `run` with `decisions` applied over its stored ones."""
    actions = run.table.actions.copy()
    actions[[row for row in decisions.undropped_rows if actions[row] == Action.DROP]] = Action.NONE
    actions[list(decisions.actions)] = list(decisions.actions.values())
    labels = run.table.get_integers("new_label").astype(np.int32)
    labels[list(decisions.labels)] = list(decisions.labels.values())
    labels[labels == run.table.original_targets.single_labels] = -1
    if (labels >= 0).any():
        prefix = run.manifest.options.column_prefix
        check_columns_available(run.manifest.source.columns, [get_original_label_column(run)], prefix)
    merged_run = run.replace_columns({"decision": ACTION_NAMES.take(actions), "new_label": to_nullable_array(labels)})
    _warn_about_kept_rows(merged_run, decisions)
    return merged_run


def format_decision_counts(run: RunState) -> str:
    table = run.table
    return (
        f"The decisions keep {format_count((table.actions == Action.KEEP).sum(), 'row')}, "
        f"drop {(table.actions == Action.DROP).sum():,} and relabel {table.relabelled_mask.sum():,}."
    )


def has_same_decisions(run: RunState, other_run: RunState) -> bool:
    has_same_labels = np.array_equal(run.table.get_integers("new_label"), other_run.table.get_integers("new_label"))
    return has_same_labels and np.array_equal(run.table.actions, other_run.table.actions)


def _warn_about_kept_rows(run: RunState, decisions: Decisions) -> None:
    kept_rows = [row for row, action in decisions.actions.items() if action == Action.KEEP]
    if leaks := [row for row in kept_rows if run.table.audit_flags[row] == Flag.LEAK]:
        warn(
            f"The decisions keep {format_count(len(leaks), 'leak')} (row {format_list(leaks)}). An evaluation split "
            "has the same image, so its metrics will be too optimistic."
        )
    ignored_labels = decisions.ignored_labels.items()
    if rows := [row for row, label in ignored_labels if label != run.table.targets.single_labels[row]]:
        warn(
            f"The label of row {format_list(rows)} is unchanged, because the action keep ignores the column label. "
            "To do both, use the action `relabel keep`."
        )


def _read_lines(path: Path) -> list[tuple[int, dict[str, str]]]:
    """Return the number and the cells, by column name, of each line that has an action."""

    def count_actions(lines: list[Line]) -> int:
        return sum(_unescape_cell(cell).lower() in ("action", *FILE_ACTIONS) for _, cells in lines for cell in cells)

    with wrap_read_errors(path, "Check the path of --decisions."):
        content = path.read_bytes()
    grids = read_grids(path.name, content, count_actions)
    for grid in grids:
        lines = [(0, grid.header), *grid.lines] if grid.header else grid.lines
        for header_index, (_, header_cells) in enumerate(lines):
            header = [_unescape_cell(cell).lower() for cell in header_cells]
            if "action" in header and {"file", "path", "row"} & set(header):
                records = (
                    (line_number, dict(zip(header, map(_unescape_cell, cells), strict=False)))
                    for line_number, cells in lines[header_index + 1 :]
                )
                return [(line_number, cells) for line_number, cells in records if cells.get("action")]
    first_line = next((grid.header or grid.lines[0][1] for grid in grids if grid.lines), [])
    header_text = format_list(first_line)
    raise CoresetError(f"Expected the columns file or row, action and label in {path}, found {header_text}.")


def _unescape_cell(cell: Any) -> str:
    """Remove the apostrophe that `escape_formula` adds."""
    return "" if cell is None else re.sub(r"^'(?=\s*[=+\-@]|[\t\r])", "", str(cell))


def _parse_actions(cell: str) -> set[str]:
    """Return the actions of a cell such as `drop`, `relabel keep` or `keep+relabel`."""
    actions = set(re.split(r"[\s+,]+", cell.lower()))
    if not actions.issubset(FILE_ACTIONS):
        raise CoresetError(f"has the action {cell!r} (expected keep, drop, relabel or undo)")
    return actions


def _add_decision(
    decisions: Decisions, row: int, actions: set[str], label_cell: str, classes: Classes, usable_mask: np.ndarray
) -> None:
    if actions & {"keep", "relabel"} and not usable_mask[row]:
        raise CoresetError(f"names row {row}, which has no scores (it is unlabelled, unreadable or past --max-rows)")
    if "relabel" in actions:
        label = _find_class(label_cell, classes)
        if decisions.labels.setdefault(row, label) != label:
            raise CoresetError(f"gives row {row} another label than an earlier line")
        decisions.undropped_rows.add(row)
    elif "keep" in actions and label_cell and not classes.is_multi_label and label_cell in classes.names:
        decisions.ignored_labels[row] = classes.names.index(label_cell)
    if actions >= {"keep", "drop"}:
        raise CoresetError(f"both keeps and drops row {row}")
    for action in (Action[name.upper()] for name in actions & {"keep", "drop"}):
        if decisions.actions.setdefault(row, action) != action:
            raise CoresetError(f"contradicts an earlier line about row {row}")


def _find_class(label: str, classes: Classes) -> int:
    if classes.is_multi_label:
        raise CoresetError("relabels a row, which is not supported in a multi-label dataset")
    if label in classes.names:
        return classes.names.index(label)
    # Spreadsheets change a word's case, and pandas writes 3 as 3.0 in a column with missing values.
    key = normalize_label(label).casefold().removesuffix(".0")
    matches = [index for index, name in enumerate(classes.names) if normalize_label(name).casefold() == key]
    if len(matches) != 1:
        raise CoresetError(f"has the unknown class {label!r} (the classes are {format_list(classes.names)})")
    return matches[0]


class _RowLookup:
    def __init__(self, file_paths: list[str]) -> None:
        self.paths = [path.replace("\\", "/").strip() for path in file_paths]
        self.rows_by_name = defaultdict(list)
        self.rows_by_path = defaultdict(list)
        for row, path in enumerate(self.paths):
            self.rows_by_path[path].append(row)
            self.rows_by_name[path.rpartition("/")[2]].append(row)

    def find_row(self, file_cell: str, row_cell: str) -> int:
        """Match by file. The row index disambiguates equal file names, and is used alone if the file is empty."""
        digits = row_cell.removesuffix(".0")
        row = int(digits) if digits.isdecimal() and int(digits) < len(self.paths) else None
        if not file_cell:
            if row is None:
                raise CoresetError(f"has no file, and its row {row_cell!r} is not from 0 to {len(self.paths) - 1}")
            return row
        path = file_cell.replace("\\", "/").removeprefix("./")
        if row is not None and self.paths[row] == path:
            return row
        # The path may have more or fewer leading directories than the stored one.
        matches = self.rows_by_path.get(path) or [
            candidate
            for candidate in self.rows_by_name.get(path.rpartition("/")[2], [])
            if f"/{self.paths[candidate]}".endswith(f"/{path}") or path.endswith(f"/{self.paths[candidate]}")
        ]
        if row is not None and row in matches:
            return row
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise CoresetError(f"names {file_cell!r}, which matches {len(matches)} rows (give its path, or its row)")
        raise CoresetError(f"names {file_cell!r}, which is no file of the training split")
