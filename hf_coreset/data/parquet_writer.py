"""Write Parquet shards of bounded size, with file names that `datasets` recognizes as splits."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, count, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from datasets import Features

from hf_coreset.data.columns import list_image_columns

SHARD_BYTES = 400 * 2**20
ROW_GROUP_BYTES = 32 * 2**20
ROW_GROUP_ROWS = 1000


def assign_split_stems(names: Iterable[str]) -> dict[str, str]:
    """Return a file stem for each split: only letters, digits and `_`, and unique on case-insensitive file systems."""
    sanitized = {name: re.sub(r"\W", "_", name) for name in names}
    stems: dict[str, str] = {}
    for name in sorted(sanitized, key=lambda name: sanitized[name] != name):  # Valid names go first, so they are kept.
        reserved = {"all", "", *(stem.casefold() for stem in stems.values())}  # `datasets` reserves "all".
        candidates = (sanitized[name] if number == 1 else f"{sanitized[name]}_{number}" for number in count(1))
        stems[name] = next(stem for stem in candidates if stem.casefold() not in reserved)
    return {name: stems[name] for name in sanitized}


def write_shards(
    output_directory: Path, stem: str, batches: Iterable[pa.Table], features: Features, shard_bytes: int | None = None
) -> Iterator[Path]:
    """Write `batches` to shards of about `shard_bytes`, and yield the path of each once it is complete.

    Without rows no shard is written, because `datasets` cannot load an empty split.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    shard_bytes = min(SHARD_BYTES, shard_bytes or SHARD_BYTES)
    groups = _build_row_groups(batches, features, min(ROW_GROUP_BYTES, max(1, shard_bytes // 4)))
    for shard_number, first_group in enumerate(groups):  # The inner loop consumes the other groups of the shard.
        path = output_directory / f"{stem}-{shard_number:05d}.parquet"
        written_bytes = 0
        with pq.ParquetWriter(
            path, features.arrow_schema, use_dictionary=False, write_statistics=False, write_page_index=True
        ) as writer:
            for group in chain([first_group], groups):
                writer.write_table(group)
                written_bytes += group.nbytes
                if written_bytes >= shard_bytes:
                    break
        yield path


def _build_row_groups(batches: Iterable[pa.Table], features: Features, group_bytes: int) -> Iterator[pa.Table]:
    pending: list[pa.Table] = []
    pending_rows = pending_bytes = 0
    for part in (part for batch in batches if len(batch) for part in _split_by_bytes(batch, features, group_bytes)):
        pending.append(part)
        pending_rows += len(part)
        pending_bytes += part.nbytes
        if pending_rows >= ROW_GROUP_ROWS or pending_bytes >= group_bytes:
            yield pa.concat_tables(pending)
            pending = []
            pending_rows = pending_bytes = 0
    if pending:
        yield pa.concat_tables(pending)


def _split_by_bytes(batch: pa.Table, features: Features, group_bytes: int) -> Iterator[pa.Table]:
    """Slice `batch` by each row's image size. An average would fail on a few large images among many small ones."""
    row_bytes = np.zeros(len(batch), np.int64)
    for name in list_image_columns(features):
        row_bytes += pc.binary_length(pc.struct_field(batch[name], "bytes")).fill_null(0).to_numpy()
    boundaries = np.flatnonzero(np.diff(np.cumsum(row_bytes) // group_bytes)) + 1
    return (batch.slice(start, stop - start) for start, stop in pairwise([0, *boundaries, len(batch)]))
