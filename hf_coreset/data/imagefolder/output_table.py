"""Convert the labels and the other columns of the label files to an Arrow table with one row per image."""

from typing import Any

import pyarrow as pa
from datasets import ClassLabel, Features, List

from hf_coreset.data.imagefolder.cell_values import is_number, to_arrow_array, to_strings
from hf_coreset.data.imagefolder.label_inference import InferredLabels
from hf_coreset.data.imagefolder.label_mapping import LabelMapping
from hf_coreset.data.imagefolder.label_selection import DIRECTORY_COLUMN
from hf_coreset.data.imagefolder.metadata_columns import Column
from hf_coreset.data.label_cells import find_separator

IMAGE_COLUMN = "image"


def choose_label_name(labels: LabelMapping, label_option: str | None) -> str:
    """Return the name of the output column for `labels`. `label_option` is the value of --label-column."""
    if len(labels.columns) == 1 and (labels.columns[0].has_header or label_option):
        return "label" if labels.columns[0].name == IMAGE_COLUMN else labels.columns[0].name
    return DIRECTORY_COLUMN if label_option == DIRECTORY_COLUMN else "label"


def build_table(images: list[str], inferred: InferredLabels, label_name: str | None) -> tuple[pa.Table, Features]:
    """Return a table of the labels and the other columns that have a header and one value per image, and its features.

    A column whose name is `label_name` or `IMAGE_COLUMN` gets the suffix `_original`.
    """
    labels = inferred.labels
    values = {}
    for column in inferred.columns:
        is_redundant = labels and _is_redundant(column, labels, label_name)
        if column.has_header and not column.multiple_cells and not is_redundant:
            name = f"{column.name}_original" if column.name in (label_name, IMAGE_COLUMN) else column.name
            values[name] = column.cast_cells(list(map(column.raw_cells.get, images)))
    label_features = {}
    if labels and label_name and len(labels.columns) == 1:
        values[label_name] = _cast_labels(labels, images)
    elif labels and label_name:
        values[label_name], label_features[label_name] = _encode_labels(labels, images)
    table = pa.table({name: to_arrow_array(cells) for name, cells in values.items()})
    return table, Features({**Features.from_arrow_schema(table.schema), **label_features})


def _is_redundant(column: Column, labels: LabelMapping, label_name: str | None) -> bool:
    """Return whether `column` is the source of `labels` or has their name, and has no information beyond them."""
    if labels.columns == [column]:
        return column.cells.keys() <= labels.cells.keys()
    pairs = ((cell, labels.cells.get(image)) for image, cell in column.cells.items())
    return column.name == label_name and all(cell is None or str(cell) == str(label) for cell, label in pairs)


def _encode_labels(labels: LabelMapping, images: list[str]) -> tuple[list[Any], Any]:
    """Return the class ids of `images`, and a `ClassLabel` feature or a `List` of one."""
    cells = list(map(labels.cells.get, images))
    lists = [cell if cell is None or isinstance(cell, list) else [str(cell)] for cell in cells]
    used_names = sorted({name for cell in lists for name in cell or ()})
    names = list(dict.fromkeys([*(column.title for column in labels.columns), *used_names]))
    class_ids = {name: class_id for class_id, name in enumerate(names)}
    if any(isinstance(cell, list) for cell in cells):
        return [cell and [class_ids[name] for name in cell] for cell in lists], List(ClassLabel(names=names))
    return [cell and class_ids[cell[0]] for cell in lists], ClassLabel(names=names)


def _cast_labels(labels: LabelMapping, images: list[str]) -> list[Any]:
    """Return the labels of `images` from a single column, with the type that they have in the file."""
    cells = list(map(labels.cells.get, images))
    values = labels.columns[0].cast_cells(cells)
    non_null_values = [value for value in values if value is not None]
    if not non_null_values or isinstance(non_null_values[0], list | dict):
        return values
    distinct = set(non_null_values)
    if all(map(is_number, distinct)) and any(float(value) % 1 for value in distinct):
        # Classes such as 1.1 and 1.10 repeat, or differ only as strings. Regression targets do neither.
        is_categorical = 2 * len(distinct) <= len(non_null_values) or len(set(map(float, distinct))) < len(distinct)
        return to_strings(cells) if is_categorical else [cell if cell is None else float(cell) for cell in cells]
    if isinstance(non_null_values[0], str) and find_separator(distinct, labels.columns[0].name == "tags"):
        # In a column of joined labels, an empty cell is an empty list. An unlisted image remains null.
        return [value or ("" if image in labels.cells else None) for image, value in zip(images, values, strict=True)]
    return values
