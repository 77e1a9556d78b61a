"""Verify the rows read from a source against its row index, to detect a change while a command runs."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from hf_coreset.data.row_index import hash_images, hash_other_columns
from hf_coreset.data.shards import Batch, DatasetShard, Shard
from hf_coreset.data.splits import Split, extract_image_bytes
from hf_coreset.errors import CoresetError


@dataclass(frozen=True)
class IndexVerifier:
    """The shard indexes of one split. `Split.read_shard` passes every batch through `verify_batches`."""

    split: str
    image_column: str | None
    on_mismatch: Callable[[Shard], None] | None = None
    shard_indexes: dict[int, pa.Table] = field(default_factory=dict)  # Keyed by `id(shard)`.

    def verify_batches(
        self, shard: Shard, batches: Iterable[Batch], row_mask: np.ndarray | None, has_all_columns: bool
    ) -> Iterator[Batch]:
        """Yield each batch once it matches the index of `shard`. A shard that has no index yet is not checked.

        Images are compared whenever they are read. The other columns have one joint hash, so they are compared only if
        `has_all_columns`. `row_mask` selects the rows that `batches` must contain, or is None for all rows.
        """
        index = self.shard_indexes.get(id(shard))
        if index is None:
            yield from batches
            return
        # A shard without a fingerprint is in memory, where only the image files that it references can change.
        compare_values = has_all_columns and shard.fingerprint is not None
        row_count = 0
        for row_indices, table in batches:
            if len(row_indices) and row_indices[-1] >= len(index):
                raise self._create_error(shard, f"a shard has more than its {len(index):,} indexed rows")
            self._verify_rows(shard, table, index.take(row_indices), row_indices, compare_values)
            row_count += len(table)
            yield row_indices, table
        if row_count != (len(index) if row_mask is None else np.count_nonzero(row_mask[: len(index)])):
            raise self._create_error(shard, f"a shard has fewer than its {len(index):,} indexed rows")

    def _verify_rows(
        self, shard: Shard, table: pa.Table, expected: pa.Table, row_indices: np.ndarray, compare_values: bool
    ) -> None:
        mismatches = {}
        if self.image_column in table.column_names:
            hashes = hash_images(extract_image_bytes(table[self.image_column]))
            mismatches["image"] = pc.not_equal(expected["hash"], hashes).to_numpy()
        if compare_values:
            mismatches["column values"] = expected["values"].to_numpy() != hash_other_columns(table, self.image_column)
        for subject, is_mismatch in mismatches.items():
            if is_mismatch.any():
                first_mismatch = int(is_mismatch.argmax())
                file = expected["file"][first_mismatch].as_py().decode(errors="backslashreplace")
                location = file or f"row {row_indices[first_mismatch]} of a shard"
                raise self._create_error(shard, f"the {subject} of {location} changed after indexing")

    def _create_error(self, shard: Shard, difference: str) -> CoresetError:
        if self.on_mismatch:
            self.on_mismatch(shard)
        return CoresetError(
            f"The dataset changed while the command was running: in split {self.split!r}, {difference}. "
            "Restore the dataset and repeat the command, or start a new run of the changed dataset."
        )


def read_verified_images(images: Dataset, index: pa.Table, row_indices: np.ndarray, split_name: str) -> list[bytes]:
    """Return the encoded images at `row_indices` of the single-column dataset `images`, verified against `index`."""
    subset = Dataset(images.with_format("arrow")[list(row_indices)], fingerprint="batch")
    shard = DatasetShard(subset, start=0, row_count=len(subset), nbytes=subset.data.nbytes, fingerprint=None)
    verifier = IndexVerifier(split_name, images.column_names[0], shard_indexes={id(shard): index.take(row_indices)})
    batches = Split([shard], subset.features, verifier=verifier.verify_batches).read_shard(shard)
    return [image for _, table in batches for image in extract_image_bytes(table[0])]
