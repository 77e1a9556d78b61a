"""A digest of a training set's inputs, which prevents resuming a checkpoint on other images with the same labels."""

import copy
import random
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch
import xxhash
from PIL import Image

from hf_coreset.gradients.isolation import fork_random_state
from hf_coreset.recording.batches import sample_evenly

ROWS_PER_BATCH = 256
SAMPLE_SIZE = 256  # Rows of a torch dataset, which can be read only by decoding and transforming them.
GENERATOR_TYPES = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def compute_data_digest(dataset: Any) -> str | None:
    """Return a digest of the contents and row order of `dataset`, independent of its location.

    Return None if its rows are not reproducible, because it augments them with a generator that cannot be copied.
    """
    if hasattr(dataset, "data_digest"):
        return dataset.data_digest
    if isinstance(dataset, datasets.Dataset):
        return hash_chunks(_read_stored_bytes(dataset))
    with suppress(Exception):  # Not every dataset can be copied.
        dataset = _copy_generators(dataset)
    first, second = (hash_chunks(_fetch_sample_bytes(dataset)) for _ in range(2))
    return first if first == second else None


def hash_chunks(chunks: Iterator[bytes | memoryview]) -> str:
    hasher = xxhash.xxh3_128()
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.hexdigest()


def _read_stored_bytes(dataset: datasets.Dataset) -> Iterator[bytes]:
    """Yield the undecoded image columns of `dataset`, or all columns if it has no images."""
    image_columns = [name for name, feature in dataset.features.items() if isinstance(feature, datasets.Image)]
    for table in dataset.with_format("arrow", image_columns or None).iter(ROWS_PER_BATCH):
        for column in table.columns:
            if image_columns:
                yield from (_read_image_bytes(cell) for cell in column.to_pylist() if cell)
            else:
                yield _serialize_array(column.combine_chunks())


def _read_image_bytes(cell: dict[str, Any]) -> bytes:
    try:
        return cell["bytes"] or Path(cell["path"]).read_bytes()
    except OSError:  # The path is a URL, or points into an archive.
        return cell["path"].encode()


def _serialize_array(values: pa.Array) -> bytes:
    if isinstance(values, pa.ExtensionArray):
        return _serialize_array(values.storage)
    if isinstance(values, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        return _serialize_array(values.flatten())
    if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
        return values.to_numpy(zero_copy_only=False).tobytes()
    return repr(values.to_pylist()).encode()


def _copy_generators(dataset: Any) -> Any:
    """Return a view of `dataset` whose rows can be fetched without advancing a generator of it or of its transform."""
    view = copy.copy(dataset)
    for name, value in getattr(dataset, "__dict__", {}).items():
        if isinstance(value, torch.utils.data.Dataset):
            vars(view)[name] = _copy_generators(value)
        elif callable(value) or isinstance(value, GENERATOR_TYPES):
            vars(view)[name] = copy.deepcopy(value)
    return view


def _fetch_sample_bytes(dataset: Any) -> Iterator[bytes]:
    for row_index in sample_evenly(len(dataset), SAMPLE_SIZE):
        with fork_random_state(seed=row_index):
            item = dataset[row_index]
        yield from _serialize_numbers(item)


def _serialize_numbers(value: Any) -> Iterator[bytes]:
    """Yield the bytes of the numbers and images nested in `value`. Strings are skipped, because they may be paths."""
    if isinstance(value, Mapping | tuple | list):
        for child in value.values() if isinstance(value, Mapping) else value:
            yield from _serialize_numbers(child)
    elif isinstance(value, torch.Tensor):
        yield value.detach().cpu().float().numpy().tobytes()
    elif isinstance(value, np.ndarray | Image.Image | int | float):
        yield np.asarray(value).tobytes()
