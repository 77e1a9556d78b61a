"""Validate the name and the values of a score that the user computed."""

import re
from collections.abc import Iterator, Mapping, Set
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
from datasets import Column
from pandas import isna

from hf_coreset.algorithms.scores import SCORE_NAMES
from hf_coreset.data.columns import LABEL_NAMES
from hf_coreset.data.score_columns import AUDIT_COLUMNS
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import format_count, format_list
from hf_coreset.runs.added_columns import get_source_columns
from hf_coreset.runs.state import RunState

VALID_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")
RESERVED_NAMES = (*AUDIT_COLUMNS, *LABEL_NAMES, "row", "file", "predicted", "new_label", "decision", "content_hash")
RESERVED_PREFIXES = ("in_coreset", "drop_reason", "soft_label", "original_", "coreset_")


def check_score_name(run: RunState, name: Any) -> None:
    """Raise `CoresetError` unless `name` can be a column of every table that `run` produces."""
    if not isinstance(name, str) or not VALID_NAME.fullmatch(name):
        raise CoresetError(
            f"Expected a score name of up to 64 letters, digits, _ and - that starts with a letter, found {name!r:.80}."
        )
    if conflict := find_name_conflict(run, name):
        raise CoresetError(f"The score name {name!r} conflicts with {conflict}. Pass another name.")


def find_name_conflict(run: RunState, name: str) -> str | None:
    """Describe the column that `name` equals, with or without `--column-prefix`. SQL ignores case, so this does too."""
    prefix = run.manifest.options.column_prefix or ""
    spellings = {name.casefold(), (prefix + name).casefold()}
    if name.casefold().startswith(RESERVED_PREFIXES):
        return f"the reserved prefixes {format_list(RESERVED_PREFIXES)}"
    for column in sorted(get_source_columns(run)):
        if column.casefold() in spellings:
            return f"the dataset's column {column!r}"
    descriptions = dict.fromkeys((*SCORE_NAMES, *RESERVED_NAMES), "the reserved column")
    descriptions |= dict.fromkeys(run.table.user_scores.keys() - {name}, "the score")
    for column, description in descriptions.items():
        if not spellings.isdisjoint([column.casefold(), (prefix + column).casefold()]):
            return f"{description} {column!r}"
    return None


def parse_score_values(values: Any, row_count: int) -> np.ndarray:
    """Return `values` as `row_count` float64 values, with NaN for a missing one."""
    array = _to_numpy(values)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        found = f"the shape {array.shape}" if array.ndim else f"a {type(values).__name__}"
        raise CoresetError(f"Expected values to be a sequence with one number for each training row, found {found}.")
    if len(array) != row_count:
        raise CoresetError(
            f"Expected {format_count(row_count, 'value')}, one for each row of the training split, found "
            f"{len(array):,}. Pass None or NaN for a row without a score."
        )
    scores = _to_float64(array)
    if infinite_rows := np.flatnonzero(np.isinf(scores)).tolist():
        raise CoresetError(f"values is infinite at row {format_list(infinite_rows)}. Pass finite numbers, None or NaN.")
    if np.isnan(scores).all():
        raise CoresetError("values has only None and NaN. At least one row needs a score.")
    return scores


def _to_numpy(values: Any) -> np.ndarray:
    if isinstance(values, Column):
        values = values[:]
    if isinstance(values, Iterator):
        values = list(values)
    if isinstance(values, str | bytes | Mapping | Set):
        return np.array(None)
    if hasattr(values, "iloc") and _has_permuted_index(values):
        raise CoresetError(
            "The index of values is a permutation of the row indices, so its order is ambiguous. Pass "
            "values.sort_index() if the index holds the rows, or values.to_numpy() if the values are in row order."
        )
    if isinstance(values, list | tuple):  # With dtype object, a number beside a string is not converted to text.
        return np.array([value.tolist() if hasattr(value, "detach") else value for value in values], object)
    if hasattr(values, "detach"):  # A torch tensor. NumPy has no bfloat16.
        values = values.detach().cpu()
        return (values if values.is_complex() else values.double()).numpy()
    return np.asanyarray(values)


def _has_permuted_index(series: Any) -> bool:
    index = series.index
    is_integer = index.dtype.kind in "iu"
    return is_integer and not index.is_monotonic_increasing and np.array_equal(np.sort(index), np.arange(len(index)))


def _to_float64(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind in "biuf":
        return np.ma.filled(array.astype(np.float64), np.nan)
    is_missing = isna(array)
    for row in np.flatnonzero(~is_missing).tolist():
        if not isinstance(array[row], Real | Decimal | np.bool_):
            found = array[row].item() if isinstance(array[row], np.generic) else array[row]
            raise CoresetError(f"Expected a real number, None or NaN at row {row} of values, found {found!r:.80}.")
    return np.where(is_missing, np.nan, array.astype(object)).astype(np.float64)
