"""The entry point, which runs the five stages, assembles their results and describes what was omitted.

The `imagefolder` loader of `datasets` treats `train` or `test` anywhere in a path as a split and drops files silently,
so it is not used.
"""

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa
from datasets import Features

from hf_coreset.data.file_tree import FileTree, is_image
from hf_coreset.data.imagefolder.directory_layout import DirectoryLayout, parse_directory_layout
from hf_coreset.data.imagefolder.exclusion import exclude_files
from hf_coreset.data.imagefolder.grouping import group_by
from hf_coreset.data.imagefolder.label_inference import InferredLabels, infer_labels
from hf_coreset.data.imagefolder.label_mapping import DIRECTORY_SOURCE
from hf_coreset.data.imagefolder.metadata_files import MetadataFiles, is_likely_label_file, parse_metadata_files
from hf_coreset.data.imagefolder.output_table import build_table, choose_label_name
from hf_coreset.data.imagefolder.split_inference import InferredSplits, infer_splits
from hf_coreset.data.split_names import infer_role
from hf_coreset.formatting import format_count, format_list, quote_arguments
from hf_coreset.options import ReadingOptions


@dataclass(frozen=True)
class ImageFolder:
    images: dict[str, list[str]]  # The paths, by split, with the training splits first.
    tables: dict[str, pa.Table]  # The other columns of the same rows, by split.
    features: Features  # The features of `tables`.
    label_column: str | None
    missing_labels_message: str  # The error message for a caller that requires labels, if `label_column` is None.
    notes: list[str]


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Disable the garbage collector. The many small lists of a table would trigger it for a third of the run time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_pause_garbage_collection()
def read_image_folder(
    tree: FileTree, options: ReadingOptions, declared_splits: Mapping[str, str], allow_ambiguous: bool
) -> ImageFolder:
    """Read the images in `tree` as a dataset. `declared_splits` has the dataset card's splits, by image.

    `allow_ambiguous` accepts ambiguous class directories, for a dataset that is then verified against a stored run.
    """
    images, notes = exclude_files(tree)
    layout = parse_directory_layout(images, options.label_from_name, declared_splits, tree.reading_version)
    metadata = parse_metadata_files(tree, images, options.labels or ())
    splits = infer_splits(layout, metadata.label_files, declared_splits, options)
    inferred = infer_labels(tree, layout, metadata, splits, options, allow_ambiguous)

    label_column = choose_label_name(inferred.labels, options.label_column) if inferred.labels else None
    table, features = build_table(images, inferred, label_column)
    rows_by_split = group_by(range(len(images)), lambda row: splits.split_by_image[images[row]])
    split_order = sorted(rows_by_split, key=lambda split: (infer_role(split) != "train", split))
    if inferred.labels and set(inferred.labels.sources) != {DIRECTORY_SOURCE}:
        notes = [f"The labels are from {format_list(list(dict.fromkeys(inferred.labels.sources)), 3)}", *notes]
    return ImageFolder(
        images={split: [images[row] for row in rows_by_split[split]] for split in split_order},
        tables={split: table.take(rows_by_split[split]) if table.num_columns else table for split in split_order},
        features=features,
        label_column=label_column or None,
        missing_labels_message=_describe_missing_labels(len(images), metadata, splits, inferred),
        notes=notes + splits.notes + inferred.notes + _describe_omissions(tree, layout, splits, inferred),
    )


def _describe_omissions(
    tree: FileTree, layout: DirectoryLayout, splits: InferredSplits, inferred: InferredLabels
) -> list[str]:
    """Return notes on unlabelled images, missing files, and excluded columns and files."""
    labels = inferred.labels
    label_columns = labels.columns if labels else ()
    unlisted_images = []
    if labels and (label_columns or layout.pattern_labels):
        labelled_splits = {splits.split_by_image[image] for image in labels.non_null_cells}
        images = (image for image in layout.split_by_image if image not in labels.cells)
        unlisted_images = [image for image in images if splits.split_by_image[image] in labelled_splits]
    reason = "no label file lists them" if label_columns else "--label-from-name does not match"
    missing_paths = list(dict.fromkeys(path for file in splits.label_files for path in file.missing_paths))
    other_columns = (column for column in inferred.columns if column not in label_columns)
    multi_valued_names = [column.name for column in other_columns if column.multiple_cells and column.has_header]
    label_paths = {file.path for file in splits.label_files}
    unused_paths = sorted(path for path in tree.file_sizes if not is_image(path) and path not in label_paths)
    return [
        *_format_note(f"Unlabelled because {reason}", unlisted_images, "image"),
        *_format_note("Listed in a label file but not found", missing_paths, "file"),
        *_format_note("Excluded for having multiple values per image", multi_valued_names, "column"),
        *_format_note("Excluded because their directory is hidden", tree.hidden_images, "image"),
        *_format_note("Excluded as neither images nor label files", unused_paths, "file"),
    ]


def _describe_missing_labels(
    image_count: int, metadata: MetadataFiles, splits: InferredSplits, inferred: InferredLabels
) -> str:
    """Return the error message for a dataset without labels, with the most specific advice first."""
    summary = f"Found {format_count(image_count, 'image')}, such as {splits.training_images[0]}, but no labels."
    if inferred.ambiguity:
        return f"{summary} {inferred.ambiguity}"
    if inferred.columns:
        names = format_list([column.name for column in inferred.columns], 12)
        summary += f" If one of the columns {names} has the labels, pass --label-column. Otherwise:"
    elif metadata.unused_tables:
        table = max(metadata.unused_tables, key=lambda table: is_likely_label_file(table.path) or table.has_image_paths)
        summary += f" {table.reason} Otherwise:"
    return (
        f"{summary} Put the images into one directory per class, pass --labels FILE with a table such as metadata.csv "
        "that has the columns file_name and label, or extract the class from each file name, as with "
        f"{quote_arguments('--label-from-name', '^(.+)_')}."
    )


def _format_note(description: str, items: list[str], noun: str) -> list[str]:
    return [f"{description}: {format_count(len(items), noun)} ({format_list(items, 4)})"] if items else []
