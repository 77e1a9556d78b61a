"""`Split`: a list of shards, read in the dataset's merged schema with each image's bytes embedded."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from datasets import Dataset, Features
from datasets.utils.file_utils import xopen
from filelock import FileLock

from hf_coreset.data.columns import is_text, list_image_columns, read_column
from hf_coreset.data.file_tree import FileTree, get_directory
from hf_coreset.data.schemas import IMAGE_TYPE, cast_table
from hf_coreset.data.shards import Batch, DatasetShard, FileShard, Shard, fetch_shards, fetch_shards_with_progress
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import escape_surrogates
from hf_coreset.storage import compute_digest, replace_atomically

ROWS_PER_SLICE = 2048
ARROW_CACHE_VERSION = 2  # Part of the key of each file that `to_dataset` writes.
# The signature of `IndexVerifier.verify_batches`.
type BatchVerifier = Callable[[Shard, Iterable[Batch], np.ndarray | None, bool], Iterator[Batch]]


@dataclass(frozen=True)
class Split:
    shards: list[Shard]
    features: Features  # In a `DatasetSource`, the merged schema of all splits.
    dataset: Dataset | None = None  # Set if the shards are slices of a `Dataset`.
    declared_row_count: int | None = None  # From the dataset's card.
    verifier: BatchVerifier | None = field(default=None, repr=False)
    _column_cache: dict[str, pa.ChunkedArray] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, fingerprint: str | None = None, tree: FileTree | None = None, files: Sequence[str] = ()
    ) -> Self:
        """Slice `dataset` into shards. For an image directory, `files` has each row's path in `tree`."""
        dataset = dataset.with_format(None)
        bytes_per_row = dataset.data.nbytes // max(1, len(dataset.data))
        shards: list[Shard] = []
        for start in range(0, len(dataset), ROWS_PER_SLICE):
            row_count = min(ROWS_PER_SLICE, len(dataset) - start)
            paths = list(files[start : start + ROWS_PER_SLICE]) or None
            nbytes = sum(tree.file_sizes[path] for path in paths) if tree and paths else row_count * bytes_per_row
            shard_fingerprint = fingerprint and compute_digest(fingerprint, start)
            shards.append(DatasetShard(dataset, start, row_count, nbytes, shard_fingerprint, tree, paths))
        return cls(shards, dataset.features, dataset)

    @property
    def nbytes(self) -> int:
        return sum(shard.nbytes for shard in self.shards)

    @property
    def download_bytes(self) -> int:
        return sum(shard.nbytes for shard in self.shards if shard.needs_download)

    @property
    def is_local(self) -> bool:
        """Whether the columns other than images can be read without a download."""
        return self.dataset is not None or not self.download_bytes

    @property
    def row_count(self) -> int | None:
        """The exact row count, or None if it requires reading every shard."""
        if not self.is_local and len(self.shards) > 1:
            return self.declared_row_count
        row_counts = [shard.row_count for shard in self.shards]
        return self.declared_row_count if None in row_counts else sum(filter(None, row_counts))

    @property
    def estimated_row_count(self) -> int:
        """An estimate from the first shard only, so that it does not depend on which shards have been fetched."""
        if self.dataset is not None or not isinstance(shard := self.shards[0], FileShard):
            return len(self.dataset or ())
        return self.declared_row_count or round(shard.metadata.estimated_row_count * self.nbytes / shard.nbytes)

    def read_column(self, name: str) -> pa.ChunkedArray:
        """Return the non-image column `name`. Only that column is downloaded from a remote Parquet file."""
        if name not in self._column_cache:
            features = Features({name: self.features[name]})
            if self.dataset is not None and name in self.dataset.features:
                stored = pa.table({name: read_column(self.dataset, name)})
                tables = [cast_table(stored, self.dataset.features, features, features.arrow_schema)]
            else:
                tables = [table for shard in self.shards for _, table in self.read_shard(shard, [name])]
            self._column_cache[name] = pa.concat_tables(tables or [features.arrow_schema.empty_table()])[name]
        return self._column_cache[name]

    def read_first_value(self, name: str) -> Any:
        """Return the first non-empty value of the column `name` in the first batch, or None."""
        for _, table in self.shards[0].read_batches([name]) if self.shards else ():
            return next(filter(None, table[name].to_pylist()), None)
        return None

    def read_shard(
        self, shard: Shard, columns: Sequence[str] | None = None, row_mask: np.ndarray | None = None
    ) -> Iterator[Batch]:
        """Yield `columns` of the rows in `row_mask`, with indices relative to `shard`. None selects all.

        Every reader of the source goes through this method. Once `shard` is indexed, a row that differs from its index
        raises `CoresetError`.
        """
        batches = self._read_unverified(shard, columns, row_mask)
        has_all_columns = set(columns or self.features) == set(self.features)
        return self.verifier(shard, batches, row_mask, has_all_columns) if self.verifier else batches

    def read_batches(
        self, shard_sizes: Sequence[int], columns: Sequence[str] | None = None, row_mask: np.ndarray | None = None
    ) -> Iterator[Batch]:
        """Yield `columns` of the rows in `row_mask`, with indices relative to the split. None selects all.

        `shard_sizes` has the row count of each shard, so that a shard without selected rows is not fetched.
        """
        selected = []
        for shard, size, stop in zip(self.shards, shard_sizes, accumulate(shard_sizes), strict=True):
            shard_mask = None if row_mask is None else row_mask[stop - size : stop]
            if shard_mask is None or shard_mask.any():
                selected.append((shard, stop - size, shard_mask))
        for index, shard in enumerate(fetch_shards([shard for shard, _, _ in selected])):
            _, start, shard_mask = selected[index]
            for row_indices, table in self.read_shard(shard, columns, shard_mask):
                yield start + row_indices, table

    def read_all_batches(self) -> Iterator[Batch]:
        """Yield every row, with indices relative to the split. Unlike `read_batches`, this needs no shard sizes."""
        start = 0
        for shard in fetch_shards(self.shards):
            for _, table in self.read_shard(shard):
                yield np.arange(start, start + len(table)), table
                start += len(table)

    def to_dataset(self) -> Dataset:
        """Return the split as a `Dataset`. Files are converted to Arrow once, into the cache of `datasets`."""
        if self.dataset is not None:
            for shard in self.shards:
                shard.fetch_files()
            return self.dataset
        path = self._get_arrow_path()
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                schema = self.features.arrow_schema
                with replace_atomically(path) as temporary_path, pa.ipc.new_stream(temporary_path, schema) as writer:
                    for shard in fetch_shards_with_progress("Loading", self.shards):
                        for _, table in self.read_shard(shard):
                            writer.write_table(table)
        return Dataset.from_file(str(path))

    def _read_unverified(
        self, shard: Shard, columns: Sequence[str] | None, row_mask: np.ndarray | None
    ) -> Iterator[Batch]:
        stored_features = shard.features
        if extra_names := set(stored_features) - set(self.features):
            raise CoresetError(f"Expected the same columns in every file of a split, but only some have {extra_names}.")
        features = Features({name: self.features[name] for name in columns or self.features})
        schema = features.arrow_schema
        # At least one column must be read to obtain the row count.
        stored_columns = [name for name in features if name in stored_features] or [next(iter(stored_features))]
        for row_indices, stored in shard.read_batches(stored_columns, row_mask):
            table = cast_table(stored, stored_features, features, schema)
            for name in list_image_columns(features):
                images = _embed_image_bytes(table[name], shard, row_indices)
                table = table.set_column(table.column_names.index(name), table.field(name), images)
            yield row_indices, table

    def _get_arrow_path(self) -> Path:
        """Return the cache file of `to_dataset`. Its key covers images stored as paths, unlike a fingerprint."""
        directory = Path(datasets.config.HF_DATASETS_CACHE, "hf_coreset")
        key = compute_digest(ARROW_CACHE_VERSION, [shard.fingerprint for shard in self.shards], self.features.to_dict())
        if not (directory / f"{key}.arrow").exists():
            for shard in [shard for shard in self.shards if shard.tree and shard.tree.download is None]:
                for column in iterate_path_columns(shard, self.features):
                    for _, table in self.read_shard(shard, [column]):
                        image_hashes = list(map(xxhash.xxh3_128_digest, extract_image_bytes(table[column])))
                        key = compute_digest(key, image_hashes)
        return directory / f"{key}.arrow"


