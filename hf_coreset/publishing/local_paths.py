"""Redact local directories from the strings in Arrow tables, so that distinct values stay distinct.

Paths lose their common directory: `/home/me/scans/a/1.dcm` and `/home/me/scans/b/1.dcm` become `a/1.dcm` and
`b/1.dcm`. If that would make two values equal, a numbered placeholder such as `local-1/` replaces each directory.
"""

import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from hf_coreset.data.columns import is_text

FILE_SCHEME = r"file:(?://(?:localhost)?)?(?:/(?=[A-Za-z]:))?"
WORD_START = r"(?<![\w/\\.~%-])"  # Not within a URL or a relative path.
PATH_START = re.compile(rf"{WORD_START}({FILE_SCHEME})?(?=/[^/\s]|[A-Za-z]:[\\/][^/]|\\\\\w)")
PATH_END = re.compile(r"""["'\n\t]|::|[,;|\s]+(?=/|[A-Za-z]:[\\/]|file:)|$""")
PATH_PREFILTER = r"(^|[^\w/.~%-])(/[^/\s]|[A-Za-z]:[\\/]|\\\\\w|file:)"  # Runs in Arrow, and has no false negatives.
HOME_DIRECTORY = re.compile(r"(/home|/Users|[A-Za-z]:[\\/]Users|\\\\[^\\]+)[\\/][^\\/]+[\\/]")
type StringMapper = Callable[[pa.Array, str], pa.Array]  # Takes the strings of a column or field, and its dotted name.


@dataclass
class PathRedactor:
    replacements: dict[str, str]  # By the directory to remove, which ends in a slash.
    keeps_scheme: bool = False  # Whether `file://` stays verbatim, so that no two spellings of a URL become equal.

    @classmethod
    def from_tables(cls, tables: Iterable[pa.Table], local_directories: Iterable[str | Path]) -> "PathRedactor":
        """Scan `tables` for local paths. `local_directories`, such as the dataset's, count as local in any case."""
        scanner = _PathScanner([Path.home(), Path.cwd(), tempfile.gettempdir(), *local_directories])
        for table in tables:
            _map_table_strings(table, scanner.scan_strings)
        directories = sorted(set(map(_find_common_directory, scanner.directories.values())))
        redactor = cls(dict.fromkeys(directories, ""))
        placeholder = "local"
        # This terminates: with a placeholder that occurs in no string, `redact_text` is invertible.
        while scanner.has_collisions(redactor.redact_text):
            placeholder += "-"
            replacements = {directory: f"{placeholder}{number}/" for number, directory in enumerate(directories, 1)}
            redactor = cls(replacements, keeps_scheme=True)
        return redactor

    def redact_table(self, table: pa.Table) -> pa.Table:
        return _map_table_strings(table, self._redact_strings) if self.replacements else table

    def redact_text(self, text: str) -> str:
        def replace_match(match: re.Match[str]) -> str:
            scheme = match[1] or ""
            if not self.keeps_scheme:  # A file URL keeps enough of its scheme to differ from the plain path.
                scheme = scheme.replace("//", "").replace("localhost", "localhost:")
            return scheme + self.replacements[match[2]]

        return self._pattern.sub(replace_match, text)

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self.replacements, key=len, reverse=True)
        return re.compile(f"{WORD_START}({FILE_SCHEME})?({'|'.join(map(re.escape, longest_first))})")

    def _redact_strings(self, strings: pa.Array, field_name: str) -> pa.Array:
        if not pc.any(pc.match_substring_regex(strings, PATH_PREFILTER)).as_py():
            return strings
        return pa.array([text and self.redact_text(text) for text in strings.to_pylist()], strings.type)


