"""The stages that process one shard: read_batches -> decode_batches -> embed_batches -> write_batches.

Each stage consumes the iterator of the previous one, so only a few batches are in memory at a time.
"""

import itertools
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import joblib
import numpy as np

from hf_coreset.data.cache import Cache
from hf_coreset.data.shards import Shard, map_with_prefetch
from hf_coreset.data.splits import Split, extract_image_bytes
from hf_coreset.images.backbone import Backbone
from hf_coreset.images.decoding import DECODER_VERSION, IMAGE_STATISTICS_DTYPE, DecodedBatch, Shape, decode_images
from hf_coreset.images.value_ranges import ValueRange
from hf_coreset.preprocessing.results import ReuseIndex
from hf_coreset.storage import compute_digest

BATCH_SIZE = 64
MAX_DECODING_THREADS = 16
ARRAY_FILE = "array.npy"


@dataclass
class OutputSpec:
    """What to store for each image: pixels of `shape`, or with an `embedder` its features and image statistics."""

    shape: Shape
    embedder: Backbone | None = None
    reuse_index: ReuseIndex | None = None

    @classmethod
    def from_embedder(cls, embedder: Backbone, reuse_index: ReuseIndex | None = None) -> Self:
        return cls(Shape(embedder.size, is_for_audit=True), embedder, reuse_index)

    @property
    def dtype(self) -> np.dtype:
        if self.embedder:
            return np.dtype([("features", "<f2", (self.embedder.width,)), *IMAGE_STATISTICS_DTYPE.descr])
        return np.dtype(("u1", (self.shape.size, self.shape.size, 3)))

    def find_reused_rows(self, hashes: np.ndarray) -> np.ndarray:
        return self.reuse_index.find_rows(hashes) if self.reuse_index else np.full(len(hashes), -1)

    def compute_key(self, hashes: np.ndarray, value_range: ValueRange | None) -> str:
        """Return the cache key of this output for the images with `hashes`."""
        return compute_digest(DECODER_VERSION, hashes, self.shape, self.embedder and self.embedder.key, value_range)


@dataclass
class EmbeddedBatch:
    decoded: DecodedBatch
    values: list[np.ndarray]  # The rows to store, for each output.
    embedding_seconds: list[float]  # For each output.


def read_batches(
    split: Split, shard: Shard, image_column: str, row_mask: np.ndarray | None, decode_mask: np.ndarray
) -> Generator[Sequence[bytes | None]]:
    """Yield the image files of the rows of `shard` in `row_mask`, with None for those outside `decode_mask`."""
    tables = split.read_shard(shard, [image_column], row_mask)
    files = (data for _, table in tables for data in extract_image_bytes(table[image_column]))
    yield from itertools.batched((data if decode_mask[index] else None for index, data in enumerate(files)), BATCH_SIZE)


def decode_batches(
    batches: Iterable[Sequence[bytes | None]], shapes: Sequence[Shape], value_range: ValueRange | None
) -> Generator[DecodedBatch]:
    """Decode `batches` in a thread pool, and yield them in order."""
    decode = partial(decode_images, shapes=shapes, value_range=value_range)
    thread_count = min(MAX_DECODING_THREADS, joblib.cpu_count())
    with ThreadPoolExecutor(thread_count) as pool:
        yield from (decoded for _, decoded in map_with_prefetch(pool, decode, batches, thread_count + 1))


def embed_batches(
    batches: Iterable[DecodedBatch], outputs: Sequence[OutputSpec], reused_rows: np.ndarray
) -> Iterator[EmbeddedBatch]:
    """Compute the values of all `outputs` for `batches`.

    `reused_rows[i, j]` is the row in the reuse index of output `i` that supplies image `j` of the shard, or -1.
    """
    start = 0
    is_final = True
    for decoded in batches:
        # A shard with high-depth images is processed again with the split's value range, so skip its features now.
        is_final = is_final and not decoded.value_ranges
        batch = EmbeddedBatch(decoded, [], [])
        stop = start + len(decoded.statistics)
        for output, pixels, rows in zip(outputs, decoded.pixels, reused_rows[:, start:stop], strict=True):
            start_time = time.perf_counter()
            values = pixels
            if output.embedder:
                values = np.zeros(len(pixels), output.dtype)
                values[list(IMAGE_STATISTICS_DTYPE.names or ())] = decoded.statistics
                if is_final and (rows < 0).any():
                    values["features"][rows < 0] = output.embedder(pixels[rows < 0])
            if output.reuse_index:
                values[rows >= 0] = output.reuse_index.values[rows[rows >= 0]]
            batch.values.append(values)
            batch.embedding_seconds.append(time.perf_counter() - start_time if output.embedder else 0)
        yield batch
        start = stop


def write_batches(
    batches: Iterable[EmbeddedBatch], outputs: Mapping[str, OutputSpec], row_count: int, cache: Cache, progress_bar: Any
) -> None:
    """Write the `row_count` rows of `batches` to one `cache` entry for each of `outputs`, which are by cache key."""
    # These keys are stored. "deep" lists the value ranges of the images with more than 8 bits.
    entries: list[dict[str, Any]] = [{"unreadable": [], "deep": [], "seconds": 0.0} for _ in outputs]
    with ExitStack() as stack:
        files = []
        for (key, output), metadata in zip(outputs.items(), entries, strict=True):
            directory = stack.enter_context(cache.add_entry(key, metadata))
            files.append(stack.enter_context((directory / ARRAY_FILE).open("wb")))
            header = np.lib.format.header_data_from_array_1_0(np.zeros(0, output.dtype))
            np.lib.format.write_array_header_1_0(files[-1], header | {"shape": (row_count, *output.dtype.shape)})
        start = 0
        for batch in batches:
            for index, metadata in enumerate(entries):
                files[index].write(batch.values[index].tobytes())
                metadata["unreadable"] += [(start + row, reason) for row, reason in batch.decoded.unreadable.items()]
                metadata["deep"] += batch.decoded.value_ranges
                metadata["seconds"] += batch.embedding_seconds[index]
            start += len(batch.decoded.statistics)
            progress_bar.update(len(batch.decoded.statistics))
