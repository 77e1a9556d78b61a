"""Stage 4: assign each image to a split, from a split column, a list such as `test.txt`, or its directory."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from hf_coreset.data import split_names
from hf_coreset.data.columns import LABEL_NAMES
from hf_coreset.data.file_tree import get_stem
from hf_coreset.data.imagefolder.cell_values import to_column_name, to_strings
from hf_coreset.data.imagefolder.directory_layout import DirectoryLayout
from hf_coreset.data.imagefolder.label_files import LabelFile
from hf_coreset.data.imagefolder.metadata_columns import MIN_PLACEHOLDER_ROWS
from hf_coreset.data.imagefolder.name_patterns import infer_file_name_labels
from hf_coreset.data.split_names import ROLES, has_word, infer_role, is_evaluation_split, split_words
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import format_count, format_list, quote_arguments
from hf_coreset.options import ReadingOptions

PREDICTION_WORDS = {"submission", "submit", "predictions", "prediction", "preds"}
SPLIT_COLUMNS = ("split", "partition")
LIKELY_SPLIT_COLUMNS = ("set", "subset", "phase", "stage", "usage", "dataset", "data_set", "mode")
MAX_SPLITS = 20
BOOLEANS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


@dataclass(frozen=True)
class InferredSplits:
    split_by_image: dict[str, str]
    training_split: str | None
    training_images: list[str]  # All images if `training_split` is None or has no image.
    label_files: list[LabelFile]  # Without split columns and predictions, so that any column left could be a label.
    notes: list[str]


@dataclass(frozen=True)
class SplitList:
    """A label file that is named after a split."""

    path: str
    split: str
    images: set[str]


def infer_splits(
    layout: DirectoryLayout, label_files: list[LabelFile], declared_splits: Mapping[str, str], options: ReadingOptions
) -> InferredSplits:
    """Return the split of each image. In order of precedence: `declared_splits`, columns, lists and `layout`."""
    extracted = [_extract_split_column(file, options.label_column) for file in label_files]
    split_sources = [(file, splits) for file, splits in extracted if file.is_explicit]
    if not any(splits or is_evaluation_split(file.split_word) for file, splits in split_sources):
        split_sources = extracted  # The files of --labels define no splits, so the other files may.
    column_splits = _merge_split_columns([(file.path, splits) for file, splits in split_sources if splits])
    list_splits, list_notes = _merge_split_lists([file for file, splits in split_sources if not splits])

    assigned_images = {image for image, split in layout.split_by_image.items() if split}
    assigned_images.update(column_splits, list_splits, layout.class_by_image)
    label_files, prediction_notes = _drop_predictions([file for file, _ in extracted], assigned_images)

    # A list of training images excludes the other labelled images from training, unless a column defines splits too.
    excluded_images = _find_labelled_images(layout, label_files) if list_splits and not column_splits else set()
    splits = _combine_splits(layout, column_splits, list_splits, excluded_images) | dict(declared_splits)
    training_split = options.split or split_names.find_training_split(set(splits.values()))
    images = list(layout.split_by_image)
    training_images = [image for image in images if splits[image] == training_split] or images
    return InferredSplits(splits, training_split, training_images, label_files, list_notes + prediction_notes)


def _combine_splits(
    layout: DirectoryLayout, column_splits: dict[str, str], list_splits: dict[str, str], excluded_images: set[str]
) -> dict[str, str]:
    """Return the split of each image. An image without one is `unsorted`, `unlisted`, or in the training split."""
    splits = dict(layout.split_by_image)
    for image, split in list_splits.items():
        # A list overrides a split directory, unless it has the same role or would move the image into training.
        if not splits[image] or infer_role(split) not in ("train", infer_role(splits[image])):
            splits[image] = split
    splits |= column_splits
    if "train" in map(infer_role, set(layout.split_by_image.values())):
        return {image: split or "unsorted" for image, split in splits.items()}
    training_split = min((name for name in set(splits.values()) if name and infer_role(name) == "train"), default=None)
    fallbacks = dict.fromkeys(excluded_images, "unlisted") if training_split else {}
    return {image: split or fallbacks.get(image) or training_split or "train" for image, split in splits.items()}


def _find_labelled_images(layout: DirectoryLayout, label_files: list[LabelFile]) -> set[str]:
    """Return the images that a label file or their path could label."""
    images = list(layout.split_by_image)
    path_labels = layout.pattern_labels or layout.class_by_image or infer_file_name_labels(images, images)
    return set(path_labels).union(*(file.images for file in label_files if file.columns))


def _merge_split_columns(columns: list[tuple[str, dict[str, str]]]) -> dict[str, str]:
    """Merge `columns`, which are pairs of a file's path and its splits by image. They must agree on each role."""
    merged: dict[str, str] = {}
    for path, splits in columns:
        for image in sorted(splits.keys() & merged.keys()):
            if (infer_role(splits[image]) or splits[image]) != (infer_role(merged[image]) or merged[image]):
                first_path = next(other_path for other_path, other_splits in columns if image in other_splits)
                raise CoresetError(
                    f"{first_path} assigns {image} to the split {merged[image]}, but {path} to {splits[image]}. "
                    f"Select one file, as in {quote_arguments('--labels', first_path)}."
                )
        merged = splits | merged
    return merged


