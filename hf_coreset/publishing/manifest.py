"""`hf_coreset.json`, which records in a Hub repository what each pushed config contains."""

import base64
import json
import operator
import zlib
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from hf_coreset.data.provenance import Provenance
from hf_coreset.errors import CoresetError, summarize_error
from hf_coreset.storage import encode_json

MANIFEST_FILE = "hf_coreset.json"
FORMAT_VERSION = 2  # Independent of the run format: only a change that older releases would misread increments it.
# The JSON keys of the `ConfigRecord` fields that are stored under another name.
STORED_KEYS = {
    "content_type": "kind",
    "excluded_splits": "left_out",
    "file_sizes": "files",
    "shard_directory": "shard_folder",
    "pending_deletions": "replaced",
}
type ContentType = Literal["coreset", "scored", "scores"]  # Selected rows, all rows, or scores without images.


class PublishedRows(BaseModel):
    """Which rows of one source split a config contains."""

    source_digest: str | None  # Identifies the images of that split, in order. None if they are unknown.
    excluded_rows: str | None = None  # A bitmap, zlib-compressed and in base64. None if no row is excluded.

    @classmethod
    def from_mask(cls, source_digest: str | None, mask: np.ndarray | None) -> "PublishedRows":
        """Describe the rows in `mask`, or all rows if it is None."""
        bitmap = None if mask is None else base64.b64encode(zlib.compress(np.packbits(~mask).tobytes())).decode()
        return cls(source_digest=source_digest, excluded_rows=bitmap)

    def is_subset_of(self, other: "PublishedRows | None") -> bool:
        if other is None or other.source_digest is None or other.source_digest != self.source_digest:
            return False
        return not np.setdiff1d(other._decode_excluded_rows(), self._decode_excluded_rows()).size

    def _decode_excluded_rows(self) -> np.ndarray:
        """Return the indices of the source rows that were not published."""
        bitmap = zlib.decompress(base64.b64decode(self.excluded_rows)) if self.excluded_rows else b""
        return np.flatnonzero(np.unpackbits(np.frombuffer(bitmap, np.uint8)))


class ConfigRecord(BaseModel):
    """One pushed config. The defaults supply the fields that format version 1 lacks."""

    model_config = ConfigDict(alias_generator=lambda name: STORED_KEYS.get(name, name), validate_by_name=True)

    content_type: ContentType
    source: dict[str, Any]  # The run's `SourceMetadata`, without local paths.
    summary: dict[str, Any]  # The result of `summarize_run`, which the card displays.
    splits: list[str] = []
    excluded_splits: list[str] = []  # The source's splits that were not pushed.
    file_sizes: dict[str, int] = {}  # By path in the repository.
    shard_directory: str | None = None  # None if the shards are in the directory named after the config.
    pending_deletions: dict[str, int] = {}  # Sizes of the previous push's files, which follow-up commits delete.
    published_rows: dict[str, PublishedRows] = {}  # By source split.
    figure: str | None = None  # The path of the data map.
    matches_load_dataset: bool = True  # Whether `load_dataset` returns the source's rows in the scored order.
    # The published name of each source split that has another one.
    renamed_splits: dict[str, str] = Field({}, exclude_if=operator.not_)
    # Whether the card's license is from `--license`, so that a later push does not replace it with the source's.
    has_chosen_license: bool = Field(False, exclude_if=operator.not_)

    @property
    def provenance(self) -> Provenance:
        return Provenance.model_validate(self.source["origin"])

    def list_data_files(self, config_name: str) -> list[dict[str, str]]:
        """Return the `data_files` entry of this config in the card's metadata."""
        directory = self.shard_directory or config_name
        return [{"split": split, "path": f"{directory}/{split}-*.parquet"} for split in self.splits]


def parse_manifest(text: str, repo_id: str) -> dict[str, ConfigRecord]:
    """Return the records in the manifest `text`, by config name."""
    try:
        manifest = json.loads(text)
        if manifest["format_version"] <= FORMAT_VERSION:
            return {name: ConfigRecord.model_validate(record) for name, record in manifest["configs"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CoresetError(
            f"Cannot read {MANIFEST_FILE} in {repo_id}: {summarize_error(error)}. Restore it from an earlier commit."
        ) from None
    raise CoresetError(f"{repo_id} has format version {manifest['format_version']}. Upgrade hf_coreset to read it.")


def encode_manifest(records: dict[str, ConfigRecord]) -> bytes:
    configs = {name: record.model_dump(mode="json", by_alias=True) for name, record in records.items()}
    return encode_json({"format_version": FORMAT_VERSION, "configs": configs})
