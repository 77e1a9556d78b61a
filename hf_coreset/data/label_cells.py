"""Parse cells that may hold multiple labels: lists, multi-hot vectors and delimited text."""

from collections import Counter
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hf_coreset.data.columns import is_list, is_text, to_indicator_mask

SEPARATORS = ("|", ";", ",", " ")
LARGE_CLASS_COUNT = 20  # Among this many classes, one name that consists of other names is a coincidence.


def find_separator(cells: Collection[str], is_multi_label: bool = False) -> str | None:
    """Return the separator that joins labels in the distinct `cells`, or None if each is a single label.

    If `is_multi_label`, the first separator that occurs is accepted without further evidence.
    """
    trimmed = {cell.strip() for cell in cells} - {""}
    candidates = (separator for separator in SEPARATORS if any(separator in cell for cell in trimmed))
    return next((separator for separator in candidates if is_multi_label or _is_separator(separator, trimmed)), None)


def detect_multi_hot_width(column: pa.ChunkedArray, class_names: list[str] | None) -> int:
    """Return the length of the multi-hot vectors in `column`, or 0 if it holds other values."""
    if not is_list(column.type) or is_text(column.type.value_type):
        return 0
    lengths = pc.unique(pc.list_value_length(column)).drop_null().to_pylist()
    if len(lengths) != 1 or not set(pc.unique(pc.list_flatten(column)).drop_null().to_pylist()) <= {0, 1}:
        return 0
    are_class_ids = lengths[0] < 2 or (lengths[0] == 2 and class_names is not None and len(class_names) > 2)
    return 0 if are_class_ids else lengths[0]


def flatten_labels(
    column: pa.ChunkedArray, separator: str | None = None, is_multi_hot: bool = False
) -> tuple[np.ndarray, pa.ChunkedArray]:
    """Return the offset of each row's labels, and all labels as one column of integers, booleans or strings."""
    if separator:
        column = pc.split_pattern(column.cast(pa.string()), separator)
    if not is_list(column.type):
        return np.arange(len(column) + 1), _cast_labels(column)
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    row_indices = np.repeat(np.arange(len(column)), lengths)
    labels = pc.list_flatten(column)
    if is_multi_hot:
        is_present = to_indicator_mask(labels)
        labels = pa.chunked_array([np.arange(len(row_indices)) - (np.cumsum(lengths) - lengths)[row_indices]])
    elif separator:
        labels = pc.utf8_trim_whitespace(labels)
        is_present = pc.not_equal(labels, "").to_numpy()
    else:
        is_present = labels.is_valid().to_numpy()
    return compute_offsets(row_indices[is_present], len(column)), _cast_labels(labels.filter(is_present))


def compute_offsets(row_indices: np.ndarray, row_count: int) -> np.ndarray:
    """Return the CSR offsets of `row_count` rows in the sorted array `row_indices`."""
    return np.append(0, np.cumsum(np.bincount(row_indices, minlength=row_count)))


def _is_separator(separator: str, cells: set[str]) -> bool:
    """Return whether `separator` joins labels, unlike the space in `red oak` or the comma in `tench, Tinca tinca`."""
    if separator == "|":
        return True
    token_sets = [{token.strip() for token in cell.split(separator)} - {""} for cell in cells]
    token_counts = Counter(token for tokens in token_sets for token in tokens)
    has_repeated_tokens = max(token_counts.values(), default=0) > 1
    if separator == ";" or (separator == "," and not any(", " in cell for cell in cells)):
        return has_repeated_tokens
    joined = [tokens for tokens, cell in zip(token_sets, cells, strict=True) if separator in cell]
    single_labels = {cell for cell in cells if separator not in cell}
    tokens_occur_alone = 2 * sum(tokens <= single_labels for tokens in joined) > len(joined)
    distinct_size_count = len(set(map(len, token_sets)))
    are_combinations = len(cells) > 1.5 * len(token_counts)
    if separator == ",":
        return tokens_occur_alone or (are_combinations and distinct_size_count > 1)
    # If labels are numbers, or join their words with underscores, a space can only be a separator.
    uses_underscores = 2 * sum(any("_" in token for token in tokens) for tokens in joined) >= len(joined)
    return (
        (tokens_occur_alone and (len(joined) > 1 or len(single_labels) < LARGE_CLASS_COUNT))
        or (all(map(str.isdecimal, token_counts)) and (distinct_size_count > 1 or has_repeated_tokens))
        or ((are_combinations or (has_repeated_tokens and uses_underscores)) and distinct_size_count > 2)
    )


def _cast_labels(labels: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast `labels` to int64, bool or string. NaN becomes null, and a fraction raises `ArrowInvalid`."""
    if pa.types.is_floating(labels.type):
        return pc.if_else(pc.is_nan(labels), None, labels).cast(pa.int64())
    if pa.types.is_integer(labels.type):
        return labels.cast(pa.int64())
    return labels if pa.types.is_boolean(labels.type) else labels.cast(pa.string())
