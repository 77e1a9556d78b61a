"""Load small images of selected rows, for display."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from PIL import Image

from hf_coreset.data.splits import extract_image_bytes
from hf_coreset.images.decoding import create_preview
from hf_coreset.runs.state import RunState


def load_previews(run: RunState, split: str, row_indices: Sequence[int], side: int) -> dict[int, Image.Image]:
    """Return a preview of each readable row. Nothing is downloaded: a remote image is replaced by stored pixels."""
    column = run.manifest.source.image_column
    if column is None or not len(row_indices):
        return {}
    if run.provenance.is_streamed:
        return _load_stored_previews(run, split, row_indices)
    source_split = run.dataset.source.splits[split]
    if source_split.download_bytes and run.dataset.load_features(split):
        return _load_stored_previews(run, split, row_indices)
    index = run.dataset.source.load_index(split)
    shard_sizes = index.count_rows_per_shard(len(source_split.shards))
    row_mask = np.isin(np.arange(len(index)), row_indices)
    decode_preview = partial(create_preview, side=side, value_range=run.manifest.value_range)
    previews: dict[int, Image.Image] = {}
    with ThreadPoolExecutor() as pool:
        for batch_rows, batch in source_split.read_batches(shard_sizes, [column], row_mask):
            images = pool.map(decode_preview, extract_image_bytes(batch[column]))
            previews |= {row: image for row, image in zip(batch_rows.tolist(), images, strict=True) if image}
    return previews


def _load_stored_previews(run: RunState, split: str, row_indices: Sequence[int]) -> dict[int, Image.Image]:
    """Use the training pixels while the cache has them, and otherwise the audit's grayscale thumbnails."""
    pixels = run.dataset.artifacts.load_preprocessed(split, "pixels")
    stored = pixels or run.dataset.load_features(split)
    if not stored:
        return {}
    readable_rows = np.intersect1d(row_indices, stored.readable_indices)
    arrays = stored.open_array(None if pixels else "thumbnail")[readable_rows]
    return {int(row): Image.fromarray(array).convert("RGB") for row, array in zip(readable_rows, arrays, strict=True)}
