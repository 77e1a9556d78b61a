"""Detect directories and file names that may not be classes. Each message names the options that resolve it."""

import re
from collections import Counter, defaultdict
from itertools import combinations, permutations

from hf_coreset.data.file_tree import FileTree, get_directory, get_file_name, get_stem, get_suffix
from hf_coreset.data.imagefolder.directory_layout import DirectoryLayout, ImageDirectory
from hf_coreset.data.imagefolder.grouping import group_by
from hf_coreset.data.imagefolder.metadata_files import MetadataFiles, UnusedTable, is_likely_label_file
from hf_coreset.data.imagefolder.name_patterns import is_acquisition_series, is_numbered_series
from hf_coreset.data.imagefolder.split_directories import SPLIT_LIKE_WORDS, build_directory_pattern, has_negation
from hf_coreset.data.split_names import CONTAINER_WORDS, has_word, infer_role, is_evaluation_split
from hf_coreset.formatting import format_list, quote_arguments
from hf_coreset.images.frames import open_raster

PARENT_DIRECTORY_PATTERN = "([^/]+)/[^/]+$"
# Directory names that describe a type of file. Those in AUXILIARY_NAMES accompany the rows, but are never the rows.
FILE_TYPE_NAMES = {*CONTAINER_WORDS, "rgb", "depth", "input", "inputs", "originals", "thumbnails", "thumbs", "previews"}
AUXILIARY_NAMES = {
    *("docs", "figures", "assets", "samples", "examples", "thumbnails", "annotations", "segmentations", "masks"),
    *("labels", "gt", "ground_truth", "groundtruth", "targets", "overlays", "contours", "trimaps", "heatmaps"),
}
MAX_CLASSES_FOR_PAIRING = 6
MIN_SINGLETON_CLASSES = 10
ClassDirectories = dict[str, list[ImageDirectory]]
MIN_PAIRS = 4
MAX_MASK_COLORS = 32
MAX_DECODED_IMAGES = 3


def find_directory_ambiguity(layout: DirectoryLayout, tree: FileTree) -> str | None:
    """Return an error message if the class directories of `layout` may not be classes."""
    classes = _group_by_class(layout)
    if layout.ambiguity or not classes:
        return layout.ambiguity
    images_by_class = {name: [image for item in group for image in item.images] for name, group in classes.items()}
    reason = (
        _check_common_subdirectories(classes)
        or _check_initials(classes)
        or _check_nested_datasets(classes, images_by_class)
        or _check_unlabelled_groups(images_by_class)
        or _check_file_type_names(classes)
        or _check_paired_images(images_by_class, tree)
    )
    directories = [directory for group in classes.values() for directory in group]
    pattern = PARENT_DIRECTORY_PATTERN
    if any(directory.class_depth < len(directory.parts) - 1 for directory in directories):
        pattern = build_directory_pattern(min(directory.class_depth for directory in directories))
    return reason and (
        f"The directories {format_list([f'{name}/' for name in classes], 4)} may not be classes: {reason} "
        f"If they are the classes, pass {quote_arguments('--label-from-name', pattern)}."
    )


def find_table_ambiguity(classes: set[str], source: str, image_count: int, metadata: MetadataFiles) -> str | None:
    """Return an error message if an unused file seems to have the labels, so that `classes` may only be batches.

    `source` says where `classes` are from, and `image_count` is the size of the training split.
    """
    if len(classes) < 2:
        return None
    is_opaque = is_numbered_series(classes) or is_acquisition_series(classes)
    if tables := [table for table in metadata.unused_tables if _has_labels(table, classes, is_opaque, image_count)]:
        reason = tables[0].reason
        patterns = [table.path for table in tables]
    elif metadata.sidecars and is_acquisition_series(classes):
        reason = f"Per-image files such as {metadata.sidecars[0]} are not supported."
        patterns = sorted({f"*{get_suffix(path)}" for path in metadata.sidecars})
    else:
        return None
    if len(patterns) > 8:
        patterns = sorted({f"*{get_suffix(path)}" if get_suffix(path) else path for path in patterns})
    return (
        f"{source.capitalize()} {format_list(sorted(classes), 4)} may not be classes, because a table in the dataset "
        f"was not used. {reason} For labels from a table, pass --labels FILE. If {source} are the classes, pass "
        f"{quote_arguments('--ignore', *patterns)}."
    )


