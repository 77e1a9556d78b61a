"""Parse delimited text, JSON, JSON Lines, Parquet and Excel files into grids of cells."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, product
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from bs4 import UnicodeDammit

from hf_coreset.data.class_names import disambiguate_class_names
from hf_coreset.data.file_tree import get_suffix
from hf_coreset.data.imagefolder.cell_values import is_record_list, to_strings, unwrap_list
from hf_coreset.data.reading_version import READING_VERSION
from hf_coreset.data.split_names import has_word
from hf_coreset.errors import CoresetError, summarize_error

FILE_WORDS = {"file", "filename", "filepath", "fname", "path", "image", "img", "photo", "picture"}
CSV_SEPARATORS = (",", ";", "\t", "|")
OTHER_SEPARATORS = ("none", "spaces", "last space")
SAMPLE_LINE_COUNT = 40
MAX_SAMPLE_LINE_LENGTH = 2000
LARGE_TEXT_LENGTH = 2_000_000
MAX_JSON_SECTIONS = 20
MAX_LINES_PER_RECORD = 100
JSON_LINES_PREFIX = re.compile(r'\s*\{".*\}\s*\n\{"')


class Line(NamedTuple):
    number: int  # The 1-based position in the file.
    cells: list[Any]  # An empty cell is None.

    def get_cell(self, column_index: int) -> Any:
        return self.cells[column_index] if column_index < len(self.cells) else None


@dataclass(frozen=True)
class Grid:
    lines: list[Line]
    header: list[str] | None = None  # Set only if the file format stores column names.
    has_native_types: bool = False  # The file format distinguishes numbers from strings.
    section: str = ""  # The Excel sheet or the JSON key that contains the grid.


LineScorer = Callable[[list[Line]], int]


def read_grids(
    path: str, content: bytes, score_lines: LineScorer, read_all: bool = True, reading_version: int = READING_VERSION
) -> list[Grid]:
    """Return the tables in `content`, whose format is detected from the suffix of `path`.

    Text is split at the separator that maximizes `score_lines` on a sample of lines. If `read_all` is false and the
    sample of a large text scores 0, only the sample is returned.
    """
    suffix = get_suffix(path)
    try:
        if suffix == ".parquet":
            return [_from_records(pq.read_table(pa.BufferReader(content)).to_pylist())]
        if suffix in (".xlsx", ".xlsm"):
            return list(_from_excel(content))
        text = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
        if JSON_LINES_PREFIX.match(text) or (suffix in (".jsonl", ".ndjson") and not text.startswith("[")):
            return [_from_json_lines(text)]
        if suffix in (".json", ".jsonl"):
            document = json.loads(text)
            return list(_from_json(_resolve_class_ids(document) if reading_version > 1 else document))
        return [_from_text(text, score_lines, read_all)]
    except Exception as error:  # The parsers have no common exception type.
        raise CoresetError(f"Cannot read {path}: {summarize_error(error).rstrip('.')}.") from None


def _from_text(text: str, score_lines: LineScorer, read_all: bool) -> Grid:
    texts = io.StringIO(text, newline="").readlines()
    strided_texts = texts[SAMPLE_LINE_COUNT :: max(1, len(texts) // SAMPLE_LINE_COUNT)]
    sample = [line[:MAX_SAMPLE_LINE_LENGTH] for line in (*texts[:SAMPLE_LINE_COUNT], *strided_texts)]
    separators = [separator for separator in CSV_SEPARATORS if any(separator in line for line in sample)]
    samples = {separator: _split_lines(sample, separator) for separator in (*separators, *OTHER_SEPARATORS)}
    scores = {separator: score_lines(lines) for separator, lines in samples.items()}

    def rank_separator(separator: str) -> tuple[int, bool]:
        """Prefer spaces only if they raise the score or nothing scores, because file names may contain spaces."""
        splits_majority = 2 * sum(len(line.cells) > 1 for line in samples[separator]) > len(samples[separator])
        return scores[separator], splits_majority and (separator in CSV_SEPARATORS or not scores[separator])

    best_separator = max(samples, key=rank_separator)
    if not scores[best_separator] and not read_all and len(text) > LARGE_TEXT_LENGTH:
        return Grid(samples[best_separator])
    *lines, sentinel = _split_lines([*texts, "end"], best_separator)
    if sentinel.cells != ["end"]:  # An unclosed quote consumes the rest of the file, including the sentinel.
        raise ValueError(f"the quote that opens after line {lines[-1].number if lines else 0} is never closed")
    return Grid(lines)


def _split_lines(texts: list[str], separator: str) -> list[Line]:
    if separator in CSV_SEPARATORS:
        reader = csv.reader(texts, delimiter=separator, skipinitialspace=True)
        return _build_lines((reader.line_num, cells) for cells in reader)
    data_lines = [(number, text) for number, text in enumerate(texts, 1) if text.strip() and not text.startswith("#")]
    if separator == "none":
        return _build_lines((number, [text.strip().strip('"')]) for number, text in data_lines)
    if separator == "last space":
        return _build_lines((number, text.rsplit(None, 1)) for number, text in data_lines)
    # If the word count varies, all words after the first form one cell, as in `a.jpg red oak`.
    word_counts = {len(text.split()) for _, text in (data_lines[2:-1] or data_lines[:-1])}
    return _build_lines((number, text.split(None, 1 if len(word_counts) > 1 else -1)) for number, text in data_lines)


def _build_lines(rows: Iterable[tuple[int, list[Any]]]) -> list[Line]:
    """Convert pairs of a line number and cells to lines: strip strings, map empty cells to None, drop empty lines."""
    rows = ((number, [(cell.strip() or None) if type(cell) is str else cell for cell in row]) for number, row in rows)
    return [Line(number, cells) for number, cells in rows if cells.count(None) < len(cells)]


def _from_records(records: list[dict[str, Any]]) -> Grid:
    header = list(dict.fromkeys(key for record in records for key in record))
    return _from_rows((list(map(record.get, header)) for record in records), header)


def _from_rows(rows: Iterable[list[Any]], header: list[str] | None = None) -> Grid:
    return Grid(_build_lines(enumerate(rows, 1)), header, has_native_types=True)


def _from_excel(content: bytes) -> Iterator[Grid]:
    from openpyxl import load_workbook  # Deferred, because the import is slow and few datasets need it.

    for sheet in load_workbook(io.BytesIO(content), read_only=True, data_only=True).worksheets:
        yield Grid(_build_lines(enumerate(map(to_strings, sheet.values), 1)), section=sheet.title)


def _from_json_lines(text: str) -> Grid:
    records = []
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            records.append({**json.loads(line.strip() or "{}")})
        except (ValueError, TypeError):
            raise ValueError(f"line {number} should be one JSON object, but is {line[:60].strip()!r}") from None
    return _from_records(records)


def _resolve_class_ids(document: Any) -> Any:
    """Replace the ids in `{"classes": [...], "labels": {image: id}}`, FiftyOne's format, with their class names."""
    match document:
        case {"classes": list(classes), "labels": dict(labels)}:
            names = dict(enumerate(disambiguate_class_names(list(map(str, classes)))))
        case _:
            return document

    def resolve_target(target: Any) -> Any:
        if isinstance(target, list):
            return list(map(resolve_target, target))
        if isinstance(target, dict):  # A label with a confidence or attributes.
            return target | {"label": resolve_target(target.get("label"))}
        return names.get(target, target)

    resolved_labels = {image: resolve_target(target) for image, target in labels.items()}
    if any(isinstance(target, dict) or is_record_list(target) for target in labels.values()):
        # An unlabelled image has null instead of a record.
        resolved_labels = {image: target or {} for image, target in resolved_labels.items()}
    return document | {"labels": resolved_labels}