def iterate_path_columns(shard: Shard, features: Features) -> Iterator[str]:
    """Yield each image column of `features` that `shard` stores as paths, whose files can change while it does not."""
    for name in list_image_columns(features):
        if shard.files is None and name in shard.features:
            stored_type = shard.features.arrow_schema.field(name).type
            batches = shard.read_batches([name]) if pa.types.is_struct(stored_type) else ()
            if is_text(stored_type) or any(_has_missing_bytes(table[name]) for _, table in batches):
                yield name


def extract_image_bytes(images: pa.ChunkedArray) -> list[bytes]:
    """Return the encoded images of a column that a `Split` has read, with b"" for null."""
    return pc.struct_field(images, "bytes").fill_null(b"").to_pylist()


def _has_missing_bytes(images: pa.ChunkedArray) -> bool:
    return pc.struct_field(images, "bytes").null_count > images.null_count


def _embed_image_bytes(images: pa.ChunkedArray, shard: Shard, row_indices: np.ndarray) -> Any:
    """Read the images that are stored as paths. A missing file becomes b"", which decoding reports with its row."""
    if shard.files is not None and shard.tree:
        files = [shard.files[row_index] for row_index in row_indices]
        cells = [{"bytes": shard.tree.read_bytes_or_empty(file), "path": escape_surrogates(file)} for file in files]
        return pa.array(cells, IMAGE_TYPE)
    if not _has_missing_bytes(images):
        return images
    stored_cells = images.to_pylist()
    for cell in stored_cells:
        if cell and cell["bytes"] is None and cell["path"] is not None:
            cell["bytes"] = _read_image_path(cell["path"], shard)
    return pa.array(stored_cells, IMAGE_TYPE)


def _read_image_path(path: str, shard: Shard) -> bytes:
    if isinstance(shard, FileShard):  # A relative path starts from the table's directory or from the dataset's root.
        relative_path = path.replace("\\", "/").removeprefix("./")
        for file in (f"{get_directory(shard.file)}/{relative_path}", relative_path):
            if file in shard.tree.file_sizes:
                return shard.tree.read_bytes_or_empty(file)
        path = path if "://" in path else str(shard.tree.root / get_directory(shard.file) / path)
    with suppress(OSError), xopen(path, "rb") if "://" in path else Path(path).open("rb") as stream:
        return stream.read()
    return b""
