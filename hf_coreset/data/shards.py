"""Shards: ranges of rows that are fetched and read as a unit. Every split is a list of shards."""

import io
import tarfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset, Features
from huggingface_hub import cached_assets_path

from hf_coreset.console import create_progress_bar
from hf_coreset.data import webdataset
from hf_coreset.data.file_tree import FileTree, get_suffix
from hf_coreset.errors import CoresetError, summarize_error
from hf_coreset.storage import compute_digest, encode_json, read_json

ROWS_PER_BATCH = 256
PREFETCHED_SHARDS = 2
type Batch = tuple[np.ndarray, pa.Table]  # Row indices, and the values of those rows.


class ShardMetadata(NamedTuple):
    """The schema and size of a file, read from its footer or its first rows."""

    features: Features
    row_count: int | None  # Only Parquet stores it.
    estimated_row_count: int


@dataclass
class DatasetShard:
    """A slice of a `Dataset`, which may list the images of a directory."""

    dataset: Dataset
    start: int
    row_count: int
    nbytes: int
    fingerprint: str | None  # Changes whenever the rows do. None for a dataset in memory.
    tree: FileTree | None = None
    files: list[str] | None = None  # For an image directory: each row's path in `tree`.

    @property
    def features(self) -> Features:
        return self.dataset.features

    @property
    def needs_download(self) -> bool:
        return self.tree is not None and not all(map(self.tree.is_local, self.files or ()))

    def fetch_files(self) -> None:
        if self.tree and self.files:
            self.tree.fetch_files(self.files)

    def read_batches(self, columns: Sequence[str], row_mask: np.ndarray | None = None) -> Iterator[Batch]:
        """Yield the stored `columns` of the rows in `row_mask`, or of all rows. Indices are relative to the shard."""
        view = self.dataset.with_format("arrow", list(columns))
        for start in range(0, self.row_count, ROWS_PER_BATCH):
            stop = min(start + ROWS_PER_BATCH, self.row_count)
            if row_mask is None or row_mask[start:stop].any():
                yield _filter_batch(view[self.start + start : self.start + stop], start, row_mask)