def _from_json(value: Any) -> Iterator[Grid]:
    """Yield every tabular interpretation of `value`. The caller keeps those that refer to its images."""
    if is_record_list(value):
        yield _from_records([flat_record for record in value for flat_record in _flatten_record(record)])
    elif isinstance(value, list):
        yield _from_rows(item if isinstance(item, list) else [item] for item in value)
    elif isinstance(value, dict) and (columns := _extract_columns(value)):
        yield _from_rows(map(list, zip(*columns, strict=True)), list(value))
    elif isinstance(value, dict):
        yield from _from_json_object(value)


def _from_json_object(mapping: dict[str, Any]) -> Iterator[Grid]:
    """Interpret `mapping` as {file: record or label}, as {class or split: files}, and as {section: table}."""
    if all(isinstance(value, dict) for value in mapping.values()):
        yield from _from_json([{"key": key} | record for key, record in mapping.items()])
    else:
        yield _from_rows([key, value] for key, value in mapping.items())
    lists = {key: value for key, value in mapping.items() if isinstance(value, list)}
    yield _from_rows([path, key] for key, paths in lists.items() for path in paths if isinstance(path, str))
    for key, value in mapping.items() if len(mapping) <= MAX_JSON_SECTIONS else ():
        if isinstance(value, dict) or (lists.get(key) and isinstance(value[0], dict | list)):
            yield from (replace(grid, section=f"{key} {grid.section}".strip()) for grid in _from_json(value))


def _extract_columns(mapping: dict[str, Any]) -> list[list[Any]] | None:
    """Return the columns of `{"file": [...], "label": [...]}`, or of pandas' variant with a dict per column."""
    columns = [list(value.values()) if isinstance(value, dict) else value for value in mapping.values()]
    if not all(isinstance(column, list) for column in columns) or len(set(map(len, columns))) != 1:
        return None
    has_file_column = any(has_word(key, FILE_WORDS) and not re.search(r"[.\d]", key) for key in mapping)
    return columns if has_file_column and len(columns) > 1 and not any(map(is_record_list, columns)) else None


def _flatten_record(record: dict[str, Any], prefix: str = "") -> list[dict[str, Any]]:
    """Flatten nested objects to keys such as `data.image`. A list of objects results in one record per object."""
    scalars = {}
    nested_records = []
    for key, raw_value in record.items():
        value = raw_value if prefix else unwrap_list(raw_value)
        children = [value] if isinstance(value, dict) else value
        if is_record_list(children):
            nested_records.append([flat for child in children for flat in _flatten_record(child, f"{prefix}{key}.")])
        else:
            scalars[prefix + key] = value
    combinations = islice(product(*nested_records), MAX_LINES_PER_RECORD)
    return [scalars | {key: cell for part in parts for key, cell in part.items()} for parts in combinations]
