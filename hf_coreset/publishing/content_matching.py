"""Match a dataset's rows to published scores by content, whatever their order and their split's name."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hf_coreset.data.cache import Cache
from hf_coreset.data.columns import find_image_column, find_label_column
from hf_coreset.data.loading import DatasetLike, load_splits
from hf_coreset.data.reading_version import StoredReadingOptions
from hf_coreset.data.source import DatasetSource
from hf_coreset.data.split_names import infer_role
from hf_coreset.data.targets import Targets
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import format_count, format_list
from hf_coreset.options import MachineOptions
from hf_coreset.runs.manifest import SourceMetadata
from hf_coreset.runs.source_metadata import get_stored_reading_values

HASH_COLUMN = "content_hash"


def encode_hashes(hashes: np.ndarray) -> pa.Array:
    """Return the image hashes of a `RowIndex` as hexadecimal strings."""
    digits = hashes.tobytes().hex().encode()
    return pa.array(np.frombuffer(digits, f"S{2 * hashes.itemsize}"), pa.binary()).cast(pa.string())


def match_rows_by_content(
    dataset: DatasetLike, metadata: SourceMetadata, scores: pa.Table
) -> tuple[DatasetSource, np.ndarray]:
    """Open `dataset` on the split that has exactly the images and labels of `scores`, or raise `CoresetError`.

    Also return the row of `scores` for each row of that split. Identical images with one label are paired in order.
    """
    source = _open_dataset(dataset, metadata)
    split = _find_scored_split(source, metadata, scores[HASH_COLUMN])
    source = replace(source, split=split)
    if source.classes.names != metadata.classes.names:
        found, expected = (format_list(classes.names, 5) for classes in (source.classes, metadata.classes))
        raise _build_mismatch_error(metadata, f"its classes are {found} instead of {expected}, in that order")
    hashes = encode_hashes(source.load_index(split).hashes)
    keys = pa.table({"hash": hashes, "label": source.targets.label_set_ids})
    scored_labels = Targets.from_arrow(metadata.classes, scores["label"]).label_set_ids
    scored_keys = pa.table({"hash": scores[HASH_COLUMN], "label": scored_labels})
    row_indices = np.empty(len(scores), np.int64)
    row_indices[_sort_rows(keys)] = _sort_rows(scored_keys)
    if changed_rows := np.flatnonzero(scored_labels[row_indices] != source.targets.label_set_ids).tolist():
        images = format_count(len(changed_rows), "image has", "images have")
        raise _build_mismatch_error(metadata, f"{images} another label (row {format_list(changed_rows, 5)})")
    return source, row_indices


def _open_dataset(dataset: DatasetLike, metadata: SourceMetadata) -> DatasetSource:
    """Open `dataset` with the stored options that apply to it. A column that was renamed is detected."""
    cache = Cache.from_options(MachineOptions())
    values = get_stored_reading_values(metadata) if isinstance(dataset, str | Path) else {}
    options = StoredReadingOptions(**values, reading_version=metadata.reading_version)
    loaded = load_splits(dataset, options, cache.root / "downloads")
    if metadata.origin.split_column:
        loaded = loaded.partition_by_split_column()
    name = _sort_splits(list(loaded.splits), metadata)[0]
    split = loaded.splits[name]
    image_column = metadata.image_column if metadata.image_column in split.features else None
    image_column = find_image_column(split.features, split.read_first_value, image_column)
    label_column = metadata.label_column
    if label_column and not set([label_column] if isinstance(label_column, str) else label_column) <= {*split.features}:
        label_column = find_label_column(split.features, split.read_column, None)
    return DatasetSource(
        loaded.splits,
        metadata.origin,
        name,
        image_column,
        label_column,
        cache,
        multi_label=metadata.classes.is_multi_label,
        reading_version=metadata.reading_version,
    )


def _sort_splits(splits: list[str], metadata: SourceMetadata) -> list[str]:
    """Return `splits`, with the most likely to be the scored one first."""
    return sorted(splits, key=lambda split: (split != metadata.split, infer_role(split) != "train"))


def _find_scored_split(source: DatasetSource, metadata: SourceMetadata, scored_hashes: pa.ChunkedArray) -> str:
    """Return the split that has each of `scored_hashes` equally often, and no other image."""
    expected_hashes = scored_hashes.sort().combine_chunks()
    found_counts = {}
    for split in _sort_splits(list(source.splits), metadata):
        hashes = encode_hashes(source.load_index(split).hashes)
        if hashes.sort().equals(expected_hashes):
            return split
        found_counts[split] = len(scored_hashes.filter(pc.is_in(scored_hashes, hashes)))
    split = max(found_counts, key=found_counts.__getitem__)
    if not found_counts[split]:
        raise _build_mismatch_error(metadata, "it has none of the scored image files, byte for byte")
    raise _build_mismatch_error(
        metadata,
        f"its split {split!r} has {format_count(len(source.load_index(split)), 'row')}, with the images of "
        f"{found_counts[split]:,} of the {len(scored_hashes):,} scored rows",
    )


def _sort_rows(keys: pa.Table) -> np.ndarray:
    return pc.sort_indices(keys, [(name, "ascending") for name in keys.column_names]).to_numpy()


def _build_mismatch_error(metadata: SourceMetadata, difference: str) -> CoresetError:
    advice = "Pass exactly the scored images with their labels, in any order, and filter or relabel the result."
    if metadata.origin.kind == "hub":
        advice = f"Pass its name, {metadata.origin.hub_name!r}, to load revision {metadata.origin.revision}."
    return CoresetError(f"This is not the dataset that was scored: {difference}. {advice}")