def _merge_split_lists(label_files: list[LabelFile]) -> tuple[dict[str, str], list[str]]:
    """Return the splits that the names of `label_files` assign, by image, and a note if they overlap.

    A training list may include the validation images. A larger overlap indicates alternative splits, and is an error.
    """
    lists = [SplitList(file.path, split, set(file.images)) for file in label_files if (split := file.split_word)]
    lists = [split_list for split_list in lists if not _is_redundant_list(split_list, lists)]
    first_by_role = {ROLES[split_list.split]: split_list for split_list in reversed(lists)}
    splits: dict[str, str] = {}
    overlap: set[str] = set()
    for role in ("test", "validation", "train"):
        if role in first_by_role:
            images = set().union(*(split_list.images for split_list in lists if ROLES[split_list.split] == role))
            overlap |= images & splits.keys()
            splits = dict.fromkeys(images, first_by_role[role].split) | splits
    if not overlap:
        return splits, []
    summary = f"{format_count(len(overlap), 'image')}, such as {min(overlap)}"
    if len(overlap) <= len(splits) * (0.5 if "validation" in first_by_role else 0.1):
        return splits, [f"Excluded from training because two split lists include them: {summary}"]
    conflicting_paths = [split_list.path for split_list in lists if min(overlap) in split_list.images]
    suggested_paths = sorted(split_list.path for split_list in first_by_role.values())
    raise CoresetError(
        f"Lists assign the same images to different splits: {summary} in {format_list(conflicting_paths, 4)}. "
        f"Select the lists to use, as in {quote_arguments('--labels', *suggested_paths)}."
    )


def _is_redundant_list(split_list: SplitList, lists: list[SplitList]) -> bool:
    """Return whether `split_list` contains a training list and a validation list, as `trainval.txt` does."""
    return {"train", "validation"} <= {ROLES[other.split] for other in lists if other.images < split_list.images}


def _drop_predictions(label_files: list[LabelFile], assigned: set[str]) -> tuple[list[LabelFile], list[str]]:
    """Return `label_files` without the columns of sample submissions and model predictions, and a note for each.

    A constant file with no such name is an error if it is the only information about its images and another file has
    the same columns. `assigned` has the images whose split or class is already determined.
    """
    has_explicit_files = any(file.is_explicit for file in label_files)
    files = list(label_files)
    notes = []
    for position, file in enumerate(label_files):
        if not file.columns or file.is_explicit:
            continue
        if has_word(get_stem(file.path), PREDICTION_WORDS):
            notes.append(f"{file.path} contains placeholders or predictions, so it is not used for labels")
            files[position] = replace(file, columns={})
        elif not (has_explicit_files or file.split_word) and _is_constant(file) and assigned.isdisjoint(file.images):
            _reject_possible_placeholder(file, files)
    return files, notes


