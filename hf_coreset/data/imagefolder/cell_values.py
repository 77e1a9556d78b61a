"""Parse and normalize the cells of a metadata file: numbers, lists, flags, paths and text."""

import ast
import re
import unicodedata
from contextlib import suppress
from functools import cache
from typing import Any

import pyarrow as pa

from hf_coreset.data.class_names import normalize_label

INTEGER_PATTERN = re.compile(r"-?(0|[1-9]\d{0,17})(\.0*)?")
DECIMAL_PATTERN = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d+)?(e-\d+)?")
NUMPY_ITEM_SEPARATOR = re.compile(r"(?<=')\s+(?=')|(?<=[\d.])\s+(?=\d)")


def parse_numbers(cells: list[Any]) -> list[Any]:
    """Convert `cells` to numbers if all of them convert losslessly: `1.10`, `007`, `None` and `NA` remain strings."""
    cell_types = set(map(type, cells)) - {type(None)}
    if cell_types != {str}:
        return cells if len(cell_types) <= 1 or cell_types == {int, float} else to_strings(cells)
    distinct_cells = set(cells) - {None}
    numbers: dict[str, int | float]
    if all(map(INTEGER_PATTERN.fullmatch, distinct_cells)):  # pandas writes 5.0 in an integer column with nulls.
        numbers = {cell: int(cell.partition(".")[0]) for cell in distinct_cells}
    elif all(DECIMAL_PATTERN.fullmatch(cell) and str(float(cell)) in (cell, f"{cell}.0") for cell in distinct_cells):
        numbers = {cell: float(cell) for cell in distinct_cells}
    else:
        return cells
    return list(map(numbers.get, cells))


def parse_lists(cells: list[Any]) -> list[Any]:
    """Convert all strings in `cells` to lists if any cell is a list or a list literal, such as `['a', 'b']`."""
    literals = {cell for cell in cells if type(cell) is str and cell.startswith(("[", "{"))}
    lists = {literal: _parse_list_literal(literal) for literal in literals}
    if None in lists.values() or not (lists or list in set(map(type, cells))):
        return cells
    return [lists.get(cell, [cell]) if type(cell) is str else cell for cell in cells]


def parse_flags(cells: list[Any]) -> list[int | None] | None:
    """Convert `cells` with `parse_flag`, or return None if any non-empty cell is not a flag."""
    is_scalar = set(map(type, cells)) <= {str, int, float, bool, type(None)}
    if not is_scalar or None in map(parse_flag, set(cells) - {None}):
        return None
    return list(map(cache(parse_flag), cells))


def parse_flag(cell: Any) -> int | None:
    """Return 1, 0 or -1 for any spelling of them, such as `TRUE` or `1.0e+00`, and None for any other `cell`."""
    try:
        number = float({"true": "1", "false": "0"}.get(str(cell).lower(), str(cell)))
    except ValueError:
        return None
    return int(number) if number in (1, 0, -1) else None


def normalize_cells(cells: dict[str, Any]) -> dict[str, Any]:
    """Apply `normalize_label` to each string cell, and to the strings in each list cell."""
    normalize_text = cache(normalize_label)

    def normalize_cell(cell: Any) -> Any:
        if isinstance(cell, list):
            return list(map(normalize_cell, cell))
        return (normalize_text(cell) or cell) if isinstance(cell, str) else cell

    return {image: normalize_cell(cell) for image, cell in cells.items()}


def to_nfc(text: str) -> str:
    """Return `text` in Unicode normalization form C. macOS stores file names in decomposed form."""
    return unicodedata.normalize("NFC", text)


def to_path(cell: Any) -> str:
    """Return `cell` as a path with forward slashes, or an empty string if its type cannot refer to a file."""
    if isinstance(cell, dict):  # A value of a `datasets.Image` column.
        cell = cell.get("path")
    return to_nfc(str(cell)).replace("\\", "/") if type(cell) in (str, int) else ""


def to_strings(cells: list[Any]) -> list[str | None]:
    return [cell if cell is None else str(cell) for cell in cells]


def to_arrow_array(cells: list[Any]) -> pa.Array:
    """Return `cells` as an Arrow array, of strings if they have no common type that Parquet can store."""
    with suppress(pa.ArrowException, OverflowError):
        array = pa.array(cells)
        if "struct<>" not in str(array.type):  # Parquet cannot store an empty struct.
            return array
    return pa.array(to_strings(cells), pa.string())


def strip_zero_padding(name: str) -> str:
    """Return `42` for `0042` and `42.0`, because spreadsheets convert numeric ids to numbers."""
    digits = name.removesuffix(".0")
    return (digits.lstrip("0") or "0") if digits.isdecimal() else name


def is_number(cell: Any) -> bool:
    return bool(DECIMAL_PATTERN.fullmatch(str(cell))) or str(cell).isdecimal()


def is_record_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def unwrap_list(value: Any) -> Any:
    """Return the list in `value` if that is a single-key dict such as `{"choices": ["a"]}`, else `value`."""
    inner = next(iter(value.values())) if isinstance(value, dict) and len(value) == 1 else None
    return inner if isinstance(inner, list) and not is_record_list(inner) else value


def _parse_list_literal(literal: str) -> list[Any] | None:
    """Parse a list as written by pandas, NumPy (without commas) or Label Studio (`{"choices": ["a", "b"]}`)."""
    try:
        value = unwrap_list(ast.literal_eval(literal if "," in literal else NUMPY_ITEM_SEPARATOR.sub(",", literal)))
    except (ValueError, SyntaxError, TypeError):
        return None
    return value if isinstance(value, list) else None


def to_column_name(title: Any) -> str:
    return re.sub(r"\s+", "_", str(title).strip().lower())
