"""Merge the schemas of all splits into one, as a dataset repository requires, without changing any value."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from datasets import ClassLabel, Features, Image, List, Value
from datasets.table import cast_array_to_feature

from hf_coreset.data.columns import is_text
from hf_coreset.errors import CoresetError, summarize_error

IMAGE_TYPE = Image().pa_type


def merge_features(parts: Mapping[str, Features], image_column: str | None) -> Features:
    """Return features that can hold every one of `parts`, whose keys name them in error messages.

    Classes are merged by name, and those of the first part keep their ids. `image_column` becomes an `Image`.
    """
    merged_features: dict[str, Any] = {}
    first_parts: dict[str, str] = {}
    for part, features in parts.items():
        for name, feature in features.items():
            feature = Image() if name == image_column and not isinstance(feature, Image) else feature
            merged = _merge_feature(merged_features.get(name, feature), feature)
            if merged is None:
                raise CoresetError(
                    f"Expected the column {name!r} to have one type, but it is {_format_type(merged_features[name])} "
                    f"in {first_parts[name]} and {_format_type(feature)} in {part}, so a coreset cannot hold both "
                    "unchanged. Cast one of them, as with dataset.cast_column, or remove the column."
                )
            merged_features[name] = Image(merged.mode) if isinstance(merged, Image) else merged
            first_parts.setdefault(name, part)
    return Features(merged_features)


def cast_table(table: pa.Table, source: Features, target: Features, schema: pa.Schema) -> pa.Table:
    """Cast `table` from the features `source` to `target`. A missing column is filled with nulls.

    `schema` is `target.arrow_schema`, which is too slow to compute for each batch.
    """
    columns = {}
    for name, data_type in zip(schema.names, schema.types, strict=True):
        if name not in table.column_names:
            columns[name] = pa.nulls(len(table), data_type)
            continue
        try:
            columns[name] = _cast_column(table[name], source[name], target[name], data_type)
        except (pa.ArrowException, TypeError, ValueError) as error:
            reason = summarize_error(error)
            raise CoresetError(f"The column {name!r} differs between the dataset's files: {reason}") from None
    return pa.table(columns, schema=schema)


def _merge_feature(first: Any, second: Any) -> Any:
    """Return a feature that holds the values of both `first` and `second`, or None if there is none."""
    if first == second or second == Value("null") or (isinstance(first, Image) and isinstance(second, Image)):
        return first
    if first == Value("null"):
        return second
    if isinstance(first, List) and isinstance(second, List):
        element = _merge_feature(first.feature, second.feature)
        return element and List(element, first.length if first.length == second.length else -1)
    if isinstance(first, ClassLabel) and isinstance(second, ClassLabel):
        return ClassLabel(names=list(dict.fromkeys([*first.names, *second.names])))
    if not isinstance(first, Value | ClassLabel) or not isinstance(second, Value | ClassLabel):
        return None
    data_types = (first.pa_type, second.pa_type)
    if all(map(pa.types.is_integer, data_types)):  # Plain integers beside a `ClassLabel` are its ids.
        return next((feature for feature in (first, second) if isinstance(feature, ClassLabel)), Value("int64"))
    if all(map(pa.types.is_floating, data_types)):
        return Value("float64")
    return Value("large_string") if all(map(is_text, data_types)) else None


def _cast_column(column: pa.ChunkedArray, source: Any, target: Any, data_type: pa.DataType) -> Any:
    """Cast `column` from the feature `source` to `target`, whose Arrow type is `data_type`."""
    if column.null_count == len(column):
        return pa.nulls(len(column), data_type)
    if isinstance(target, Image):
        return _cast_to_images(column)
    if source == target and column.type == data_type:
        return column
    if _merge_feature(target, source) != target:
        raise TypeError(f"expected {_format_type(target)}, found {_format_type(source)}.")
    if isinstance(source, ClassLabel):
        ids = pa.array([target.str2int(name) for name in source.names], pa.int64())
        return pc.if_else(pc.less(column, 0), column, ids.take(pc.max_element_wise(column, 0, skip_nulls=False)))
    if isinstance(source, List) and source.feature != target.feature:
        lists = column.combine_chunks().cast(pa.list_(column.type.value_type))
        values = _cast_column(pa.chunked_array([lists.values]), source.feature, target.feature, data_type.value_type)
        values = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
        offsets = pa.array(lists.offsets.to_numpy())
        return pa.ListArray.from_arrays(offsets, values, mask=lists.is_null()).cast(data_type)
    return column.cast(data_type) if isinstance(target, Value | ClassLabel) else cast_array_to_feature(column, target)


def _cast_to_images(column: pa.ChunkedArray) -> Any:
    """Cast a column of structs, encoded bytes or paths to `IMAGE_TYPE`."""
    if column.type == IMAGE_TYPE:
        return column
    if pa.types.is_struct(column.type):
        children = [pc.struct_field(column, name) for name in ("bytes", "path")]
    else:
        nulls = pa.chunked_array([pa.nulls(len(column))])
        children = [nulls, column] if is_text(column.type) else [column, nulls]
    arrays = [child.cast(field.type).combine_chunks() for child, field in zip(children, IMAGE_TYPE, strict=True)]
    return pa.StructArray.from_arrays(arrays, fields=list(IMAGE_TYPE), mask=column.is_null().combine_chunks())


def _format_type(feature: Any) -> str:
    if isinstance(feature, ClassLabel):
        return f"a ClassLabel of {len(feature.names)} classes"
    return feature.dtype if isinstance(feature, Value) else str(feature)[:80]
