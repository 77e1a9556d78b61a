"""Select the source of the labels: a column of a label file, the directories, or the file names."""

from dataclasses import dataclass

import pyarrow as pa
from datasets import Features

from hf_coreset.data import columns as column_rules
from hf_coreset.data.file_tree import get_stem
from hf_coreset.data.imagefolder import name_patterns
from hf_coreset.data.imagefolder.cell_values import parse_flags, parse_lists, to_arrow_array, to_column_name
from hf_coreset.data.imagefolder.label_files import LabelFile
from hf_coreset.data.imagefolder.label_mapping import DIRECTORY_SOURCE, LabelMapping
from hf_coreset.data.imagefolder.metadata_columns import Column, has_bounding_boxes
from hf_coreset.data.imagefolder.metadata_files import has_label_file_name
from hf_coreset.data.imagefolder.name_patterns import ACQUISITION_WORDS, is_acquisition_series, is_numbered_series
from hf_coreset.data.imagefolder.split_inference import InferredSplits
from hf_coreset.data.split_names import has_word
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import format_list, quote_arguments

DIRECTORY_COLUMN = "folder"  # The value of --label-column that selects the class directories.
MAX_UNIQUE_LABEL_ROWS = 5  # In a column this short, even labels may all be distinct.


@dataclass(frozen=True)
class LabelSources:
    splits: InferredSplits
    columns: list[Column]
    directory_labels: LabelMapping
    path_labels: LabelMapping | None  # From the directories or the file names, if they are unambiguous.
    reading_version: int


def select_explicit_labels(sources: LabelSources, label_column: str, multi_label: bool | None) -> LabelMapping | None:
    """Return the labels that --label-column selects, or None if it is only `label`, the default output column."""
    columns = {column.name: column for column in sources.columns}
    for titles in ([label_column], label_column.split(",")):
        if all(to_column_name(title) in columns for title in titles):
            return LabelMapping.from_columns([columns[to_column_name(title)] for title in titles], multi_label)
    if label_column == DIRECTORY_COLUMN and sources.directory_labels.cells:
        return sources.directory_labels
    if label_column == "label":
        return None
    choices = [*columns, *([DIRECTORY_COLUMN] if sources.directory_labels.cells else [])]
    advice = f"Pass --label-column with one of: {format_list(choices, 20)}" if choices else "Omit --label-column"
    raise CoresetError(f"There is no column {label_column!r} in any label file. {advice}.")


def select_labels(sources: LabelSources, multi_label: bool | None) -> LabelMapping | None:
    """Select a column with a standard label name, or else the one source that no other source contradicts."""
    columns = _list_eligible_columns(sources)
    candidates = [LabelMapping.from_columns(group, multi_label) for group in _list_candidates(columns, sources)]
    path_labels = sources.path_labels
    if path_labels and len(candidates) == 1 and _has_standard_name(candidates[0]):
        if sources.reading_version > 1 and _has_merged_class_ids(candidates[0], path_labels):
            raise CoresetError(_format_path_conflict(path_labels, candidates))
    elif path_labels:
        conflicts = _list_conflicts(candidates, columns, path_labels)
        if not conflicts:
            return path_labels
        if len(conflicts) == len(candidates) and not _has_precedence(conflicts[0].columns[0], path_labels):
            raise CoresetError(_format_path_conflict(path_labels, conflicts))
        candidates = conflicts
    if len(candidates) > 1:
        raise CoresetError(_format_column_conflict(candidates))
    if not candidates:
        return _read_class_lists(sources.splits.label_files)
    _reject_conflicting_versions(candidates[0].columns[0], columns)
    return candidates[0]


