"""`DatasetSource`: a read-only view of a dataset's splits, schema, labels, row indexes and provenance."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from datasets import DatasetDict, Features, Image

from hf_coreset.data.cache import Cache
from hf_coreset.data.columns import LabelColumn, find_image_column, find_label_column, format_features
from hf_coreset.data.index_verifier import IndexVerifier
from hf_coreset.data.loading import DatasetLike, load_splits
from hf_coreset.data.provenance import Provenance
from hf_coreset.data.reading_version import READING_VERSION
from hf_coreset.data.row_index import RowIndex, index_shard
from hf_coreset.data.schemas import merge_features
from hf_coreset.data.shards import Shard, fetch_shards_with_progress
from hf_coreset.data.split_names import resolve_split
from hf_coreset.data.splits import Split, iterate_path_columns
from hf_coreset.data.targets import Classes, Targets, infer_classes, read_labels
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import format_list
from hf_coreset.options import ReadingOptions
from hf_coreset.storage import compute_digest

INDEX_FILE = "index.parquet"


@dataclass(frozen=True)
class _IndexCache:
    """The cache entries of shard indexes.

    Verifiers hold this instead of the source: a reference cycle would keep the cache's lease until garbage collection.
    """

    cache: Cache
    schema_key: tuple[object, ...]  # The image column, the label column and the features.

    def compute_key(self, shard: Shard) -> str:
        return compute_digest("index", shard.fingerprint, *self.schema_key)

    def evict_index(self, shard: Shard) -> None:
        """Force the next command to index `shard` again: a file can change and keep its size and timestamps."""
        self.cache.evict_entry(self.compute_key(shard))


@dataclass(frozen=True, eq=False)
class DatasetSource:
    """A dataset whose training split, image column and label column are resolved.

    Rows are read lazily. Once a shard is indexed, every later read is verified against its index.
    """

    splits: Mapping[str, Split]
    provenance: Provenance
    split: str  # The name of the training split.
    image_column: str | None
    label_column: LabelColumn | None
    cache: Cache
    multi_label: bool | None = None  # None detects whether a text cell holds multiple labels.
    stored_classes: Classes | None = None  # The classes of the run that reopens this source. None infers them.
    reading_version: int = READING_VERSION
    indexes: dict[str, RowIndex] = field(default_factory=dict, repr=False)  # Those loaded or attached, by split name.
    _shard_indexes: dict[int, pa.Table] = field(default_factory=dict, repr=False)  # Keyed by `id(shard)`.

    def __post_init__(self) -> None:
        """Give each split the merged schema and a verifier."""
        splits = {}
        for name, split in self.splits.items():
            verifier = IndexVerifier(name, self.image_column, self._index_cache.evict_index, self._shard_indexes)
            splits[name] = replace(split, features=self.features, verifier=verifier.verify_batches)
        object.__setattr__(self, "splits", splits)

    def replace_cache(self, cache: Cache) -> Self:
        """Return a copy of this source that uses `cache`."""
        return replace(self, cache=cache)

    def remove_splits(self, names: Collection[str]) -> Self:
        """Return a copy of this source without the splits in `names`."""
        splits = {name: split for name, split in self.splits.items() if name not in names}
        indexes = {name: index for name, index in self.indexes.items() if name not in names}
        return replace(self, splits=splits, indexes=indexes, _shard_indexes=dict(self._shard_indexes))

    def attach_indexes(self, indexes: Mapping[str, RowIndex]) -> Self:
        """Return a copy of this source that verifies each split against its entry in `indexes`."""
        shard_indexes = dict(self._shard_indexes)
        for name, index in indexes.items():
            shards = self.splits[name].shards
            shard_indexes.update(zip(map(id, shards), index.split_by_shard(len(shards)), strict=False))
        return replace(self, indexes={**self.indexes, **indexes}, _shard_indexes=shard_indexes)

    @property
    def train(self) -> Split:
        return self.splits[self.split]

    @cached_property
    def features(self) -> Features:
        """The merged schema of all splits. The training split comes first, so that its class ids are kept."""
        split_features = {f"the split {name}": self.splits[name].features for name in (self.split, *self.splits)}
        return merge_features(split_features, self.image_column)

    @cached_property
    def _index_cache(self) -> _IndexCache:
        return _IndexCache(self.cache, (self.image_column, self.label_column, self.features.to_dict()))

    @property
    def label_feature(self) -> object:
        return self.features.get(self.label_column) if isinstance(self.label_column, str) else None

    @cached_property
    def classes(self) -> Classes:
        if self.stored_classes or not self.label_column:
            return self.stored_classes or Classes()
        return infer_classes(self.read_labels(self.split), self.label_feature, self.label_column, self.multi_label)

    @cached_property
    def targets(self) -> Targets:
        """The encoded labels of the training split."""
        return self.read_targets(self.split)

    @property
    def digest(self) -> str:
        """The digest of the training split's images and labels, in row order."""
        images_digest = self.load_index(self.split).images_digest if self.image_column else ""
        return compute_digest(images_digest, self.targets.digest)

    def read_targets(self, split: str) -> Targets:
        return self.classes.encode_labels(self.read_labels(split), self.label_feature)

    def read_labels(self, split: str) -> pa.ChunkedArray:
        """Return the raw label column of `split`. A remote split is indexed first."""
        if self.label_column and self.splits[split].is_local and split not in self.indexes:
            return read_labels(self.splits[split].read_column, self.label_column)
        return self.load_index(split).table["label"]

    def read_groups(self, split: str, column: str) -> pa.ChunkedArray:
        """Return the group column `column` of `split` as strings."""
        self.check_group_column(column)
        return self.splits[split].read_column(column).cast(pa.string())

    def check_group_column(self, column: str) -> None:
        if column not in self.features or isinstance(self.features[column], Image):
            raise CoresetError(
                f"There is no column {column!r}. Pass --group-column with one of: {format_list([*self.features], 20)}."
            )

    def compute_fingerprint(self, split: str) -> str | None:
        """Return a digest that changes with any file of `split`, without reading them. None if it is in memory."""
        fingerprints = [shard.fingerprint for shard in self.splits[split].shards]
        return compute_digest(fingerprints, self.image_column, self.label_column) if all(fingerprints) else None

    def load_index(self, split: str) -> RowIndex:
        """Return the row index of `split`, reading each shard whose index is not cached."""
        if split not in self.indexes:
            shards = self.splits[split].shards
            pending = [shard for shard in shards if self.find_shard_index(shard) is None]
            for shard in fetch_shards_with_progress("Checking images", pending):
                self.build_shard_index(split, shard)
            self.indexes[split] = RowIndex.from_shards([self._shard_indexes[id(shard)] for shard in shards])
        return self.indexes[split]

    def find_shard_index(self, shard: Shard) -> pa.Table | None:
        """Return the index of `shard` from memory or from the cache, or None."""
        if id(shard) not in self._shard_indexes and shard.fingerprint:
            key = self._index_cache.compute_key(shard)
            if self.cache.read_metadata(key):
                self._shard_indexes[id(shard)] = pq.read_table(self.cache.root / key / INDEX_FILE)
        return self._shard_indexes.get(id(shard))

    def build_shard_index(self, split: str, shard: Shard) -> pa.Table:
        """Index `shard`, which must have been fetched, and cache the result."""
        table = index_shard(self.splits[split], shard, self.image_column, self.label_column)
        self._shard_indexes[id(shard)] = table
        if shard.fingerprint and not self.has_external_images(shard):
            with self.cache.add_entry(self._index_cache.compute_key(shard), {}) as directory:
                pq.write_table(table, directory / INDEX_FILE)
        return table

    def has_external_images(self, shard: Shard) -> bool:
        """Return whether `shard` stores image paths, whose files can change while the shard does not."""
        return self.provenance.kind != "hub" and any(iterate_path_columns(shard, self.features))

    def to_datasets(self) -> DatasetDict:
        splits = DatasetDict({name: split.to_dataset().with_format(None) for name, split in self.splits.items()})
        if self.provenance.kind != "memory" and self.provenance.hub_urls:
            for dataset in splits.values():  # A later push recovers the Hub sources from these URLs.
                dataset.info.download_checksums = {url: {} for url in self.provenance.hub_urls}
        return splits


