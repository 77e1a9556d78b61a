"""Detect the header of a grid, and extract its columns by title."""

from collections import Counter
from itertools import zip_longest
from typing import Any

from hf_coreset.data.file_tree import is_image
from hf_coreset.data.imagefolder.cell_values import is_number, to_column_name, to_path
from hf_coreset.data.imagefolder.grids import FILE_WORDS, Grid, Line
from hf_coreset.data.imagefolder.image_index import ImageIndex
from hf_coreset.data.split_names import has_word
from hf_coreset.errors import CoresetError

ID_WORDS = {*FILE_WORDS, "id", "name"}
MAX_COMPARED_LINES = 200
Header = list[Any] | None


def split_header(grid: Grid, file_column: int, index: ImageIndex) -> tuple[Header, list[Line]]:
    """Return the header of `grid`, or None, and its data lines.

    The header precedes the first line whose `file_column` refers to an image, as may captions and missing images.
    """
    if grid.header:
        return grid.header, grid.lines
    paths = enumerate(to_path(line.get_cell(file_column)) for line in grid.lines)
    data_start = next((row for row, path in paths if index.has_candidates(path) and not _is_file_title(path)), 0)
    sample = grid.lines[data_start : data_start + MAX_COMPARED_LINES]
    widths = list(map(_get_width, sample))
    # A line with a single cell is a caption, unless the table has a single column.
    candidate_rows = [row for row in range(data_start) if max(widths) == 1 or _get_width(grid.lines[row]) > 1]
    scores = {row: _score_header(grid.lines[row], sample, file_column) for row in candidate_rows[:MAX_COMPARED_LINES]}
    header_row = max(scores, key=lambda row: (scores[row], row), default=None)
    if header_row is None or not any(scores[header_row]):
        return None, grid.lines[min(candidate_rows, default=data_start) :]
    header = grid.lines[header_row].cells
    lines = [line for line in grid.lines[header_row + 1 :] if line.cells != header]
    # R's write.table omits the title of the row names.
    lacks_first_title = file_column == 0 and len(header) == min(widths) - 1 and not _is_file_title(to_path(header[0]))
    return [None, *header] if lacks_first_title else header, lines


def extract_columns(path: str, header: Header, lines: list[Line], file_column: int) -> dict[str, list[Any]]:
    """Return the cells of all columns except `file_column`, by title. The default titles are column_1, column_2, ..."""
    if not header:
        lines = _merge_trailing_cells(lines, file_column)
        titles = {column: f"column_{column + 1}" for column in range(max(map(_get_width, lines)))}
    else:
        titles = {column: str(title).strip() for column, title in enumerate(header) if title is not None}
        for line in lines:
            if len(line.cells) > len(header) and _get_width(line) > len(header):
                raise CoresetError(
                    f"{path}, line {line.number}: expected {len(header)} values, found {line.cells}. "
                    "Quote values that contain the separator."
                )
    titles.pop(file_column, None)
    if duplicates := [name for name, count in Counter(map(to_column_name, titles.values())).items() if count > 1]:
        raise CoresetError(f"Expected distinct column names in {path}, found {duplicates[0]!r} twice. Rename one.")
    columns = dict(enumerate(zip_longest(*(line.cells for line in lines))))
    return {title: list(columns.get(column, [None] * len(lines))) for column, title in titles.items()}


def _merge_trailing_cells(lines: list[Line], file_column: int) -> list[Line]:
    """Merge the trailing cells into a list if each is a label, as in `a.jpg,cat` and `b.jpg,dog,cat`."""
    widths = set(map(_get_width, lines))
    if len(widths) == 1:
        return lines
    start = max(file_column + 1, min(widths) - 1)
    trailing_values = {str(cell) for line in lines for cell in line.cells[start + 1 :] if cell is not None}
    if trailing_values.isdisjoint(str(line.get_cell(start)) for line in lines):
        return lines
    return [Line(line.number, [*line.cells[:start], line.cells[start : _get_width(line)]]) for line in lines]


def _get_width(line: Line) -> int:
    """Return the number of cells in `line`, without trailing empty cells."""
    width = len(line.cells)
    while width and line.cells[width - 1] is None:
        width -= 1
    return width


def _has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


def _is_file_title(text: str) -> bool:
    return not _has_digit(text) and "/" not in text and not is_image(text) and has_word(text, ID_WORDS)


def _score_header(candidate: Line, sample: list[Line], file_column: int) -> tuple[bool, bool, bool]:
    """Return the evidence that `candidate` is the header of the data lines in `sample`, strongest first."""
    path = to_path(candidate.get_cell(file_column))
    if is_image(path):
        return False, False, False

    def is_data_like(column: int, cell: Any) -> bool:
        data_cells = [line.get_cell(column) for line in sample]
        return cell in data_cells or (is_number(cell) and is_number(data_cells[0]))

    cells = {column: cell for column, cell in enumerate(candidate.cells) if cell is not None and column != file_column}
    differs_from_data = bool(cells) and not any(is_data_like(column, cell) for column, cell in cells.items())
    lacks_digit = not _has_digit(path) and all(_has_digit(to_path(line.get_cell(file_column))) for line in sample)
    return _is_file_title(path), differs_from_data, lacks_digit
