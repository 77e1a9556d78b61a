"""Stage 2: derive each image's split and class from its path alone."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from hf_coreset.data.file_tree import get_directory
from hf_coreset.data.imagefolder.cell_values import normalize_cells, to_nfc
from hf_coreset.data.imagefolder.grouping import group_by
from hf_coreset.data.imagefolder.name_patterns import extract_pattern_labels, is_batch_series
from hf_coreset.data.imagefolder.split_directories import PathParts, SplitDirectories
from hf_coreset.data.split_names import infer_role
from hf_coreset.formatting import escape_surrogates


@dataclass(frozen=True)
class ImageDirectory:
    """A directory that directly contains images. A depth is an index into `parts`, or -1 for none."""

    parts: PathParts
    images: list[str]
    split: str | None
    split_depth: int
    non_split_depths: list[int]
    class_depth: int = -1

    def get_name(self, depth: int) -> str:
        return to_nfc(self.parts[depth]) if depth >= 0 else ""

    def get_depth(self, level: int) -> int:
        """Return the depth of the directory at `level`, which counts only the directories that are not splits."""
        return self.non_split_depths[level] if level < len(self.non_split_depths) else -1

    @property
    def class_name(self) -> str:
        """The name of the class directory, or an empty string if there is none."""
        return self.get_name(self.class_depth)

    @property
    def has_nested_split(self) -> bool:
        return self.split_depth > self.class_depth

    @property
    def nested_names(self) -> list[str]:
        """The names of the non-split directories below the class directory."""
        return [self.parts[depth] for depth in self.non_split_depths if depth > self.class_depth]


@dataclass(frozen=True)
class DirectoryLayout:
    split_by_image: dict[str, str | None]  # Has every image, in row order.
    class_by_image: dict[str, str]  # Has only the images in a class directory.
    pattern_labels: dict[str, str]  # The labels that --label-from-name captures, by image.
    directories: list[ImageDirectory]
    main_split: str | None  # The split whose directories define the classes.
    ambiguity: str | None  # The error message for a directory that could be either a split or a class.


def parse_directory_layout(
    images: list[str], label_pattern: str | None, declared_splits: Mapping[str, str], reading_version: int
) -> DirectoryLayout:
    """Find the split directories of `images`, and then their class directories.

    `label_pattern` is the value of --label-from-name. `declared_splits` has the dataset card's splits, by image.
    """
    pattern_labels = extract_pattern_labels(images, label_pattern) if label_pattern else {}
    groups = {tuple(path.split("/")) if path else (): group for path, group in group_by(images, get_directory).items()}
    split_directories = SplitDirectories(groups, set(pattern_labels.values()))
    directories = [_assign_split(parts, group, split_directories, declared_splits) for parts, group in groups.items()]
    directories = _assign_classes(directories)
    main_split = _select_main_split(directories)
    main_names = (directory.class_name for directory in directories if directory.split == main_split)
    main_classes = {name.lower(): name for name in main_names if name}
    directories = [_align_class(directory, main_split, main_classes) for directory in directories]

    splits: dict[str, str | None] = dict.fromkeys(images)
    classes = dict.fromkeys(images, "")
    for directory in directories:
        name = directory.class_name
        if directory.split != main_split:  # Use the letter case of the main split.
            name = main_classes.get(name.lower(), name)
        splits |= dict.fromkeys(directory.images, directory.split)
        classes |= dict.fromkeys(directory.images, escape_surrogates(name))
    classes = {image: name for image, name in classes.items() if name}
    classes = normalize_cells(classes) if reading_version > 1 else classes
    ambiguity = None if declared_splits else split_directories.ambiguity
    return DirectoryLayout(splits, classes, pattern_labels, directories, main_split, ambiguity)


def _assign_split(
    parts: PathParts, images: list[str], split_directories: SplitDirectories, declared_splits: Mapping[str, str]
) -> ImageDirectory:
    """Use the split that is declared for all `images`, or else that of the innermost split directory in `parts`."""
    split_depths = [depth for depth in range(len(parts)) if parts[: depth + 1] in split_directories.split_by_path]
    split_depth = max(split_depths, default=-1)
    split = split_directories.split_by_path.get(parts[: split_depth + 1])
    if declared_splits and len(set(map(declared_splits.get, images))) == 1:
        split = declared_splits.get(images[0]) or split
    non_split_depths = [depth for depth in range(len(parts)) if depth not in split_depths]
    return ImageDirectory(parts, images, split, split_depth, non_split_depths)


def _assign_classes(directories: list[ImageDirectory]) -> list[ImageDirectory]:
    directories_by_split = group_by(directories, lambda directory: directory.split)
    levels = {split: _find_class_level(group) for split, group in directories_by_split.items()}
    return [replace(directory, class_depth=directory.get_depth(levels[directory.split])) for directory in directories]


def _find_class_level(directories: list[ImageDirectory]) -> int:
    """Return the outermost level at which the names of `directories` differ, or a level beyond their paths.

    This skips wrappers, such as the directory that an archive extracts to, and batches, such as part_1 and part_2.
    """
    level = 0
    while names := {directory.get_name(directory.get_depth(level)) for directory in directories} - {""}:
        if len(names) > 1 and not is_batch_series(names):
            break
        level += 1
    return level


def _select_main_split(directories: list[ImageDirectory]) -> str | None:
    """Prefer a split that has classes, then a training split, then the images outside all split directories."""
    labelled_splits = {directory.split for directory in directories if directory.class_name}
    splits = (directory.split for directory in directories)
    return max(splits, key=lambda split: (split in labelled_splits, infer_role(split) == "train", split is None))


def _align_class(directory: ImageDirectory, main_split: str | None, main_classes: Collection[str]) -> ImageDirectory:
    """Look for `main_classes` in the path of `directory`: another split may have one class, or different wrappers."""
    if directory.split == main_split or directory.class_name.lower() in main_classes:
        return directory
    depths = (depth for depth in directory.non_split_depths if directory.get_name(depth).lower() in main_classes)
    return replace(directory, class_depth=next(depths, directory.class_depth))
