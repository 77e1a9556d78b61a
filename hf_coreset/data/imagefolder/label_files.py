"""Match the lines of a grid to images. A grid with a column of image references is a label file."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

from hf_coreset.data.file_tree import get_directory, get_file_name, get_stem, get_suffix
from hf_coreset.data.imagefolder.cell_values import is_number, to_column_name, to_path
from hf_coreset.data.imagefolder.grids import FILE_WORDS, Grid, Line
from hf_coreset.data.imagefolder.headers import ID_WORDS, Header, extract_columns, split_header
from hf_coreset.data.imagefolder.image_index import ImageIndex, ImageReference
from hf_coreset.data.split_names import find_role_word, has_word, infer_role, list_non_role_words
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import format_list, quote_arguments

SAMPLE_LINE_COUNT = 200
COUNTER_WORDS = {"epoch", "step", "iteration", "pixel"}
ID_COLUMNS = ("image_id", "id", "column_1")


@dataclass(frozen=True)
class LabelFile:
    path: str
    section: str  # The Excel sheet or the JSON key, in a file with multiple tables.
    images: list[str]  # The image of each line.
    columns: dict[str, list[Any]]  # The cells by title, without the column of image references.
    has_header: bool
    has_native_types: bool
    is_explicit: bool  # Passed with --labels.
    has_numeric_references: bool = False  # Bare numbers may match file names by chance.
    missing_paths: Sequence[str] = ()  # The references that match no image.

    @property
    def split_word(self) -> str | None:
        return _find_split_word(self.path, self.section)


def score_references(lines: list[Line], index: ImageIndex) -> int:
    """Return the highest number of image references in a column. A path into a dataset directory counts twice."""
    parents = ([get_file_name(get_directory(path)) for path in paths] for paths in _collect_references(lines, index))
    return max((len(names) + sum(map(index.is_directory_name, names)) for names in parents), default=0)


def match_images(path: str, grid: Grid, index: ImageIndex, is_explicit: bool) -> LabelFile | None:
    """Return `grid`, which was read from `path`, as a label file, or None if it does not list the images in `index`."""
    column_paths = _collect_references(_sample_lines(grid.lines), index)
    column_paths = column_paths if any(column_paths) else _collect_references(grid.lines, index)
    if not any(column_paths):
        return None
    header, lines = split_header(grid, _select_file_column(column_paths, grid.header), index)
    file_column = _select_file_column(column_paths, header)
    references = _build_references(lines, file_column, index)
    role = infer_role(_find_split_word(path, grid.section))
    matches = index.resolve_references(references, path, role)
    is_numeric = all(map(str.isdecimal, column_paths[file_column]))
    if is_numeric:
        title = _get_title(header, file_column) if header else "id"
        is_plausible = _is_id_column(matches, index, title, bool(role), _has_class_column(lines, file_column))
    else:
        is_plausible = _compute_coverage(matches, index) >= 0.5 or 2 * sum(map(bool, matches)) >= len(matches)
    if not any(matches) or not (is_explicit or is_plausible):
        return None
    _reject_ambiguous_references(path, references, matches)
    images = [match[0] for match in matches if match]
    columns = extract_columns(path, header, list(compress(lines, matches)), file_column)
    missing = [reference.path or "(blank)" for reference, match in zip(references, matches, strict=True) if not match]
    return LabelFile(
        path, grid.section, images, columns, bool(header), grid.has_native_types, is_explicit, is_numeric, missing
    )


def join_by_id(path: str, grid: Grid, id_files: Sequence[LabelFile], is_explicit: bool) -> LabelFile | None:
    """Return `grid` as a label file if one of `id_files` in its directory maps its ids to images, as in CUB."""
    siblings = [file for file in id_files if get_directory(file.path) == get_directory(path)]
    for id_file in [file for file in siblings if file.path == path] or siblings:
        image_by_id = _map_ids_to_images(id_file)
        if not image_by_id or not grid.lines:
            continue
        starts_with_header = not grid.header and str(grid.lines[0].cells[0]) not in image_by_id
        header = grid.lines[0].cells if starts_with_header else grid.header
        names = list(map(to_column_name, header or ["column_1"]))
        id_column = next((names.index(name) for name in ID_COLUMNS if name in names), None)
        if id_column is None:
            continue
        lines = [line for line in grid.lines[int(starts_with_header) :] if str(line.get_cell(id_column)) in image_by_id]
        images = [image_by_id[str(line.cells[id_column])] for line in lines]
        # A list of classes has ids too, so only a column named image_id may omit images.
        if images and (names[id_column] == "image_id" or len(set(images)) == len(image_by_id)):
            columns = extract_columns(path, header, lines, id_column)
            return LabelFile(path, grid.section, images, columns, bool(header), grid.has_native_types, is_explicit)
    return None


def collect_distinct_values(lines: list[Line]) -> list[set[str]]:
    """Return the distinct cells of each column, as strings."""
    column_count = len(lines[0].cells) if lines else 0
    return [{str(line.get_cell(column)) for line in lines} for column in range(column_count)]


def _find_split_word(path: str, section: str) -> str | None:
    """Return the split that is named by `section`, by the stem of `path`, or by a directory such as `lists/val/`."""
    stem = get_stem(path)
    if has_word(stem, ("submission", "holdout", "heldout")):
        return "test"
    directories = [name for name in path.split("/")[:-1] if not list_non_role_words(name)]
    word = next(filter(None, map(find_role_word, [section, stem, *directories[-1:]])), None)
    return "train" if infer_role(word) == "train" and stem.lower() != "training" else word


def _sample_lines(lines: list[Any]) -> list[Any]:
    return lines[:: max(1, len(lines) // SAMPLE_LINE_COUNT)]


def _get_title(header: Header, column: int) -> str:
    return str(header[column]) if header and column < len(header) else ""


def _collect_references(lines: list[Line], index: ImageIndex) -> list[set[str]]:
    """Return, for each column, the distinct cells that could refer to an image."""
    column_count = max((len(line.cells) for line in lines), default=0)
    columns = ({to_path(line.get_cell(column)) for line in lines} for column in range(column_count))
    return [set(filter(index.has_candidates, paths)) for paths in columns]


def _select_file_column(column_paths: list[set[str]], header: Header) -> int:
    """Return the column of image references. The match count ranks last: line numbers also match 1.jpg and 2.jpg."""

    def rank_column(column: int) -> tuple[bool, bool, bool, int]:
        title = _get_title(header, column)
        is_text = not all(map(str.isdecimal, column_paths[column]))
        return is_text, has_word(title, FILE_WORDS), has_word(title, ID_WORDS), len(column_paths[column])

    max_count = max(map(len, column_paths))
    return max((column for column, paths in enumerate(column_paths) if 2 * len(paths) >= max_count), key=rank_column)


def _build_references(lines: list[Line], file_column: int, index: ImageIndex) -> list[ImageReference]:
    """Return the reference of each line. Columns of directory names disambiguate images that have the same name."""
    sample = _sample_lines(lines)
    hint_columns = [
        column
        for column in range(max((len(line.cells) for line in sample), default=0))
        if column != file_column
        if sum(index.is_directory_name(line.get_cell(column)) for line in sample) >= 0.9 * len(sample)
    ]
    hints = (tuple(map(to_path, map(line.get_cell, hint_columns))) for line in lines)
    return list(map(ImageReference, (to_path(line.get_cell(file_column)) for line in lines), hints))


def _compute_coverage(matches: list[list[str]], index: ImageIndex) -> float:
    """Return the fraction of images that are matched, among those in the directories of `matches`."""
    directories = {get_directory(image) for match in _sample_lines(matches) for image in match}
    image_count = sum(index.directory_sizes[directory] for directory in directories)
    return len({match[0] for match in matches if match}) / max(1, image_count)


def _is_id_column(matches: list[list[str]], index: ImageIndex, title: str, has_role: bool, has_classes: bool) -> bool:
    """Return whether numeric references are image ids. Class ids and epoch numbers also match 1.jpg and 2.jpg."""
    if has_word(title, COUNTER_WORDS):
        return False
    has_id_title = has_word(title, ID_WORDS)
    has_distinct_images = 2 * len({match[0] for match in matches if match}) >= len(matches)
    has_evidence = has_distinct_images and (has_classes or (has_role and has_id_title))
    return has_evidence or _compute_coverage(matches, index) > (0.5 if has_id_title else 0.9)


def _has_class_column(lines: list[Line], file_column: int) -> bool:
    """Return whether a column repeats its values, and none has a unique name per line, as a list of classes does."""
    columns = [values for column, values in enumerate(collect_distinct_values(lines)) if column != file_column]
    has_unique_names = any(len(values) == len(lines) and not is_number(next(iter(values))) for values in columns)
    return not has_unique_names and any(2 <= len(values) <= len(lines) / 2 for values in columns)


def _reject_ambiguous_references(path: str, references: list[ImageReference], matches: list[list[str]]) -> None:
    for reference, images in zip(references, matches, strict=True):
        if len(images) > 1:
            first_parts, second_parts = (image.split("/") for image in images[:2])
            depth = list(map(str.__eq__, first_parts, second_parts)).index(False)
            is_directory = depth + 1 < len(second_parts)
            pattern = "/".join(second_parts[: depth + 1]) if is_directory else f"*{get_suffix(images[1])}"
            raise CoresetError(
                f"{path} lists {reference.path!r}, which could be {format_list(images, 3)}. List its full path, "
                f"or exclude the other images, as with {quote_arguments('--ignore', pattern)}."
            )


def _map_ids_to_images(file: LabelFile) -> dict[str, str]:
    """Return the image of each id, or an empty dict unless `file` has a column with a unique id per line."""
    columns = {to_column_name(title): cells for title, cells in file.columns.items()}
    ids = next((columns[name] for name in ID_COLUMNS if name in columns), None)
    image_by_id = dict(zip(map(str, ids), file.images, strict=True)) if ids else {}
    return image_by_id if len(image_by_id) == len(file.images) else {}
