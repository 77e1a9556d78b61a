"""Join the columns of all label files by image."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from hf_coreset.data.columns import LABEL_WORDS
from hf_coreset.data.file_tree import get_stem
from hf_coreset.data.imagefolder.cell_values import is_number, normalize_cells, parse_numbers, to_column_name
from hf_coreset.data.imagefolder.label_files import LabelFile
from hf_coreset.data.split_names import has_word, list_non_role_words

MIN_PLACEHOLDER_ROWS = 3  # A value that is constant on fewer rows may be a real label.


@dataclass(frozen=True, eq=False)
class Column:
    name: str  # The value for --label-column. Conflicting columns with one title get their file's stem as a suffix.
    title: str  # As written in the header.
    files: list[LabelFile]
    cells: dict[str, Any]  # By image. An empty cell is None.
    multiple_cells: dict[str, list[Any]]  # For the images whose lines have different cells.
    raw_cells: dict[str, Any]  # `cells` before normalization, for the output of a column that is not the label.

    @property
    def has_header(self) -> bool:
        return self.files[0].has_header

    @property
    def is_explicit(self) -> bool:
        return self.files[0].is_explicit

    @property
    def paths(self) -> list[str]:
        return list(dict.fromkeys(file.path for file in self.files))

    @property
    def has_label_word(self) -> bool:
        return has_word(self.title, LABEL_WORDS) or self.name in LABEL_WORDS

    @property
    def is_numeric(self) -> bool:
        return is_number(next(iter(self.cells.values())))

    @property
    def is_plausible_label(self) -> bool:
        """False for one of a file's numeric columns that is not named as a label, such as a box coordinate."""
        return self.has_label_word or len(self.files[0].columns) == 1 or not self.is_numeric

    def cast_cells(self, cells: list[Any]) -> list[Any]:
        """Apply `parse_numbers` to `cells`, unless they are strings from typed formats such as JSON or Parquet."""
        has_native_types = all(file.has_native_types for file in self.files)
        return cells if has_native_types and set(map(type, cells)) <= {str, type(None)} else parse_numbers(cells)


def join_columns(files: list[LabelFile], reading_version: int) -> list[Column]:
    """Return the columns of `files`. Those with the same title are merged unless they conflict on an image."""
    columns: list[Column] = []
    columns_by_key: dict[Any, list[Column]] = defaultdict(list)
    for file in sorted(files, key=lambda file: (not file.is_explicit, not file.has_header)):
        topic = None if file.is_explicit else _get_topic(file)
        for title in file.columns:
            column = _build_column(file, title)
            # Without a header, only the file names indicate that columns at the same position have the same meaning.
            key = (column.name,) if file.has_header else (column.name, len(file.columns), topic)
            if merged := next((other for other in columns_by_key[key] if _is_compatible(other, column)), None):
                # Extend the containers that were created above: copying them for each file would take quadratic time.
                merged.files.append(file)
                new_images = [image for image in column.cells if merged.cells.get(image) is None]
                merged.cells.update({image: column.cells[image] for image in new_images})
                merged.multiple_cells.update(column.multiple_cells)
                continue
            while any(other.name == column.name for other in columns):
                column = replace(column, name=f"{column.name}_{to_column_name(get_stem(file.path))}")
            columns_by_key[key].append(column)
            columns.append(column)
    return list(map(_normalize_column, columns)) if reading_version > 1 else columns


def has_bounding_boxes(file: LabelFile) -> bool:
    """Return whether `file` lists objects: four numeric columns, with no header or with multiple lines per image."""
    numeric_count = sum(is_number(cells[0]) and max(map(str, cells[:50])) > "1" for cells in file.columns.values())
    return numeric_count >= 4 and (not file.has_header or len(set(file.images)) < len(file.images))


def _get_topic(file: LabelFile) -> str:
    """Return the descriptive words in the name of `file`, such as `variant` for `images_variant_train.txt`."""
    return "_".join(list_non_role_words(f"{get_stem(file.path)} {file.section}"))


def _build_column(file: LabelFile, title: str) -> Column:
    cells = dict(zip(file.images, file.columns[title], strict=True))
    distinct_cells: dict[str, dict[str, Any]] = defaultdict(dict)
    if len(cells) < len(file.images):
        for image, cell in zip(file.images, file.columns[title], strict=True):
            if cell is not None:
                cells[image] = cell
                distinct_cells[image][str(cell)] = cell
    multiple_cells = {image: list(by_text.values()) for image, by_text in distinct_cells.items() if len(by_text) > 1}
    if not file.has_header and len(file.columns) == 1 and not file.is_explicit:
        title = _get_topic(file) or title
    return Column(to_column_name(title), title, [file], cells, multiple_cells, raw_cells=cells)


def _normalize_column(column: Column) -> Column:
    """Make the cells of `column` comparable as labels."""
    normalized = normalize_cells(column.multiple_cells)
    multiple_cells = {image: cells for image, cells in normalized.items() if len(set(map(str, cells))) > 1}
    return replace(column, cells=normalize_cells(column.cells), multiple_cells=multiple_cells)


def _is_compatible(first: Column, second: Column) -> bool:
    pairs = ((first.cells.get(image), cell) for image, cell in second.cells.items())
    return all(left is None or right is None or str(left) == str(right) for left, right in pairs)
