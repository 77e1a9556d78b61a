"""`RowIndex`: the content hash, file path and label of each row of a split, without the images."""

import os
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import PurePath
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from pandas.util import hash_array

from hf_coreset.data.columns import LabelColumn
from hf_coreset.data.shards import Shard
from hf_coreset.data.splits import Split, extract_image_bytes
from hf_coreset.data.targets import read_labels
from hf_coreset.formatting import escape_surrogates
from hf_coreset.storage import compute_digest

HASH_TYPE = pa.binary(16)
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # Odd, so that multiplication modulo 2**64 is invertible.
EMPTY_INDEX = pa.schema(
    {"hash": HASH_TYPE, "file": pa.binary(), "nbytes": pa.int64(), "values": pa.uint64(), "label": pa.null()}
).empty_table()


@dataclass(frozen=True)
class RowIndex:
    """A table with one row for each row of a split.

    `hash`, `file` and `nbytes` describe the encoded image. `values` is a hash of all other columns, `label` is the raw
    label, and `shard` is the index of the row's shard.
    """

    table: pa.Table

    @classmethod
    def from_shards(cls, shard_indexes: list[pa.Table]) -> Self:
        tables = [
            table.append_column("shard", pa.array(np.full(len(table), shard_number, np.int32)))
            for shard_number, table in enumerate(shard_indexes or [EMPTY_INDEX])
        ]
        return cls(pa.concat_tables(tables, promote_options="default"))

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def hashes(self) -> np.ndarray:
        """The image hashes, as a zero-copy array of 16-byte elements."""
        column = self.table["hash"].combine_chunks()
        return np.frombuffer(column.buffers()[1] or b"", "V16", len(column), 16 * column.offset)

    @cached_property
    def raw_file_paths(self) -> list[str]:
        """Each image's path as the file system has it, or "" if it has none."""
        return [path.decode(errors="surrogateescape") for path in self.table["file"].to_pylist()]

    @cached_property
    def file_paths(self) -> list[str]:
        """`raw_file_paths` with invalid UTF-8 escaped."""
        return [path if path.isascii() else escape_surrogates(path) for path in self.raw_file_paths]

    @cached_property
    def display_paths(self) -> list[str]:
        """`file_paths`, with absolute paths made relative to their common parent directory."""
        paths = self.file_paths
        if not paths or not PurePath(paths[0]).is_absolute():
            return paths
        first_parents = PurePath(min(filter(None, paths))).parents
        last_parents = PurePath(max(paths)).parents
        common_parent = next((parent for parent in first_parents if parent in last_parents), "")
        return [path.removeprefix(f"{common_parent}{os.sep}") for path in paths]

    @property
    def images_digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.hashes.tobytes())

    @property
    def values_digest(self) -> str:
        return compute_digest(self.table["values"].to_numpy())

    @property
    def content_digest(self) -> str:
        return compute_digest(self.images_digest, self.values_digest)

    @property
    def names_digest(self) -> str:
        return compute_digest(_hash_cells(self.table["file"].combine_chunks()))

    def count_rows_per_shard(self, shard_count: int) -> list[int]:
        """Return the row count of each shard, padded with zeros to `shard_count` elements."""
        return np.bincount(self.table["shard"].to_numpy(), minlength=shard_count).tolist()

    def split_by_shard(self, shard_count: int) -> list[pa.Table]:
        sizes = self.count_rows_per_shard(shard_count)
        return [self.table.slice(stop - size, size) for size, stop in zip(sizes, accumulate(sizes), strict=True)]


def index_shard(split: Split, shard: Shard, image_column: str | None, label_column: LabelColumn | None) -> pa.Table:
    """Read `shard` and return its part of a `RowIndex` table, without the `shard` column."""
    tables = []
    for row_indices, table in split.read_shard(shard):
        if shard.files is not None:
            files = pa.array([shard.files[row].encode(errors="surrogateescape") for row in row_indices], pa.binary())
        elif image_column:
            files = pc.struct_field(table[image_column], "path").fill_null("").cast(pa.binary())
        else:
            files = pa.array([b""] * len(table), pa.binary())
        images = extract_image_bytes(table[image_column]) if image_column else [b""] * len(table)
        columns = {
            "hash": hash_images(images),
            "file": files,
            "nbytes": np.array([len(image) for image in images], np.int64),
            "values": hash_other_columns(table, image_column),
            "label": read_labels(table.column, label_column) if label_column else pa.nulls(len(table)),
        }
        tables.append(pa.table(columns))
    return pa.concat_tables(tables).combine_chunks() if tables else EMPTY_INDEX


def hash_images(images: list[bytes]) -> pa.Array:
    return pa.array(map(xxhash.xxh3_128_digest, images), HASH_TYPE)


def hash_other_columns(table: pa.Table, image_column: str | None) -> np.ndarray:
    """Return one hash per row over all columns except `image_column`."""
    columns = [table[name].combine_chunks() for name in sorted(table.column_names) if name != image_column]
    return _hash_rows(columns, len(table))


def _hash_rows(columns: list[pa.Array], row_count: int) -> np.ndarray:
    hashes = np.zeros(row_count, np.uint64)
    for column in columns:
        hashes = hash_array(hashes * HASH_MULTIPLIER + _hash_cells(column) + np.uint64(1))
    return hashes


def _hash_cells(cells: pa.Array) -> np.ndarray:
    """Return a 64-bit hash of each cell, of any type. It does not depend on the other cells of the batch."""
    data_type = cells.type
    if isinstance(data_type, pa.BaseExtensionType):
        return _hash_cells(cells.storage)
    if pa.types.is_struct(data_type):
        hashes = _hash_rows(cells.flatten(), len(cells))
    elif pa.types.is_nested(data_type) and not pa.types.is_map(data_type):
        lengths = pc.list_value_length(cells).fill_null(0).to_numpy().astype(np.int64)
        stops = np.cumsum(lengths)
        element_hashes = _hash_cells(pc.list_flatten(cells))
        element_indices = (np.arange(len(element_hashes)) - np.repeat(stops - lengths, lengths)).astype(np.uint64)
        prefix_sums = np.append(np.uint64(0), np.cumsum(hash_array(element_hashes + element_indices * HASH_MULTIPLIER)))
        hashes = prefix_sums[stops] - prefix_sums[stops - lengths]
    elif pa.types.is_integer(data_type) or pa.types.is_boolean(data_type):
        hashes = hash_array(cells.cast(pa.int64(), safe=False).fill_null(0).to_numpy())
    elif pa.types.is_floating(data_type):
        hashes = hash_array(cells.cast(pa.float64()).fill_null(0).to_numpy())
    else:
        encoded = (cell if isinstance(cell, bytes) else repr(cell).encode() for cell in cells.to_pylist())
        hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, encoded), np.uint64, len(cells))
    return np.where(cells.is_null().to_numpy(zero_copy_only=False), HASH_MULTIPLIER, hashes)
