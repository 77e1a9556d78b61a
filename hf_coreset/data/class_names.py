"""Normalize labels that denote the same class, and disambiguate classes that have the same name."""

import unicodedata
from collections.abc import Sequence
from itertools import count

import pyarrow as pa
import pyarrow.compute as pc

from hf_coreset.data.columns import is_list, is_text

# Zero-width space, word joiner, byte-order mark and soft hyphen. Joiners such as U+200D are part of a word's spelling.
INVISIBLE_CHARACTERS = dict.fromkeys(map(ord, "\u200b\u2060\ufeff\u00ad"))


def normalize_label(label: str) -> str:
    """Return `label` in NFC, trimmed, without invisible characters, and with one space for each run of whitespace."""
    return " ".join(unicodedata.normalize("NFC", label.translate(INVISIBLE_CHARACTERS)).split())


def normalize_label_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Apply `normalize_label` to a column of strings or of lists of strings. Other columns are returned as they are."""
    if is_list(column.type) and is_text(column.type.value_type):
        lists = column.combine_chunks().cast(pa.list_(pa.string()))
        labels = normalize_label_column(pa.chunked_array([lists.values])).combine_chunks()
        return pa.chunked_array([pa.ListArray.from_arrays(lists.offsets.to_numpy(), labels, mask=lists.is_null())])
    if not is_text(column.type):
        return column
    column = column.cast(pa.string())
    distinct_labels = pc.unique(column).drop_null()
    normalized_labels = pa.array(map(normalize_label, distinct_labels.to_pylist()), pa.string())
    return pa.chunked_array([normalized_labels]).take(pc.index_in(column, distinct_labels))


def disambiguate_class_names(names: Sequence[str]) -> list[str]:
    """Number the repeats of a name: ImageNet's two classes `crane` become `crane` and `crane (2)`."""
    original_names = set(names)
    unique_names: dict[str, None] = {}
    for name in names:
        unique_name = name
        suffixes = count(2)
        while unique_name in unique_names or (unique_name != name and unique_name in original_names):
            unique_name = f"{name} ({next(suffixes)})"
        unique_names[unique_name] = None
    return list(unique_names)