def _list_eligible_columns(sources: LabelSources) -> list[Column]:
    """Return the columns that list training images, and only those of --labels if it has any."""
    training_images = set(sources.splits.training_images)
    row_counts = {column: len(training_images.intersection(column.cells)) for column in sources.columns}
    columns = [column for column, row_count in row_counts.items() if row_count]
    if explicit_columns := [column for column in columns if column.is_explicit]:
        return explicit_columns
    if sources.path_labels and any(file.is_explicit for file in sources.splits.label_files):
        return []  # The files of --labels are only split lists.
    non_box_columns = [column for column in columns if not has_bounding_boxes(column.files[0])]
    if sources.path_labels:
        return [column for column in non_box_columns if 2 * row_counts[column] >= len(training_images)]
    return non_box_columns or columns


def _list_candidates(columns: list[Column], sources: LabelSources) -> list[list[Column]]:
    """Apply the rules for tabular datasets to `columns`. A candidate is one column, or one indicator per class."""
    column_by_name = {column.name: column for column in columns}
    listed_images = set().union(*(column.cells for column in columns))
    images = [image for image in sources.splits.training_images if image in listed_images]
    table = pa.table({column.name: _to_typed_array(column, images) for column in columns})
    features = Features.from_arrow_schema(table.schema)
    names = column_rules.find_label_candidates(features, table.column) if columns else []
    if sources.reading_version > 1:
        names = column_rules.prefer_class_ids(names, features, table.column)
    groups = [[column_by_name[name] for name in ([group] if isinstance(group, str) else group)] for group in names]
    groups = [group for group in groups if group[0].has_header or len(group) > 1 or _is_categorical(group[0])]
    if len(columns) == 1 and not groups and _is_categorical(columns[0]):
        return [columns]
    # In `a.jpg cat 12 30 64 64`, the numbers are a bounding box.
    text_groups = [group for group in groups if not group[0].is_numeric]
    return text_groups if len(text_groups) == 1 and has_bounding_boxes(text_groups[0][0].files[0]) else groups


def _to_typed_array(column: Column, images: list[str]) -> pa.Array:
    cells = list(map(column.cells.get, images))
    flags = parse_flags(cells)
    return to_arrow_array(column.cast_cells(parse_lists(cells))) if flags is None else pa.array(flags, pa.int8())


def _is_categorical(column: Column) -> bool:
    """Return whether `column` could have classes, even small ones, as opposed to an id or a caption per image."""
    distinct_count = len(set(map(str, column.cells.values())))
    is_plausible = distinct_count < 0.9 * len(column.cells) or len(column.cells) <= MAX_UNIQUE_LABEL_ROWS
    has_non_label_name = has_word(column.name, column_rules.NON_LABEL_WORDS)
    return distinct_count > 1 and (column.is_explicit or (is_plausible and not has_non_label_name))


def _has_standard_name(labels: LabelMapping) -> bool:
    column = labels.columns[0]
    return len(labels.columns) == 1 and column.has_header and column.name in column_rules.LABEL_NAMES


def _has_merged_class_ids(labels: LabelMapping, path_labels: LabelMapping) -> bool:
    """Return whether `path_labels` are class ids, such as n02012849, of which `labels` gives a few the same name."""
    class_ids = set(path_labels.cells.values())
    if labels.columns[0].is_explicit or not is_numbered_series(class_ids) or is_acquisition_series(class_ids):
        return False
    cells = labels.non_null_cells
    ids = pa.array(map(path_labels.cells.get, cells), pa.string())
    return column_rules.has_ambiguous_names(ids, pa.array(map(str, cells.values()), pa.string()))


def _list_conflicts(
    candidates: list[LabelMapping], columns: list[Column], path_labels: LabelMapping
) -> list[LabelMapping]:
    """Return the `candidates` that contradict `path_labels`.

    There are none if any of `columns` confirms `path_labels`, unless it is named like `site` or `day`.
    """
    singles = (LabelMapping.from_columns([column]) for column in columns if candidates and not column.multiple_cells)
    confirmations = [labels for labels in (*candidates, *singles) if labels.map_classes_to(path_labels)]
    if not all(has_word(labels.columns[0].name, ACQUISITION_WORDS) for labels in confirmations):
        return []
    return [labels for labels in candidates if labels not in confirmations]