def describe_subclasses(layout: DirectoryLayout) -> list[str]:
    """Return a note if the classes have two levels, as in fruit/apple and vegetable/leek."""
    leaf_names = list(map(_collect_leaf_names, _group_by_class(layout).values()))
    if not leaf_names or any(len(names) < 2 or None in names for names in leaf_names):
        return []
    option = quote_arguments("--label-from-name", PARENT_DIRECTORY_PATTERN)
    return [f"The top-level directories are the classes. For their subdirectories, pass {option}"]


def _group_by_class(layout: DirectoryLayout) -> ClassDirectories:
    """Group the directories of the main split, and those whose split is inside their class, by class name."""
    directories = (item for item in layout.directories if item.split == layout.main_split or item.has_nested_split)
    classes = group_by(directories, lambda directory: directory.class_name)
    return {name: classes[name] for name in sorted(classes) if name}


def _collect_leaf_names(directories: list[ImageDirectory]) -> set[str | None]:
    """Return the innermost subdirectory names of a class, with None for images directly in the class directory."""
    return {directory.nested_names[-1] if directory.nested_names else None for directory in directories}


def _check_common_subdirectories(classes: ClassDirectories) -> str | None:
    """Detect domains, versions or folds, each of which contains the actual classes."""
    name_sets = [set(filter(None, _collect_leaf_names(directories))) for directories in classes.values()]
    name_sets = [names for names in name_sets if len(names) > 1]
    counts = Counter(name for names in name_sets for name in names)
    common_names = sorted(name for name, count in counts.items() if count > 1)
    if not common_names or 2 * len(name_sets) < len(classes) or 2 * len(common_names) < len(counts):
        return None
    if is_acquisition_series(common_names) and not is_acquisition_series(classes):  # Such as the patients of a class.
        return None
    return (
        f"they contain the same subdirectories, {format_list([f'{name}/' for name in common_names], 4)}. If those are "
        f"the classes, pass {quote_arguments('--label-from-name', PARENT_DIRECTORY_PATTERN)}, with --ignore for any "
        "directory that duplicates the images of another."
    )


def _check_initials(classes: ClassDirectories) -> str | None:
    """Detect an alphabetical index, as in a/abbey and b/bakery."""
    pairs = [(name, "".join(item.nested_names[:1])) for name, directories in classes.items() for item in directories]
    if not all(len(name) == 1 and nested_name.lower().startswith(name.lower()) for name, nested_name in pairs):
        return None
    option = quote_arguments("--label-from-name", "(?:^|/)[^/]/(.+)/[^/]+$")
    return f"they are the initials of their subdirectories. For those, pass {option}."


def _check_nested_datasets(classes: ClassDirectories, images_by_class: dict[str, list[str]]) -> str | None:
    """Detect a directory with multiple subdirectories that has splits, or has at least 75% of the images."""
    leaf_names = {name: _collect_leaf_names(directories) for name, directories in classes.items()}
    image_count = sum(map(len, images_by_class.values()))
    for name, directories in classes.items():
        if len(leaf_names[name]) < 2 or None in leaf_names[name]:
            continue
        has_splits = any(directory.has_nested_split for directory in directories)
        is_only_nested = all(len(leaf_names[other]) == 1 for other in classes if other != name)
        if has_splits or (is_only_nested and len(images_by_class[name]) >= 0.75 * image_count):
            return f"{name}/ looks like a separate dataset. {_format_restriction(name, classes)}"
    return None


def _check_unlabelled_groups(images_by_class: dict[str, list[str]]) -> str | None:
    """Detect directories that are all splits, or one directory per image."""
    advice = "For labels from a table, pass --labels FILE."
    if all(infer_role(name) or has_word(name, SPLIT_LIKE_WORDS) for name in images_by_class):
        return f"they are named as splits, and contain no labels. {advice}"
    if len(images_by_class) >= max(MIN_SINGLETON_CLASSES, 0.9 * sum(map(len, images_by_class.values()))):
        return f"nearly all contain a single image. {advice}"
    return None


def _check_file_type_names(classes: ClassDirectories) -> str | None:
    if names := [name for name in classes if name.lower() in AUXILIARY_NAMES and not has_negation(name, classes)]:
        return f"{names[0]}/ is named after a type of file. To exclude it, pass {quote_arguments('--ignore', *names)}."
    names = [name for name in classes if name.lower() in FILE_TYPE_NAMES or has_word(name, ("images", "imgs"))]
    if not names or (len(names) == len(classes) and FILE_TYPE_NAMES.isdisjoint(map(str.lower, names))):
        return None  # cat_images and dog_images are classes.
    container = max(names, key=lambda name: name.lower() in CONTAINER_WORDS)
    return f"{container}/ is named after a type of file. {_format_restriction(container, classes)}"