def load_source(
    dataset: DatasetLike, options: ReadingOptions, cache: Cache, require_labels: bool = True
) -> DatasetSource:
    """Open `dataset` and resolve its training split and columns. Only schemas and label files are downloaded."""
    loaded = load_splits(dataset, options, cache.root / "downloads").partition_by_split_column()
    split = resolve_split(loaded.splits, options.split)
    train = loaded.splits[split]
    image_column = find_image_column(train.features, train.read_first_value, options.image_column)
    label_column: LabelColumn | None = loaded.label_column
    if loaded.missing_labels_message is None:
        label_column = find_label_column(train.features, train.read_column, options.label_column)
    if label_column is None and require_labels:
        raise CoresetError(
            loaded.missing_labels_message
            or f"Expected a column with each row's class, found {format_features(train.features)}. Pass --label-column."
        )
    source = DatasetSource(
        loaded.splits, loaded.provenance, split, image_column, label_column, cache, options.multi_label
    )
    if options.eval_split is not None and resolve_split(source.splits, options.eval_split, "--eval-split") == split:
        raise CoresetError(f"Expected --eval-split to be labelled and not the training split, but it is {split!r}.")
    if label_column and not train.is_local and source.find_shard_index(train.shards[0]) is None:
        # Validate the labels of the first rows, so that an unsupported label type fails before the download.
        columns = [label_column] if isinstance(label_column, str) else label_column
        _, first_rows = next(source.train.read_shard(train.shards[0], columns, np.arange(2**24) < 8))
        infer_classes(read_labels(first_rows.column, label_column), source.label_feature, label_column)
    return source