@dataclass
class FileShard:
    """A Parquet, Arrow or WebDataset file."""

    tree: FileTree
    file: str
    declared_features: Features | None = None  # From the dataset's card.
    files = None

    @property
    def nbytes(self) -> int:
        return self.tree.file_sizes[self.file]

    @property
    def fingerprint(self) -> str:
        fingerprint = compute_digest(self.tree.fingerprint, self.file)
        version = self.tree.reading_version  # The rows of a tar file depend on it.
        return compute_digest(fingerprint, version) if self.is_tar and version > 1 else fingerprint

    @property
    def needs_download(self) -> bool:
        return not self.tree.is_local(self.file)

    @property
    def is_tar(self) -> bool:
        return get_suffix(self.file) == ".tar"

    @property
    def is_parquet(self) -> bool:
        return get_suffix(self.file) == ".parquet"

    @cached_property
    def metadata(self) -> ShardMetadata:
        """Cached on disk for a remote file, so that the dataset can be reopened during a Hub outage."""
        if not self.needs_download:
            return self._read_metadata()
        path = cached_assets_path("hf_coreset", "heads") / f"{self.fingerprint}.json"
        with suppress(OSError, ValueError):
            features, row_count, estimated_row_count = read_json(path)
            return ShardMetadata(Features.from_dict(features), row_count, estimated_row_count)
        metadata = self._read_metadata()
        path.write_bytes(encode_json([metadata.features.to_dict(), metadata.row_count, metadata.estimated_row_count]))
        return metadata

    @property
    def features(self) -> Features:
        """The file's features, overridden by declared ones of the same Arrow type, such as a `ClassLabel` for ids."""
        stored = self.metadata.features
        declared = self.declared_features
        if not declared:
            return stored
        stored_types = {field.name: field.type for field in stored.arrow_schema}
        compatible = [field.name for field in declared.arrow_schema if stored_types.get(field.name) == field.type]
        return Features(stored | {name: declared[name] for name in compatible})

    @property
    def row_count(self) -> int | None:
        return self.metadata.row_count

    def fetch_files(self) -> None:
        self.tree.fetch_files([self.file])

    def read_batches(self, columns: Sequence[str], row_mask: np.ndarray | None = None) -> Iterator[Batch]:
        """Yield the stored `columns` of the rows in `row_mask`, or of all rows. Indices are relative to the shard."""
        start = 0
        with self._open_stream() as stream:
            if not self.is_parquet:
                for table in self._read_sequentially(stream):
                    yield _filter_batch(table.select(columns), start, row_mask)
                    start += len(table)
                return
            parquet = pq.ParquetFile(stream)
            for group in range(parquet.num_row_groups):
                stop = start + parquet.metadata.row_group(group).num_rows
                if row_mask is None or row_mask[start:stop].any():
                    for batch in parquet.iter_batches(ROWS_PER_BATCH, [group], list(columns)):
                        yield _filter_batch(pa.Table.from_batches([batch]), start, row_mask)
                        start += len(batch)
                start = stop

    def _read_metadata(self) -> ShardMetadata:
        with self._open_stream() as stream:
            if self.is_parquet:
                parquet = pq.ParquetFile(stream)
                row_count = parquet.metadata.num_rows
                return ShardMetadata(Features.from_arrow_schema(parquet.schema_arrow), row_count, row_count)
            if self.is_tar:
                features, rows_read = webdataset.infer_features(stream, self.file, self.tree.reading_version)
            else:
                reader = pa.ipc.open_stream(stream)
                features = Features.from_arrow_schema(reader.schema)
                rows_read = len(next(iter(reader), ()))
            return ShardMetadata(features, None, self.nbytes * rows_read // stream.tell())

    def _read_sequentially(self, stream: IO[bytes]) -> Iterator[pa.Table]:
        if not self.is_tar:
            return (pa.Table.from_batches([batch]) for batch in pa.ipc.open_stream(stream))
        # Callers read only the first rows of a file that has not been fetched.
        batch_size = webdataset.INFERENCE_ROW_COUNT if self.needs_download else ROWS_PER_BATCH
        return webdataset.read_tables(stream, self.file, self.metadata.features, batch_size, self.tree.reading_version)

    @contextmanager
    def _open_stream(self) -> Iterator[IO[bytes]]:
        stream: IO[bytes]
        if self.file in self.tree.zip_members:
            stream = io.BytesIO(self.tree.read_bytes(self.file))
        elif self.needs_download and self.tree.open_remote:
            stream = self.tree.open_remote(self.file)
        else:
            stream = (self.tree.root / self.file).open("rb")
        try:
            with stream:
                yield stream
        except (pa.ArrowException, tarfile.TarError, EOFError) as error:
            raise CoresetError(f"Cannot read {self.file}: {summarize_error(error)} Is the file complete?") from None


Shard = DatasetShard | FileShard


def fetch_shards(shards: Sequence[Shard]) -> Iterator[Shard]:
    """Yield each shard once it is on disk, while the next ones download. A streamed shard is deleted after use."""
    try:
        with ThreadPoolExecutor(PREFETCHED_SHARDS) as pool:
            for shard, _ in map_with_prefetch(pool, lambda shard: shard.fetch_files(), shards, PREFETCHED_SHARDS):
                yield shard
                _delete_if_streamed(shard)
    finally:
        for shard in shards:
            _delete_if_streamed(shard)


def fetch_shards_with_progress(description: str, shards: Sequence[Shard]) -> Iterable[Shard]:
    return create_progress_bar(description, fetch_shards(shards), total=len(shards), unit="shard")


def map_with_prefetch[Item, Result](
    pool: Executor, function: Callable[[Item], Result], items: Iterable[Item], depth: int
) -> Iterator[tuple[Item, Result]]:
    """Yield each item with `function(item)`, in order, computing at most `depth` results ahead of the consumer."""
    submissions = ((item, pool.submit(function, item)) for item in items)
    pending = deque(islice(submissions, depth + 1))
    while pending:
        item, future = pending.popleft()
        yield item, future.result()
        pending.extend(islice(submissions, 1))


def _delete_if_streamed(shard: Shard) -> None:
    if isinstance(shard, FileShard) and shard.tree.is_streamed:
        (shard.tree.root / shard.file).unlink(missing_ok=True)


def _filter_batch(table: pa.Table, start: int, row_mask: np.ndarray | None) -> Batch:
    """Return the rows of `table` that `row_mask` selects. `start` is the index of its first row in the shard."""
    row_indices = np.arange(start, start + len(table))
    mask = np.ones(len(table), bool)  # Rows past the end of `row_mask` are kept, so that the verifier reports them.
    if row_mask is not None:
        batch_mask = row_mask[start : start + len(table)]
        mask[: len(batch_mask)] = batch_mask
    return (row_indices, table) if mask.all() else (row_indices[mask], table.filter(mask))
