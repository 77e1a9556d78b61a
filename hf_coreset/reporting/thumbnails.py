"""Encode thumbnails as data URLs, either on demand or within a total size that keeps the report under 25 MB."""

import base64
import io
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from PIL import Image

from hf_coreset.console import create_progress_bar
from hf_coreset.reporting.duplicate_groups import RowId
from hf_coreset.runs.previews import load_previews
from hf_coreset.runs.state import RunState

MAX_TOTAL_BYTES = 13_000_000  # Base64 adds a third, and the page also holds columns, records and figures.
MAX_SIDE_PIXELS = 384
JPEG_QUALITY = 80
BYTES_PER_PIXEL = 0.2  # Typical for a photo at `JPEG_QUALITY`.


def encode_thumbnails(run: RunState, split: str, rows: Sequence[int], side: int) -> dict[int, str]:
    """Return a data URL for each of `rows` that is readable, at most `side` pixels long."""
    return {row: _encode_jpeg(image, math.inf) for row, image in load_previews(run, split, rows, side).items()}


def encode_thumbnails_within_budget(run: RunState, weights: Mapping[RowId, int]) -> dict[RowId, str]:
    """Return a data URL for each readable row of `weights`, which divide `MAX_TOTAL_BYTES` among them."""
    rows_by_group = defaultdict(list)
    for (split, row), weight in sorted(weights.items()):
        rows_by_group[split, weight].append(row)
    urls = {}
    for (split, weight), rows in rows_by_group.items():
        max_bytes = MAX_TOTAL_BYTES * weight // sum(weights.values())
        side = min(MAX_SIDE_PIXELS, int(math.sqrt(max_bytes / BYTES_PER_PIXEL)))
        for row, image in create_progress_bar("Encoding thumbnails", load_previews(run, split, rows, side).items()):
            urls[RowId(split, row)] = _encode_jpeg(image, max_bytes)
    return urls


def encode_data_url(image_format: str, content: bytes) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def _encode_jpeg(image: Image.Image, max_bytes: float) -> str:
    """Downscale `image` until its JPEG fits in `max_bytes`, because fine texture exceeds `BYTES_PER_PIXEL`."""
    while True:
        buffer = io.BytesIO()
        image.save(buffer, "JPEG", quality=JPEG_QUALITY, optimize=True)
        if buffer.tell() <= max_bytes:
            return encode_data_url("jpeg", buffer.getvalue())
        scale = 0.95 * math.sqrt(max_bytes / buffer.tell())
        image = image.resize((max(1, int(scale * image.width)), max(1, int(scale * image.height))))
