"""Detect the image column and the label column of a table: by type first, then by name, then by values."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import ClassLabel, Dataset, Features, Image

from hf_coreset import private_api
from hf_coreset.data.decision_column import ColumnReader, is_decision_column
from hf_coreset.data.file_tree import is_image
from hf_coreset.data.split_names import has_word, split_words
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import format_list

IMAGE_NAMES = ("image", "img", "jpg", "png", "jpeg", "webp")
LABEL_NAMES = (
    *("label", "labels", "fine_label", "cls", "class", "class_name", "class_id", "classid", "target", "category"),
    *("category_id", "classes"),
)
# Weaker evidence than `LABEL_NAMES`: one word of a name such as `Finding Labels`.
LABEL_WORDS = {"label", "labels", "class", "classname", "category", "target", "tags", "choice", "choices", "diagnosis"}
# Words that describe the file, its author or a model's output.
NON_LABEL_WORDS = {
    *("width", "height", "size", "channels", "format", "xmin", "xmax", "ymin", "ymax", "bbox", "fold", "kfold"),
    *("annotator", "photographer", "author", "license", "url", "date", "timestamp", "created", "updated", "patient"),
    *("split", "pred", "predicted", "prediction", "predictions", "confidence"),
}
ID_WORDS = {"id", "idx", "index", "number", "code"}
# The columns that an export of this package adds, after any prefix.
ADDED_COLUMN = re.compile(r"(suggested_label|label_quality|audit_flag|copy_group|(in_coreset|drop_reason)[\w.-]*)$")
MIN_ONE_HOT_FRACTION = 0.9
BINARY_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())
LabelColumn = str | list[str]  # One column, or one indicator column of 0 and 1 for each class.


def read_column(dataset: Dataset, name: str) -> pa.ChunkedArray:
    """Return the column `name` in row order, without decoding, transforms or row-by-row access."""
    row_indices = private_api.get_row_indices(dataset)
    return dataset.data.column(name) if row_indices is None else dataset.data.column(name).take(row_indices)


def list_image_columns(features: Features) -> list[str]:
    return [name for name, feature in features.items() if isinstance(feature, Image)]


def find_image_column(features: Features, read_first_value: Callable[[str], Any], requested: str | None) -> str:
    """Return the `requested` column, or else the column of type Image, of encoded bytes or of image paths."""
    fields = [field for field in features.arrow_schema if not field.name.startswith("__")]
    struct_columns = [field.name for field in fields if _is_image_struct(field.type)]
    binary_columns = [field.name for field in fields if field.type in BINARY_TYPES]
    text_columns = [field.name for field in fields if is_text(field.type)]
    if requested in (*struct_columns, *binary_columns, *text_columns):
        return str(requested)
    candidates = list_image_columns(features) or struct_columns or binary_columns
    candidates = candidates or [name for name in text_columns if is_image(read_first_value(name) or "")]
    if not candidates:
        raise CoresetError(
            f"Expected a column of type Image, or of image bytes or paths, found {format_features(features)}. "
            "Arrays such as multispectral bands are not supported."
        )
    advice = f"Pass --image-column with one of: {format_list(candidates)}."
    if requested is not None:
        raise CoresetError(f"There is no image column {requested!r}. {advice}")
    name_matches = [name for standard_name in IMAGE_NAMES for name in candidates if name.lower() == standard_name]
    if not name_matches and len(candidates) > 1:
        raise CoresetError(f"Found {len(candidates)} image columns. {advice}")
    return (name_matches or candidates)[0]


def find_label_column(features: Features, read: ColumnReader, requested: LabelColumn | None) -> LabelColumn | None:
    """Return the `requested` column or comma-separated columns, or else the only candidate, or None without any."""
    if requested is None:
        candidates = prefer_class_ids(find_label_candidates(features, read), features, read)
        if len(candidates) > 1:
            choices = format_list([column if isinstance(column, str) else ",".join(column) for column in candidates])
            raise CoresetError(
                f"Found {len(candidates)} columns that could be the label: {choices}. "
                "Pass --label-column with one of them."
            )
        return candidates[0] if candidates else None
    names = requested
    if isinstance(names, str):
        names = [names] if names in features else names.split(",")
    if not set(names) <= set(features):
        choices = format_list([*features], 20)
        raise CoresetError(f"There is no column {requested!r}. Pass --label-column with one of: {choices}.")
    return names if len(names) > 1 else names[0]


def find_label_candidates(features: Features, read: ColumnReader) -> list[LabelColumn]:
    """Return the columns most likely to be the label. Values are read only if names and types are inconclusive."""
    names = [name for name in features if not isinstance(features[name], Image) and not _is_generated(name, features)]
    name_matches = [name for standard_name in LABEL_NAMES for name in names if name.lower() == standard_name]
    type_matches = [name for name in names if get_class_names(features[name]) is not None]
    is_called_label = bool(name_matches) and name_matches[0].lower() in ("label", "labels")
    if full_matches := [name for name in name_matches if name in type_matches]:
        return [full_matches[0]]
    if type_matches and not is_called_label:
        return [*type_matches]
    if is_called_label or (name_matches and not is_numeric(features.arrow_schema.field(name_matches[0]).type)):
        return [name_matches[0]]
    names = [name for name in names if not is_decision_column(name, features, read)]
    return _find_candidates_by_values(features.arrow_schema, read, names, name_matches)


def prefer_class_ids(candidates: list[LabelColumn], features: Features, read: ColumnReader) -> list[LabelColumn]:
    """Avoid a column of class names that would merge classes, such as ImageNet's two classes named `crane`.

    An id column with the same stem, such as `class_id` for `class_name`, replaces it. Any other id column becomes a
    second candidate.
    """
    types = {field.name: field.type for field in features.arrow_schema}
    name_column = candidates[0] if len(candidates) == 1 else None
    if not isinstance(name_column, str) or not is_text(types[name_column]):
        return candidates
    name_stem = set(split_words(name_column)) - {"name", "text"}
    for column, data_type in types.items():
        id_stem = set(split_words(column)) - ID_WORDS if has_word(column, ID_WORDS) else set()
        is_class_id = (
            bool(id_stem & (name_stem | LABEL_WORDS))
            or column.lower() in ("wnid", "synset")
            or (column.lower() in LABEL_NAMES and is_numeric(data_type))
        )
        if is_class_id and not pa.types.is_nested(data_type) and has_ambiguous_names(read(column), read(name_column)):
            return [column] if id_stem == name_stem else [name_column, column]
    return candidates


def has_ambiguous_names(ids: pa.ChunkedArray | pa.Array, names: pa.ChunkedArray | pa.Array) -> bool:
    """Return whether each of `ids` has one name, and up to half of `names` have multiple ids.

    If more names have multiple ids, they are superclasses rather than class names.
    """
    table = pa.table({"id": ids, "name": names}).drop_null()
    pairs = table.group_by(["id", "name"]).aggregate([])
    if not len(pairs) == len(pc.unique(pairs["id"])) <= len(table) / 2:
        return False
    id_counts = pc.value_counts(pairs["name"]).field("counts").to_numpy()
    return 0 < int(np.sum(id_counts > 1)) <= len(id_counts) / 2


def get_class_names(feature: Any) -> list[str] | None:
    """Return the names of a `ClassLabel` or of a list of them, or None for any other `feature`."""
    feature = getattr(feature, "feature", feature)
    return list(feature.names) if isinstance(feature, ClassLabel) else None


def to_indicator_mask(column: pa.ChunkedArray) -> np.ndarray:
    """Return where `column` equals 1. Datasets mark an absent class with 0, -1 or null."""
    return pc.equal(column.cast(pa.float32()), 1).fill_null(False).to_numpy()


def is_list(data_type: pa.DataType) -> bool:
    return pa.types.is_list(data_type) or pa.types.is_large_list(data_type) or pa.types.is_fixed_size_list(data_type)


def is_text(data_type: pa.DataType) -> bool:
    return data_type in (pa.string(), pa.large_string(), pa.string_view())


def is_numeric(data_type: pa.DataType) -> bool:
    return pa.types.is_integer(data_type) or pa.types.is_floating(data_type) or pa.types.is_boolean(data_type)


def format_features(features: Features) -> str:
    types = {name: "struct" if isinstance(type_, dict) else type(type_).__name__ for name, type_ in features.items()}
    return format_list([f"{name} ({type_name})" for name, type_name in types.items()], 20)


def _is_image_struct(data_type: pa.DataType) -> bool:
    return pa.types.is_struct(data_type) and set(data_type.names) == {"bytes", "path"}


def _is_generated(name: str, features: Features) -> bool:
    """Return whether a file format or an export of this package added the column `name`."""
    _, marker, original_name = name.partition("original_")
    return name.startswith("__") or bool(ADDED_COLUMN.search(name)) or bool(marker and original_name in features)


def _find_candidates_by_values(
    schema: pa.Schema, read: ColumnReader, names: list[str], name_matches: list[str]
) -> list[LabelColumn]:
    """Return the label candidates among the columns `names`.

    `name_matches` are numeric columns in `LABEL_NAMES`. Such a column, as `target`, may be one indicator among others.
    """
    numeric_names = [name for name in names if is_numeric(schema.field(name).type)]
    indicators = {name: to_indicator_mask(read(name)) for name in numeric_names if _is_indicator(read(name))}
    are_matches_indicators = set(name_matches) <= set(indicators)
    if are_matches_indicators and _is_one_hot(list(indicators.values())):
        return [list(indicators)]
    if name_matches:
        return [name_matches[0], *([list(indicators)] if are_matches_indicators and len(indicators) > 2 else [])]
    plausible = [name for name in names if not has_word(name, NON_LABEL_WORDS)]
    groups = _group_indicators({name: mask for name, mask in indicators.items() if name in plausible})
    if len(groups) == 1 and _is_one_hot([indicators[name] for name in groups[0]]):
        return [groups[0]]
    grouped = {name for group in groups for name in group}
    categorical = [name for name in plausible if name not in grouped and _is_categorical(schema.field(name), read)]
    if word_matches := [name for name in categorical if has_word(name, LABEL_WORDS)]:
        return [*_drop_redundant_ids(word_matches, read)]
    return [*_drop_redundant_ids(categorical, read), *groups]


def _is_indicator(column: pa.ChunkedArray) -> bool:
    values = set(pc.unique(column).drop_null().to_pylist())
    is_always_set = values == {1} and not column.null_count
    return bool(values) and values <= {0, 1, -1} and not is_always_set


def _is_one_hot(masks: list[np.ndarray]) -> bool:
    """Return whether at least `MIN_ONE_HOT_FRACTION` of the rows are in one of `masks`, and none is in more."""
    if sum(mask.any() for mask in masks) < 2:
        return False
    label_counts = np.sum(masks, axis=0)
    return bool(label_counts.max() == 1 and label_counts.mean() >= MIN_ONE_HOT_FRACTION)


def _group_indicators(masks: dict[str, np.ndarray]) -> list[list[str]]:
    """Return the sets of indicator columns that could be the label.

    These are all columns, and any one-hot set that remains without one column, such as `is_blurry`.
    """
    if sum(mask.any() for mask in masks.values()) < 2:
        return []
    row_sums = np.sum(list(masks.values()), axis=0)
    extras = [name for name, mask in masks.items() if len(masks) > 2 and mask.any() and np.all(row_sums - mask == 1)]
    return [*([name for name in masks if name != extra] for extra in extras), list(masks)]


def _is_categorical(field: pa.Field, read: ColumnReader) -> bool:
    if is_list(field.type):
        value_type = field.type.value_type
        return is_text(value_type) or (pa.types.is_integer(value_type) and has_word(field.name, LABEL_WORDS))
    if not (pa.types.is_integer(field.type) or pa.types.is_boolean(field.type) or is_text(field.type)):
        return False
    column = read(field.name)
    max_distinct_count = len(column) - 1 if has_word(field.name, LABEL_WORDS) else len(column) / 2
    return 2 <= pc.count_distinct(column).as_py() <= max_distinct_count


def _drop_redundant_ids(names: list[str], read: ColumnReader) -> list[str]:
    """Drop each numeric column that maps one-to-one to a text column, such as `species_id` beside `species`."""

    def is_one_to_one(first_name: str, second_name: str) -> bool:
        pairs = pa.table({"a": read(first_name), "b": read(second_name)}).group_by(["a", "b"]).aggregate([])
        return len(pairs) == len(pc.unique(pairs["a"])) == len(pc.unique(pairs["b"]))

    text_names = [name for name in names if is_text(read(name).type)]
    id_names = [name for name in names if is_numeric(read(name).type)]
    return [name for name in names if name not in id_names or not any(is_one_to_one(name, text) for text in text_names)]
