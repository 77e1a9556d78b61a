"""Describe a dataset for the manifest, and verify later that its splits, columns and classes are unchanged."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from hf_coreset.data.cache import Cache
from hf_coreset.data.loading import DatasetLike, LoadedSplits, load_splits
from hf_coreset.data.path_arguments import resolve_path
from hf_coreset.data.reading_version import StoredReadingOptions
from hf_coreset.data.row_index import RowIndex
from hf_coreset.data.score_columns import list_numeric_columns
from hf_coreset.data.source import DatasetSource
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import format_list
from hf_coreset.options import DirectoryOptions, MachineOptions, ReadingOptions
from hf_coreset.runs.manifest import SourceMetadata, SplitMetadata
from hf_coreset.runs.migrations.version_2 import has_unrecorded_partition
from hf_coreset.storage import compute_digest

STORED_READING_OPTIONS = (*DirectoryOptions.model_fields, "label_column", "image_column", "multi_label")


def describe_source(source: DatasetSource, options: ReadingOptions) -> SourceMetadata:
    """Return the metadata of `source`. A Hub dataset is pinned to a commit, so its other splits are not downloaded."""
    described_splits = [source.split] if source.provenance.kind == "hub" else list(source.splits)
    reading = options.model_dump(include=set(STORED_READING_OPTIONS), exclude_none=True)
    if options.labels:
        dataset_directory = Path(source.provenance.location or "")
        reading["labels"] = [_resolve_label_file(file, dataset_directory) for file in options.labels]
    return SourceMetadata(
        origin=source.provenance,
        split=source.split,
        image_column=source.image_column,
        label_column=source.label_column,
        rows=len(source.load_index(source.split)),
        classes=source.classes,
        digest=source.digest,
        reading=reading,
        reading_version=source.reading_version,
        columns=_compute_column_digests(source),
        numeric_columns=list_numeric_columns(source.features.arrow_schema),
        splits={name: _describe_split(source, name) if name in described_splits else None for name in source.splits},
    )


def reopen_source(
    metadata: SourceMetadata,
    dataset: DatasetLike,
    advice: str,
    cache: Cache | None = None,
    verify_all_splits: bool = False,
    load_stored_index: Callable[[str], RowIndex | None] = lambda split: None,
    has_unchanged_files: bool = False,
) -> DatasetSource:
    """Load `dataset` with the options in `metadata`, and raise `CoresetError` with `advice` if it differs.

    Files that are known to be unchanged are not read: their index comes from `load_stored_index`.
    """
    cache = cache or Cache.from_options(MachineOptions())
    provenance = metadata.origin
    is_pinned = provenance.kind == "hub" and isinstance(dataset, str)
    is_pinned = is_pinned and dataset in (provenance.location, provenance.hub_name)
    values = get_stored_reading_values(metadata)
    if is_pinned:
        values |= {"revision": provenance.revision, "stream": provenance.is_streamed or None}
    options = StoredReadingOptions(**values, reading_version=metadata.reading_version)
    loaded = load_splits(dataset, options, cache.root / "downloads")
    if provenance.split_column or has_unrecorded_partition(metadata, loaded):
        loaded = loaded.partition_by_split_column()
    is_pinned = is_pinned and _has_scored_files(metadata, loaded, load_stored_index(metadata.split))

    label_columns = metadata.label_column if isinstance(metadata.label_column, list) else [metadata.label_column]
    columns = [name for name in (metadata.image_column, *label_columns) if name]
    if metadata.split not in loaded.splits or not set(columns) <= set(loaded.splits[metadata.split].features):
        difference = f"it lacks the split {metadata.split!r} or its columns {format_list(columns)}"
        raise CoresetError(f"This is not the dataset that was scored: {difference}. {advice}")
    source = DatasetSource(
        loaded.splits,
        provenance,
        metadata.split,
        metadata.image_column,
        metadata.label_column,
        cache,
        reading_version=metadata.reading_version,
        stored_classes=metadata.classes,
    )
    is_unchanged = is_pinned or has_unchanged_files
    unchanged_splits = [name for name in source.splits if is_unchanged or _has_fingerprint(source, name, metadata)]
    source = source.attach_indexes({name: index for name in unchanged_splits if (index := load_stored_index(name))})
    if not (is_pinned and metadata.columns) and (change := find_difference(metadata, source, verify_all_splits)):
        raise CoresetError(f"This is not the dataset that was scored: {change}. {advice}")
    return source


def get_stored_reading_values(metadata: SourceMetadata) -> dict[str, Any]:
    """Return the reading options under which the source was scored. Version 1 recorded only the label column."""
    values = {"label_column": metadata.label_column} if metadata.reading is None else metadata.reading
    return values | {"split": metadata.split, "dataset_config": metadata.origin.config}


def find_difference(metadata: SourceMetadata, source: DatasetSource, verify_all_splits: bool = True) -> str | None:
    """Describe the first difference between `source` and `metadata`, or return None."""
    row_count = len(source.load_index(source.split))
    if row_count != metadata.rows:
        return f"it has {row_count:,} rows instead of {metadata.rows:,}"
    if source.digest != metadata.digest or source.classes.names != metadata.classes.names:
        return "its images or labels differ, or their order or a class's name does"
    if not verify_all_splits or not metadata.splits:
        return None
    if set(source.splits) != set(metadata.splits):
        return f"its splits are {format_list([*source.splits])} instead of {format_list([*metadata.splits])}"
    changed_columns = sorted({name for name, _ in _compute_column_digests(source).items() ^ metadata.columns.items()})
    if changed_columns:
        return f"the column {format_list(changed_columns)} was added or removed, or has another type or class names"
    for name, expected in metadata.splits.items():
        if expected is None:
            continue
        index = source.load_index(name)
        if len(index) != expected.rows:
            return f"its split {name!r} has {len(index):,} rows instead of {expected.rows:,}"
        if (index.images_digest, index.values_digest) != (expected.images, expected.other_values):
            return f"the images or other values of its split {name!r} differ"
        if metadata.origin.kind == "images" and index.names_digest != expected.file_names:
            return f"files of its split {name!r} were renamed"
    return None


def _has_fingerprint(source: DatasetSource, split: str, metadata: SourceMetadata) -> bool:
    expected = metadata.splits.get(split)
    return bool(expected and expected.stamp and expected.stamp == source.compute_fingerprint(split))


def _has_scored_files(metadata: SourceMetadata, loaded: LoadedSplits, stored_index: RowIndex | None) -> bool:
    """Return False if the run was scored from another file list of its commit, such as an incomplete cache."""
    if metadata.split not in loaded.splits or (metadata.splits and set(metadata.splits) != set(loaded.splits)):
        return False
    training_split = loaded.splits[metadata.split]
    if training_split.dataset is not None:
        return len(training_split.dataset) == metadata.rows
    return stored_index is None or len(stored_index.count_rows_per_shard(0)) == len(training_split.shards)


def _resolve_label_file(file: str, dataset_directory: Path) -> str:
    """Return a path that is valid from any working directory: relative if it is in the dataset, else absolute."""
    path = resolve_path(Path(file).expanduser())
    if ((dataset_directory / file).is_file() and not Path(file).is_absolute()) or not path.is_file():
        return file
    return path.relative_to(dataset_directory).as_posix() if path.is_relative_to(dataset_directory) else str(path)


def _describe_split(source: DatasetSource, name: str) -> SplitMetadata:
    index = source.load_index(name)
    fingerprint = source.compute_fingerprint(name)
    # The fingerprint of a table of image paths does not change when the images do.
    is_reliable = fingerprint and not any(map(source.has_external_images, source.splits[name].shards[:1]))
    return SplitMetadata(
        rows=len(index),
        images=index.images_digest,
        file_names=index.names_digest,
        other_values=index.values_digest,
        stamp=fingerprint if is_reliable else None,
    )


def _compute_column_digests(source: DatasetSource) -> dict[str, str]:
    """Digest only what `datasets` keeps stable across releases: the Arrow type and the class names."""
    digests = {}
    for field in source.features.arrow_schema:
        feature = source.features[field.name]
        class_names = getattr(getattr(feature, "feature", feature), "names", None)
        digests[field.name] = compute_digest(str(field.type), class_names)
    return digests