def _has_precedence(column: Column, path_labels: LabelMapping) -> bool:
    """Return whether `column` overrides the `path_labels` that it contradicts."""
    is_label_column = column.is_explicit or has_label_file_name(column.files[0].path)
    overrides_file_names = path_labels.sources != [DIRECTORY_SOURCE] and column.has_label_word
    return is_label_column or overrides_file_names or is_acquisition_series(set(path_labels.cells.values()))


def _read_class_lists(label_files: list[LabelFile]) -> LabelMapping | None:
    """Return the labels for `--labels cat.txt dog.txt`, where each file lists the images of one class."""
    class_lists = [file for file in label_files if file.is_explicit and not file.columns and not file.split_word]
    if len(class_lists) < 2:
        return None
    classes: dict[str, list[str]] = {}
    for file in class_lists:
        for image in dict.fromkeys(file.images):
            classes.setdefault(image, []).append(get_stem(file.path))
    is_multi_label = any(len(names) > 1 for names in classes.values())
    cells = {image: names if is_multi_label else names[0] for image, names in classes.items()}
    return LabelMapping(cells, [file.path for file in class_lists])


def _reject_conflicting_versions(selected: Column, columns: list[Column]) -> None:
    """Raise an error if another file has a column with the title of `selected` and a different label for an image."""
    name = to_column_name(selected.title)
    for other in (column for column in columns if column is not selected and to_column_name(column.title) == name):
        for image, cell in other.cells.items():
            if cell is not None and selected.cells.get(image) is not None and str(selected.cells[image]) != str(cell):
                raise CoresetError(
                    f"{format_list(selected.paths, 2)} labels {image} {selected.cells[image]!r}, but "
                    f"{format_list(other.paths, 2)} has {cell!r}. Keep one, as with "
                    f"{quote_arguments('--labels', *selected.paths)}."
                )


def _format_option(labels: LabelMapping) -> str:
    return quote_arguments("--label-column", ",".join(column.name for column in labels.columns))


def _format_candidate(labels: LabelMapping) -> str:
    if len(labels.columns) > 1:
        return f"a column for each of {format_list([column.name for column in labels.columns], 3)}"
    examples = sorted(set(map(str, labels.non_null_cells.values())))
    return f"{labels.columns[0].name} ({format_list([example[:24] for example in examples], 3)})"


def _format_column_conflict(candidates: list[LabelMapping]) -> str:
    paths = list(dict.fromkeys(path for labels in candidates for path in labels.sources))
    examples = [labels for labels in candidates if len(labels.columns) > 1] or candidates[:1]
    advice = f"Pass --label-column with one of them, as in {' or '.join(map(_format_option, examples))}"
    if len(paths) > len(candidates[0].sources):
        advice += f", or select the files to use, as in {quote_arguments('--labels', *candidates[0].sources)}"
    return (
        f"Found {len(candidates)} columns in {format_list(paths, 3)} that could be the label: "
        f"{format_list(list(map(_format_candidate, candidates)), 12)}. {advice}."
    )


def _format_path_conflict(path_labels: LabelMapping, conflicts: list[LabelMapping]) -> str:
    paths = list(dict.fromkeys(path for labels in conflicts for path in labels.sources))
    source = path_labels.sources[0]
    name_option = quote_arguments("--label-from-name", name_patterns.CLASS_THEN_NUMBER.pattern)
    path_option = f"--label-column {DIRECTORY_COLUMN}" if source == DIRECTORY_SOURCE else name_option
    table_option = quote_arguments("--labels", *paths) if len(conflicts) == 1 else _format_option(conflicts[0])
    return (
        f"The labels could be {source} ({format_list(sorted(set(path_labels.cells.values())), 3)}), or "
        f"{format_list(list(map(_format_candidate, conflicts)), 4)} in {format_list(paths, 2)}. For {source}, pass "
        f"{path_option}. For the table, pass {table_option}."
    )