class _PathScanner:
    """Collects the strings that contain local paths, and a hash of every other string."""

    def __init__(self, local_directories: list[str | Path]) -> None:
        roots = {f"{directory}{os.sep}" for directory in map(Path, local_directories) if directory != directory.parent}
        self.roots = sorted(roots, key=len, reverse=True)
        self.directories: dict[str, set[str]] = defaultdict(set)  # By the root that contains them.
        self.strings_with_paths: dict[str, set[str]] = defaultdict(set)  # By field name.
        self.other_hashes: dict[str, list[np.ndarray]] = defaultdict(list)  # By field name.
        self.is_directory = cache(os.path.isdir)

    def scan_strings(self, strings: pa.Array, field_name: str) -> pa.Array:
        """Record `strings` and return them unchanged, as a `StringMapper`."""
        distinct = pc.unique(strings).drop_null()
        candidates = distinct.filter(pc.match_substring_regex(distinct, PATH_PREFILTER)).to_pylist()
        with_paths = set(filter(self._record_directories, candidates))
        self.strings_with_paths[field_name] |= with_paths
        self.other_hashes[field_name].append(_hash_strings(set(distinct.to_pylist()) - with_paths))
        return strings

    def has_collisions(self, redact: Callable[[str], str]) -> bool:
        """Return whether `redact` makes a string equal to another redacted string, or to any string of its field."""
        redacted = {text: redact(text) for strings in self.strings_with_paths.values() for text in strings}
        return len(set(redacted.values())) < len(redacted) or any(
            np.isin(_hash_strings(redacted[text] for text in strings), np.concatenate(self.other_hashes[name])).any()
            for name, strings in self.strings_with_paths.items()
        )

    def _record_directories(self, text: str) -> bool:
        """Record the directory of each local path in `text`, and return whether there is any."""
        has_local_path = False
        for match in PATH_START.finditer(text):
            path = PATH_END.split(text[match.end() :], maxsplit=1)[0]
            if root := self._find_root(path, is_url=bool(match[1])):
                self.directories[root].add(max(root, _get_directory(path), key=len))
                has_local_path = True
        return has_local_path

    def _find_root(self, path: str, is_url: bool) -> str | None:
        """Return the local root of `path`, or None if it only looks like a path, as the class ID `/m/01g317` does."""
        if root := next((root for root in self.roots if path.startswith(root)), None):
            return root
        if match := HOME_DIRECTORY.match(path):
            return match[0]
        if not path.startswith("/"):
            return _get_directory(path[:3])  # A Windows drive.
        top_directories = _get_directory(path).split("/")[1:-1][:2]
        is_local = top_directories and (is_url or self.is_directory("/" + "/".join(top_directories)))
        return f"/{top_directories[0]}/" if is_local else None


def _get_directory(path: str) -> str:
    """Return `path` up to and including its last slash or backslash."""
    return path[: max(path.rfind("/"), path.rfind("\\")) + 1]


def _find_common_directory(directories: set[str]) -> str:
    """Return the deepest directory that contains all `directories`, which may be of another operating system."""
    common_directory = min(directories)
    while not max(directories).startswith(common_directory):  # A prefix of both extremes is a prefix of all.
        common_directory = _get_directory(common_directory[:-1])
    return common_directory


def _hash_strings(strings: Iterable[str]) -> np.ndarray:
    return np.fromiter((xxhash.xxh3_64_intdigest(text.encode()) for text in strings), np.uint64)


def _map_table_strings(table: pa.Table, mapper: StringMapper) -> pa.Table:
    columns = [
        pa.chunked_array([_map_strings(chunk, name, mapper) for chunk in table[name].chunks], table[name].type)
        for name in table.column_names
    ]
    return pa.table(columns, schema=table.schema)


def _map_strings(values: pa.Array, name: str, mapper: StringMapper) -> pa.Array:
    """Apply `mapper` to the strings in `values`, at any depth of lists and structs."""
    data_type = values.type
    if is_text(data_type):
        return mapper(values.cast(pa.large_string()), name).cast(data_type)
    if isinstance(data_type, pa.JsonType):  # `datasets` escapes each slash as `\/`, which is equivalent in JSON.
        values = data_type.wrap_array(pc.replace_substring_regex(values.storage, r"(\\\\)|\\(/)", r"\1\2"))
    if isinstance(data_type, pa.BaseExtensionType):
        return data_type.wrap_array(_map_strings(values.storage, name, mapper))
    if pa.types.is_dictionary(data_type):
        return pa.DictionaryArray.from_arrays(values.indices, _map_strings(values.dictionary, name, mapper))
    if pa.types.is_struct(data_type) and data_type.num_fields:
        children = [_map_strings(values.field(field.name), f"{name}.{field.name}", mapper) for field in data_type]
        return pa.StructArray.from_arrays(children, fields=list(data_type), mask=values.is_null())
    if pa.types.is_list(data_type) or pa.types.is_large_list(data_type) or pa.types.is_fixed_size_list(data_type):
        offsets = np.append(0, np.cumsum(pc.list_value_length(values).fill_null(0).to_numpy(), dtype=np.int64))
        items = _map_strings(values.flatten(), name, mapper)
        return pa.LargeListArray.from_arrays(offsets, items, mask=values.is_null()).cast(data_type)
    return values
