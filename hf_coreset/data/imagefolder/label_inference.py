"""Stage 5: select the source of the labels, and extend it with other sources to the images that it omits."""

from dataclasses import dataclass, replace

from hf_coreset.data.file_tree import FileTree
from hf_coreset.data.imagefolder import label_mapping
from hf_coreset.data.imagefolder.ambiguity import describe_subclasses, find_directory_ambiguity, find_table_ambiguity
from hf_coreset.data.imagefolder.cell_values import normalize_cells
from hf_coreset.data.imagefolder.directory_layout import DirectoryLayout
from hf_coreset.data.imagefolder.label_mapping import DIRECTORY_SOURCE, FILE_NAME_SOURCE, LabelMapping
from hf_coreset.data.imagefolder.label_selection import LabelSources, select_explicit_labels, select_labels
from hf_coreset.data.imagefolder.metadata_columns import Column, join_columns
from hf_coreset.data.imagefolder.metadata_files import MetadataFiles
from hf_coreset.data.imagefolder.name_patterns import infer_file_name_labels
from hf_coreset.data.imagefolder.split_inference import InferredSplits
from hf_coreset.data.split_names import is_evaluation_split
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import format_list
from hf_coreset.options import ReadingOptions


@dataclass(frozen=True)
class InferredLabels:
    labels: LabelMapping | None
    columns: list[Column]  # All columns of the label files, including the label's.
    ambiguity: str | None  # The reason why the paths were not accepted as labels.
    notes: list[str]


def infer_labels(
    tree: FileTree,
    layout: DirectoryLayout,
    metadata: MetadataFiles,
    splits: InferredSplits,
    options: ReadingOptions,
    allow_ambiguous: bool,
) -> InferredLabels:
    """Return the labels that --label-column or --label-from-name selects, or else those that the files imply.

    If only ambiguous class directories could supply labels, raise `CoresetError` unless `allow_ambiguous` is true.
    """
    columns = join_columns(splits.label_files, tree.reading_version)
    path_labels, ambiguity = _infer_path_labels(tree, layout, metadata, splits)
    directory_labels = LabelMapping(layout.class_by_image, [DIRECTORY_SOURCE])
    sources = LabelSources(splits, columns, directory_labels, path_labels, tree.reading_version)
    label_column = options.label_column
    labels = select_explicit_labels(sources, label_column, options.multi_label) if label_column else None
    notes: list[str] = []
    if labels is None and layout.pattern_labels:
        labels = path_labels
    elif labels is None:
        labels = select_labels(sources, options.multi_label)
        if labels and not labels.columns:
            labels, notes = label_mapping.apply_corrections(labels, columns)
            notes += describe_subclasses(layout) if labels.sources == [DIRECTORY_SOURCE] else []
    if labels is None and ambiguity and not layout.class_by_image.keys().isdisjoint(splits.training_images):
        if not allow_ambiguous:
            raise CoresetError(ambiguity)
        labels = directory_labels
    if labels:
        _reject_multiple_labels(labels, options.multi_label)
        labels, placeholder_notes = _fill_labels(labels, sources)
        notes += placeholder_notes
    return InferredLabels(labels, columns, ambiguity, notes)


def _infer_path_labels(
    tree: FileTree, layout: DirectoryLayout, metadata: MetadataFiles, splits: InferredSplits
) -> tuple[LabelMapping | None, str | None]:
    """Return the labels of --label-from-name, the directories or the file names, or else why they are ambiguous."""
    if layout.pattern_labels:
        return LabelMapping(_filter_pattern_labels(layout, splits), [FILE_NAME_SOURCE]), None
    training_images = splits.training_images
    labelled_count = sum(image in layout.class_by_image for image in training_images)
    is_mostly_labelled = 2 * labelled_count > len(training_images)
    name_labels = {} if is_mostly_labelled else infer_file_name_labels(list(layout.split_by_image), training_images)
    cells = name_labels or (layout.class_by_image if labelled_count else {})
    source = FILE_NAME_SOURCE if name_labels else DIRECTORY_SOURCE
    classes = {cells[image] for image in training_images if image in cells}
    ambiguity = None if name_labels else find_directory_ambiguity(layout, tree)
    ambiguity = ambiguity or find_table_ambiguity(classes, source, len(training_images), metadata)
    return LabelMapping(cells, [source]) if cells and not ambiguity else None, ambiguity


def _filter_pattern_labels(layout: DirectoryLayout, splits: InferredSplits) -> dict[str, str]:
    """Remove the matches of an evaluation split's directory: a pattern for directories also captures a flat `test/`."""
    training_classes = set(map(layout.pattern_labels.get, splits.training_images))

    def is_class(image: str, label: str) -> bool:
        is_evaluation_directory = is_evaluation_split(splits.split_by_image[image]) and f"/{label}/" in f"/{image}"
        return label in training_classes or image in layout.class_by_image or not is_evaluation_directory

    return {image: label for image, label in layout.pattern_labels.items() if is_class(image, label)}


def _reject_multiple_labels(labels: LabelMapping, multi_label: bool | None) -> None:
    for column in labels.columns:
        if column.multiple_cells and not (multi_label and len(labels.columns) == 1):
            image, cells = next(iter(column.multiple_cells.items()))
            raise CoresetError(
                f"{format_list(column.paths, 2)} gives {image} different labels: {format_list(cells, 3)}. Keep one. "
                "If each line is one of an image's labels, pass --multi-label."
            )


def _fill_labels(labels: LabelMapping, sources: LabelSources) -> tuple[LabelMapping, list[str]]:
    """Drop the placeholders from `labels`, and extend the rest with the other `sources`.

    Also return a note for each split that has a placeholder and remains unlabelled.
    """
    splits = sources.splits
    fallbacks = label_mapping.list_fallback_labels(labels, sources.columns)
    labels, placeholders = label_mapping.drop_placeholders(labels, splits)
    for fallback in (*fallbacks, sources.directory_labels, sources.path_labels or sources.directory_labels):
        fallback, constants = label_mapping.drop_placeholders(fallback, splits)
        if constants and (len(fallback.columns) > 1 or fallback.columns[0].is_plausible_label):
            placeholders = constants | placeholders
        labels = label_mapping.extend_labels(labels, fallback, splits)
    labelled_splits = {splits.split_by_image[image] for image in labels.non_null_cells} if placeholders else set()
    remaining = [(split, label) for split, label in placeholders.items() if split not in labelled_splits]
    notes = [f"Every label of {split} is {label}, a placeholder, so it is unlabelled" for split, label in remaining]
    if not labels.columns and sources.reading_version > 1:
        labels = replace(labels, cells=normalize_cells(labels.cells))
    return labels, notes