def _check_paired_images(images_by_class: dict[str, list[str]], tree: FileTree) -> str | None:
    for first, second in combinations(images_by_class, 2) if len(images_by_class) <= MAX_CLASSES_FOR_PAIRING else ():
        if _has_paired_images(tree, images_by_class[first], images_by_class[second]):
            is_first_jpeg = get_suffix(images_by_class[first][0]) in (".jpg", ".jpeg")
            masks = second if is_first_jpeg or _has_mask_colors(tree, images_by_class[second]) else first
            return (
                f"{first}/ and {second}/ contain files with the same names, as images and their masks do. "
                f"Exclude one, as with {quote_arguments('--ignore', masks)}."
            )
    return None


def _format_restriction(name: str, classes: ClassDirectories) -> str:
    """Return the advice for reading only the directory `name`."""
    other_names = [other for other in classes if other != name]
    if len(other_names) <= 20:
        return f"To read only that, pass {quote_arguments('--ignore', *other_names)}."
    directory = classes[name][0]
    return f"To read only that, pass {'/'.join(directory.parts[: directory.class_depth + 1])} as the dataset."


def _has_labels(table: UnusedTable, classes: set[str], is_opaque: bool, image_count: int) -> bool:
    """Return whether `table` seems to have labels, unlike a class list, a log or a table of absent test images.

    `is_opaque` means that the names in `classes` are not descriptive, such as 001 or day2.
    """
    stem = get_stem(table.path)
    is_per_class_table = get_file_name(get_directory(table.path)) in classes and not is_opaque
    if is_per_class_table or is_evaluation_split(stem) or has_word(stem, ["submission"]):
        return False
    if table.line_count is None:
        return is_likely_label_file(table.path) or (is_opaque and get_suffix(table.path) != ".xml")
    is_likely = is_likely_label_file(table.path) or table.has_label_column or is_opaque
    if table.has_image_paths:
        return is_likely
    if not table.repeated_values or classes <= table.repeated_values:
        return False
    # The table has other classes, under ids that are not the file names.
    has_line_per_image = 0.9 * image_count <= table.line_count <= 1.1 * image_count + 1
    return has_line_per_image or (is_likely and 2 * table.line_count > image_count)


def _has_paired_images(tree: FileTree, first_images: list[str], second_images: list[str]) -> bool:
    """Return whether at least 90% of the images in both lists have a counterpart with the same stem in the other.

    Each class may number its files from 1.jpg, so sequential stems also need different formats or mask-like pixels.
    """
    stem_sets = [set(map(get_stem, images)) for images in (first_images, second_images)]
    min_pairs = max(MIN_PAIRS, 0.9 * max(map(len, stem_sets)))
    common_stems = set.intersection(*stem_sets)
    if len(common_stems) < min_pairs:
        return any(len(_strip_qualifiers(stems) & others) >= min_pairs for stems, others in permutations(stem_sets))
    has_different_formats = set(map(get_suffix, first_images)).isdisjoint(map(get_suffix, second_images))
    if has_different_formats or not _is_sequential(common_stems):
        return True
    return _has_mask_colors(tree, first_images) != _has_mask_colors(tree, second_images)


def _has_mask_colors(tree: FileTree, images: list[str]) -> bool:
    """Return whether the first few `images` have at most `MAX_MASK_COLORS` colors, and one per four pixels."""
    try:
        rasters = (open_raster(tree.read_bytes(image)) for image in images[:MAX_DECODED_IMAGES])
        return all(raster.getcolors(min(MAX_MASK_COLORS, raster.width * raster.height // 4)) for raster in rasters)
    except Exception:  # Pillow raises many exception types. Preprocessing reports a corrupt image with its row.
        return False


def _strip_qualifiers(stems: set[str]) -> set[str]:
    """Return `7` for `7_lesion`. Stems without such a qualifier are omitted."""
    return {match[1] for stem in stems if (match := re.fullmatch(r"(.*\d)[\W_]+\D+", stem))}


def _is_sequential(stems: set[str]) -> bool:
    """Return whether `stems` are nearly consecutive, as in 1, 2, 3, or img_7, img_8, img_10, or a, b, c."""
    series: dict[str, list[int]] = defaultdict(list)
    for stem in stems:
        if match := re.fullmatch(r"(?P<prefix>.*?)(?P<number>\d{1,18})(?P<suffix>\D*)", stem):
            series[match["prefix"] + match["suffix"]].append(int(match["number"]))
        elif len(stem) > 1:
            return False
    is_dense = all(max(numbers) - min(numbers) < 2 * len(numbers) for numbers in series.values())
    return is_dense and 2 * len(series) <= len(stems)
