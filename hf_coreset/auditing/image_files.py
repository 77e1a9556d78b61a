"""Random access to the image files of the rows that the audit verifies."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from tempfile import TemporaryFile

import numpy as np

from hf_coreset.data.splits import extract_image_bytes
from hf_coreset.runs.state import RunState
from hf_coreset.storage import check_disk_space

# Above this size, a directory or a `Dataset` is read in place. Below it, one pass is faster than one read per row.
MAX_COPIED_BYTES = 2**28
FileReader = Callable[[str, int], bytes]


@contextmanager
def open_image_files(run: RunState, rows_by_split: Mapping[str, np.ndarray]) -> Iterator[FileReader]:
    """Yield a thread-safe function that maps a split and a row index from `rows_by_split` to the image file.

    Parquet and tar shards have no cheap random access, so their rows are copied to a temporary file in one pass.
    """
    copied_sizes = {}
    for split, row_indices in rows_by_split.items():
        size = int(run.dataset.load_index(split).table["nbytes"].to_numpy()[row_indices].sum())
        if size <= MAX_COPIED_BYTES or run.dataset.source.splits[split].dataset is None:
            copied_sizes[split] = size
    advice = "Free disk space, or pass --duplicates exact."
    check_disk_space(run.directory, sum(copied_sizes.values()), "Verifying near duplicates", advice)
    extents = {}
    lock = threading.Lock()
    with TemporaryFile(dir=run.directory) as temporary_file:
        for split in copied_sizes:
            for row_index, data in _read_images(run, split, rows_by_split[split]):
                extents[split, row_index] = (temporary_file.tell(), temporary_file.write(data))

        def read_file(split: str, row_index: int) -> bytes:
            with lock:
                if split not in copied_sizes:
                    return dict(_read_images(run, split, np.array([row_index])))[row_index]
                offset, size = extents[split, row_index]
                temporary_file.seek(offset)
                return temporary_file.read(size)

        yield read_file


def _read_images(run: RunState, split: str, row_indices: np.ndarray) -> Iterator[tuple[int, bytes]]:
    source_split = run.dataset.source.splits[split]
    index = run.dataset.load_index(split)
    column = str(run.dataset.source.image_column)
    row_mask = np.zeros(len(index), bool)
    row_mask[row_indices] = True
    shard_sizes = index.count_rows_per_shard(len(source_split.shards))
    for batch_indices, table in source_split.read_batches(shard_sizes, [column], row_mask):
        yield from zip(batch_indices.tolist(), extract_image_bytes(table[column]), strict=True)
