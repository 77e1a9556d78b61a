"""Partition a dataset that has one split by the values of its `split` column."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from datasets import ClassLabel, Dataset, DatasetDict
from filelock import FileLock
from huggingface_hub import cached_assets_path

from hf_coreset.console import create_progress_bar
from hf_coreset.data.columns import is_text
from hf_coreset.data.hub_tree import DOWNLOAD_THREADS
from hf_coreset.data.shards import Batch, FileShard, Shard, ShardMetadata, fetch_shards
from hf_coreset.data.split_names import infer_role, is_evaluation_split
from hf_coreset.data.splits import Split
from hf_coreset.storage import compute_digest, replace_atomically

MISSING_SPLIT_NAME = "unsorted"


@dataclass(kw_only=True)
class FilteredShard(FileShard):
    """The rows of a Hub file that belong to one split. It is fetched and streamed like the file itself."""

    parent: FileShard
    row_mask: np.ndarray  # One element for each row of `parent`.

    @property
    def row_count(self) -> int:
        return int(self.row_mask.sum())

    @property
    def nbytes(self) -> int:
        """This split's fraction of the file, so that the sizes of all splits add up to the dataset's."""
        return max(1, self.parent.nbytes * self.row_count // len(self.row_mask))

    @property
    def fingerprint(self) -> str:
        return compute_digest(self.parent.fingerprint, self.row_mask)

    @property
    def metadata(self) -> ShardMetadata:
        return ShardMetadata(self.parent.metadata.features, self.row_count, self.row_count)

    def read_batches(self, columns: Sequence[str], row_mask: np.ndarray | None = None) -> Iterator[Batch]:
        row_indices = np.flatnonzero(self.row_mask)
        parent_mask = self.row_mask.copy()
        if row_mask is not None:
            parent_mask[row_indices] = row_mask[: len(row_indices)]
        for parent_indices, table in super().read_batches(columns, parent_mask):
            if len(table):
                yield np.searchsorted(row_indices, parent_indices), table


def find_split_column(split: Split) -> str | None:
    """Return the name of the text or `ClassLabel` column called `split`, in any letter case."""
    if any(shard.files is not None for shard in split.shards):  # Label files have already assigned these images.
        return None
    for field in split.features.arrow_schema:
        has_names = is_text(field.type) or isinstance(split.features[field.name], ClassLabel)
        if field.name.lower() == "split" and has_names:
            return field.name
    return None


def partition_split(split: Split, column: str, is_on_hub: bool) -> dict[str, Split]:
    """Return one split for each value of `column`, or none unless it has both training and evaluation values."""
    if is_on_hub and split.dataset is None:
        return _partition_hub_shards(split, column)
    row_indices = _group_row_indices(split, column)
    if not row_indices:
        return {}
    dataset = split.to_dataset()
    fingerprints = [shard.fingerprint for shard in split.shards]
    partitions = {}
    for name, indices in row_indices.items():
        # A dataset in memory has no fingerprints, and a digest of those would be the same cache key for every dataset.
        fingerprint = compute_digest(fingerprints, name) if all(fingerprints) else None
        partitions[name] = Split.from_dataset(dataset.select(indices, keep_in_memory=True), fingerprint)
    return partitions


def partition_dataset(dataset: Dataset | DatasetDict) -> Dataset | DatasetDict:
    """Return the splits that the `split` column of `dataset` defines, in its format, or else `dataset` itself."""
    only_split = next(iter(dataset.values())) if isinstance(dataset, DatasetDict) and len(dataset) == 1 else dataset
    if not isinstance(only_split, Dataset):
        return dataset
    split = Split.from_dataset(only_split)
    column = find_split_column(split)
    row_indices = _group_row_indices(split, column) if column else {}
    subsets = {name: only_split.select(indices, keep_in_memory=True) for name, indices in row_indices.items()}
    return DatasetDict(subsets) if subsets else dataset


def _group_row_indices(split: Split, column: str) -> dict[str, np.ndarray]:
    values = _decode_split_names(split.read_column(column), split.features[column])
    return {name: np.flatnonzero(pc.equal(values, name).to_numpy()) for name in _list_split_names([values])}


def _partition_hub_shards(split: Split, column: str) -> dict[str, Split]:
    """Filter each shard lazily. Converting the dataset to Arrow would download all of it and prevent streaming."""
    shard_values = [_decode_split_names(values, split.features[column]) for values in _read_hub_column(split, column)]
    partitions = {}
    for name in _list_split_names(shard_values):
        masks = [pc.equal(values, name).to_numpy() for values in shard_values]
        shards = [_filter_shard(shard, mask) for shard, mask in zip(split.shards, masks, strict=True) if mask.any()]
        partitions[name] = Split([*shards], split.features, declared_row_count=sum(shard.row_count for shard in shards))
    return partitions


def _filter_shard(shard: Shard, row_mask: np.ndarray) -> FilteredShard:
    assert isinstance(shard, FileShard)
    return FilteredShard(shard.tree, shard.file, shard.declared_features, parent=shard, row_mask=row_mask)


def _read_hub_column(split: Split, column: str) -> list[pa.ChunkedArray]:
    """Return `column` of each shard. It is cached, so that the dataset can be reopened without the Hub."""
    cache_directory = cached_assets_path("hf_coreset", "split-columns")

    def get_cache_path(shard: Shard) -> Path:
        return cache_directory / f"{compute_digest(shard.fingerprint, column)}.parquet"

    def cache_column(shard: Shard) -> None:
        tables = [table for _, table in split.read_shard(shard, [column])] or [pa.table({column: pa.nulls(0)})]
        path = get_cache_path(shard)
        with FileLock(path.with_suffix(".lock")), replace_atomically(path) as temporary_path:
            pq.write_table(pa.concat_tables(tables), temporary_path)

    pending = [shard for shard in split.shards if not get_cache_path(shard).exists()]
    is_parquet = all(isinstance(shard, FileShard) and shard.is_parquet for shard in split.shards)
    with ThreadPoolExecutor(DOWNLOAD_THREADS) as pool:
        # Only Parquet lets HTTP range requests fetch one column.
        results = pool.map(cache_column, pending) if is_parquet else map(cache_column, fetch_shards(pending))
        list(create_progress_bar("Reading the split column", results, total=len(pending), unit="shard"))
    return [pq.ParquetFile(get_cache_path(shard)).read()[column] for shard in split.shards]


def _decode_split_names(values: pa.ChunkedArray, feature: object) -> pa.ChunkedArray:
    if isinstance(feature, ClassLabel):
        values = pc.take(feature.names, pc.index_in(values.cast(pa.int64()), pa.array(range(feature.num_classes))))
    return values.cast(pa.string()).fill_null(MISSING_SPLIT_NAME)


def _list_split_names(columns: list[pa.ChunkedArray]) -> list[str]:
    """Return the distinct values, training first, or an empty list if they do not separate training from evaluation."""
    distinct_names = {name for column in columns for name in column.unique().to_pylist()}
    names = sorted(distinct_names, key=lambda name: (infer_role(name) != "train", name))
    return names if any(map(is_evaluation_split, names)) and infer_role(names[0]) == "train" else []