def _reject_possible_placeholder(constant_file: LabelFile, files: list[LabelFile]) -> None:
    similar_files = [file for file in files if file.columns.keys() == constant_file.columns.keys()]
    if varying_paths := [file.path for file in similar_files if not _is_constant(file)]:
        raise CoresetError(
            f"{constant_file.path} has the same values for all its images, unlike {varying_paths[0]}. If they are "
            f"placeholders, pass {quote_arguments('--ignore', constant_file.path)}. If they are labels, pass "
            f"{quote_arguments('--labels', *dict.fromkeys(file.path for file in similar_files))}."
        )


def _is_constant(file: LabelFile) -> bool:
    has_constant_columns = all(cells.count(cells[0]) == len(cells) for cells in file.columns.values())
    return has_constant_columns and len(file.images) >= MIN_PLACEHOLDER_ROWS


def _extract_split_column(file: LabelFile, label_column: str | None) -> tuple[LabelFile, dict[str, str]]:
    """Return `file` without its split column, and that column's splits by image. `label_column` is never used."""
    for title in sorted(file.columns, key=lambda title: to_column_name(title) not in SPLIT_COLUMNS):
        cells = to_strings(file.columns[title])
        values = {cell for cell in cells if cell is not None}
        if len(values) > MAX_SPLITS or (label_column and to_column_name(title) == to_column_name(label_column)):
            continue
        if split_by_value := _parse_boolean_splits(file, title, cells) or _parse_named_splits(file, title, values):
            pairs = zip(file.images, cells, strict=True)
            splits = {image: split_by_value[cell] for image, cell in pairs if cell is not None}
            return replace(file, columns={key: column for key, column in file.columns.items() if key != title}), splits
    return file, {}


def _get_column_name(file: LabelFile, title: str) -> str:
    """Return the name of the column `title`. The only column of a list like `eval_partition.txt` is named after it."""
    stem_words = [word for word in split_words(get_stem(file.path)) if word in SPLIT_COLUMNS]
    is_named_by_file = stem_words and not file.has_header and len(file.columns) == 1
    return stem_words[0] if is_named_by_file and file.split_word in (None, "eval") else to_column_name(title)


def _parse_named_splits(file: LabelFile, title: str, values: set[str]) -> dict[str, str]:
    """Return the split for each of `values`, or an empty dict if they are not splits, as with `train` and `bus`."""
    name = _get_column_name(file, title)
    roles = [infer_role(value) if len(split_names.list_non_role_words(value)) < 2 else None for value in values]
    has_both_roles = "train" in roles and ("validation" in roles or "test" in roles)
    is_split_column = (
        name in SPLIT_COLUMNS
        or (name in LIKELY_SPLIT_COLUMNS and any(roles))
        or (has_both_roles and (all(roles) or (name not in LABEL_NAMES and roles.count(None) <= 2)))
    )
    return {value: split_names.normalize_split_name(value) for value in values} if is_split_column else {}


def _parse_boolean_splits(file: LabelFile, title: str, cells: list[str | None]) -> dict[str, str]:
    """Return the split for each value of a boolean column, or an empty dict.

    True stands for the first split in the title (`is_valid`), or else in the file name (`train_test_split.txt`).
    """
    words = split_words(title)
    if not file.has_header:
        words = split_words(get_stem(file.path)) if _get_column_name(file, title) in SPLIT_COLUMNS else ()
    elif title.lower() not in ROLES or _has_other_boolean_column(file, title):  # Then `train` is a class, like `bus`.
        words = words[1:] if words[:1] == ("is",) else ()
    true_split = next((word for word in words if word in ROLES), None)
    booleans = {cell: BOOLEANS.get(cell.lower()) for cell in cells if cell is not None} if true_split else {}
    if not true_split or None in booleans.values():
        return {}
    if true_split == "valid" and 2 * sum(bool(cell and booleans[cell]) for cell in cells) > len(cells):
        return {}  # If it is true for most rows, `valid` means "usable".
    false_split = "test" if ROLES[true_split] == "train" else "train"
    return {cell: true_split if is_true else false_split for cell, is_true in booleans.items()}


def _has_other_boolean_column(file: LabelFile, title: str) -> bool:
    other_titles = (other for other in file.columns if other != title and to_column_name(other) not in LABEL_NAMES)
    return any(all(str(cell).lower() in BOOLEANS for cell in file.columns[other]) for other in other_titles)
