"""The labels of one source, and the operations that correct them and extend them with other sources."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Self

import numpy as np

from hf_coreset.data.columns import LABEL_NAMES
from hf_coreset.data.imagefolder.cell_values import parse_flag, parse_lists, strip_zero_padding
from hf_coreset.data.imagefolder.grouping import group_by
from hf_coreset.data.imagefolder.metadata_columns import MIN_PLACEHOLDER_ROWS, Column, has_bounding_boxes
from hf_coreset.data.imagefolder.split_directories import SPLIT_LIKE_WORDS
from hf_coreset.data.imagefolder.split_inference import InferredSplits
from hf_coreset.data.split_names import has_word, is_evaluation_split
from hf_coreset.data.targets import has_multi_label_rows
from hf_coreset.formatting import format_count, format_list

DIRECTORY_SOURCE = "the directories"
FILE_NAME_SOURCE = "the file names"


@dataclass(frozen=True)
class LabelMapping:
    cells: dict[str, Any]  # By image. None for an image that is listed with an empty cell.
    sources: list[str]  # The paths of label files, DIRECTORY_SOURCE or FILE_NAME_SOURCE.
    columns: Sequence[Column] = ()  # The label column, or one indicator column per class.

    @classmethod
    def from_columns(cls, columns: list[Column], multi_label: bool | None = None) -> Self:
        """Read the labels in `columns`. With `multi_label`, each line of an image adds one label."""
        sources = list(dict.fromkeys(path for column in columns for path in column.paths))
        if len(columns) > 1:
            return cls(_merge_indicator_columns(columns), sources, columns)
        column = columns[0]
        cells = dict(zip(column.cells, parse_lists(list(column.cells.values())), strict=True))
        if multi_label and column.multiple_cells:
            cells = {image: cell if cell is None else [cell] for image, cell in cells.items()} | column.multiple_cells
        return cls(cells, sources, columns)

    @property
    def non_null_cells(self) -> dict[str, Any]:
        return {image: cell for image, cell in self.cells.items() if cell is not None}

    def index_by_match_key(self) -> dict[str, Any]:
        return {_to_match_key(cell): cell for cell in self.cells.values() if cell is not None}

    def map_classes_to(self, other: "LabelMapping") -> dict[str, Any]:
        """Return `other`'s label for each label's string, or an empty dict unless their common images pair them 1:1."""
        pairs = ((cell, other.cells.get(image)) for image, cell in self.non_null_cells.items())
        targets = {(str(cell), str(target)): target for cell, target in pairs if target is not None}
        class_map = {text: target for (text, _), target in targets.items()}
        return class_map if len(targets) == len(class_map) == len({text for _, text in targets}) else {}


def drop_placeholders(labels: LabelMapping, splits: InferredSplits) -> tuple[LabelMapping, dict[str, Any]]:
    """Return `labels` without the held-out splits whose label is constant, and that label for each such split.

    Any non-training split whose cells are all empty is removed too. Labels from paths are never placeholders.
    """
    constants = {}
    for split, images in group_by(labels.cells if labels.columns else (), splits.split_by_image.__getitem__).items():
        cells = [labels.cells[image] for image in images]
        is_held_out = is_evaluation_split(split) or has_word(split, SPLIT_LIKE_WORDS - {"extra"})
        is_constant = len(cells) >= MIN_PLACEHOLDER_ROWS and all(cell == cells[0] for cell in cells)
        if is_constant and split != splits.training_split and (is_held_out or cells[0] is None):
            constants[split] = cells[0]
    remaining = {image: cell for image, cell in labels.cells.items() if splits.split_by_image[image] not in constants}
    return replace(labels, cells=remaining), {split: cell for split, cell in constants.items() if cell is not None}


def extend_labels(labels: LabelMapping, fallback: LabelMapping, splits: InferredSplits) -> LabelMapping:
    """Add the images that only `fallback` labels, if more than half of their labels map to a class of `labels`."""
    fallback_cells = fallback.non_null_cells
    new_images = fallback_cells.keys() - labels.cells.keys()
    if not new_images:
        return labels
    labelled_images = labels.non_null_cells.keys()
    has_overlap = not labelled_images.isdisjoint(fallback_cells)
    if has_overlap or not fallback.columns:  # An image that the label file of its split omits remains unlabelled.
        labelled_splits = {splits.split_by_image[image] for image in labelled_images}
        new_images = {image for image in new_images if splits.split_by_image[image] not in labelled_splits}
    if has_overlap:
        class_map = fallback.map_classes_to(labels)
    else:
        classes = labels.index_by_match_key()
        texts = set(map(str, fallback_cells.values()))
        class_map = {text: classes[key] for text in texts if (key := _to_match_key(text)) in classes}
    if 2 * sum(str(fallback_cells[image]) in class_map for image in new_images) <= len(new_images):
        return labels
    new_cells = {image: class_map.get(str(cell), cell) for image, cell in fallback_cells.items() if image in new_images}
    return replace(labels, cells=labels.cells | new_cells, sources=labels.sources + fallback.sources)


def list_fallback_labels(labels: LabelMapping, columns: list[Column]) -> list[LabelMapping]:
    """Return the `columns` that could continue `labels` under another title, the most likely first."""
    classes = labels.index_by_match_key()
    indicators = [column for column in columns if column.has_header and _to_match_key(column.title) in classes]
    fallbacks = [LabelMapping.from_columns(indicators)] if len(indicators) > 1 and not labels.columns else []
    for column in sorted(columns, key=lambda column: not column.has_label_word):
        if column.multiple_cells or column in labels.columns or column.cells.keys() <= labels.cells.keys():
            continue
        if labels.cells.keys().isdisjoint(column.cells):  # Any column of small integers would match numeric classes.
            is_plausible = column.is_plausible_label or not (column.has_header or has_bounding_boxes(column.files[0]))
        else:  # An overlapping column may have the ids of the directories, but not those of another column.
            is_plausible = not labels.columns
        if is_plausible:
            fallbacks.append(LabelMapping.from_columns([column]))
    return fallbacks


def apply_corrections(labels: LabelMapping, columns: list[Column]) -> tuple[LabelMapping, list[str]]:
    """Override `labels` from paths with each label column, even one that lists few images. Return notes too."""
    classes = labels.index_by_match_key()
    notes = []
    for column in columns:
        if not column.has_header or column.name not in LABEL_NAMES or column.multiple_cells:
            continue
        cells = {image: classes[key] for image, cell in column.cells.items() if (key := _to_match_key(cell)) in classes}
        corrections = {image: cell for image, cell in cells.items() if labels.cells.get(image, cell) != cell}
        is_placeholder = len(cells) >= MIN_PLACEHOLDER_ROWS and len(set(cells.values())) == 1
        if corrections and 2 * len(cells) > len(column.cells) and not is_placeholder:
            labels = replace(labels, cells=labels.cells | corrections)
            image_count = format_count(len(corrections), "image")
            notes.append(f"{format_list(column.paths, 2)} overrides {labels.sources[0]} for {image_count}")
    return labels, notes


def _to_match_key(cell: Any) -> str:
    """Return a key under which `Cat` equals `cat`, and the class 7 equals the directory 00007."""
    return strip_zero_padding(str(cell).lower())


def _merge_indicator_columns(columns: list[Column]) -> dict[str, Any]:
    """Return each image's list of classes, or its single class if `columns` are one-hot."""
    images = (image for column in columns for image, cell in column.cells.items() if cell is not None)
    classes: dict[str, list[str]] = {image: [] for image in dict.fromkeys(images)}
    for column in columns:
        texts = list(map(str, column.cells.values()))
        true_texts = {text for text in set(texts) if parse_flag(text) == 1}
        for image in compress(column.cells, map(true_texts.__contains__, texts)):
            classes[image].append(column.title)
    if has_multi_label_rows(np.array([len(names) for names in classes.values()]), are_vectors=True):
        return classes
    return {image: names[0] if names else None for image, names in classes.items()}
