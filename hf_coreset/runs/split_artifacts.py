"""The files that a run keeps for each split: its row index, its features and its groups of duplicates."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hf_coreset.data.row_index import RowIndex
from hf_coreset.formatting import format_command
from hf_coreset.preprocessing.results import PreprocessedSplit
from hf_coreset.runs.layout import INTERNAL_DIRECTORY
from hf_coreset.runs.migrations.version_2 import UNRECORDED_DECODER_VERSION
from hf_coreset.storage import compute_digest, link_or_copy, read_json, replace_atomically, wrap_read_errors, write_json

INDEX_FILE = "index.parquet"
METADATA_FILE = "about.json"
DUPLICATE_GROUPS_FILE = "copy-groups.npy"
RELATED_GROUPS_FILE = "related-groups.npy"
type OutputName = Literal["features", "pixels"]


@dataclass(frozen=True)
class SplitArtifacts:
    run_directory: Path

    def load_index(self, split: str) -> RowIndex | None:
        """Return None if the index is missing or corrupt. It can be rebuilt from the source."""
        with suppress(OSError, pa.ArrowException):
            return RowIndex(read_table(self._get_path(split, INDEX_FILE)))
        return None

    def save_index(self, split: str, index: RowIndex) -> None:
        write_table(self._get_path(split, INDEX_FILE), index.table)

    def load_preprocessed(self, split: str, output_name: OutputName) -> PreprocessedSplit | None:
        """Return the split's features or training pixels, or None if they are missing or corrupt."""
        directory = self._get_path(split, output_name)
        with suppress(OSError, ValueError, EOFError, KeyError):
            metadata = read_json(directory / METADATA_FILE)
            paths = [directory / name for name in metadata["sizes"]]
            if paths and [path.stat().st_size for path in paths] == list(metadata["sizes"].values()):
                return PreprocessedSplit(
                    np.load(directory / "rows.npy"),
                    paths,
                    {int(row): reason for row, reason in metadata["unreadable"].items()},
                    metadata["value_range"] and tuple(metadata["value_range"]),
                    metadata["seconds"],
                    decoder_version=metadata.get("decoder_version", UNRECORDED_DECODER_VERSION),
                )
        return None

    def save_preprocessed(self, split: str, output_name: OutputName, output: PreprocessedSplit) -> None:
        """Link features into the run. Pixels are large, so only their paths in the cache are recorded."""
        with replace_atomically(self._get_path(split, output_name)) as directory:
            directory.mkdir()
            sizes = {}
            for shard_index, path in enumerate(output.paths):
                name = f"{shard_index:05d}.npy" if output_name == "features" else str(path)
                sizes[name] = path.stat().st_size
                if output_name == "features":
                    link_or_copy(path, directory / name)
            np.save(directory / "rows.npy", output.row_indices)
            metadata = {
                "unreadable": output.unreadable_reasons,
                "value_range": output.value_range,
                "seconds": output.embedding_seconds,
                "decoder_version": output.decoder_version,
                "sizes": sizes,
            }
            write_json(directory / METADATA_FILE, metadata)

    def load_groups(self, split: str, file_name: str) -> np.ndarray:
        path = self._get_path(split, file_name)
        with wrap_read_errors(path, f"Run `{format_command('audit', self.run_directory)}` to rebuild it."):
            return np.load(path)

    def load_related_groups(self, split: str, row_count: int) -> np.ndarray:
        """Return each row's group of similar images, which a holdout keeps together, or -1."""
        if not self._get_path(split, RELATED_GROUPS_FILE).exists():
            return np.full(row_count, -1)
        return self.load_groups(split, RELATED_GROUPS_FILE)

    def save_groups(self, split: str, file_name: str, groups: np.ndarray) -> None:
        with replace_atomically(self._get_path(split, file_name)) as temporary_path:
            np.save(temporary_path, groups)

    def _get_path(self, split: str, name: str) -> Path:
        # The digest is a valid directory name, whatever characters `split` has.
        return self.run_directory / INTERNAL_DIRECTORY / f"split-{compute_digest(split)[:12]}" / name


def read_table(path: Path) -> pa.Table:
    with path.open("rb") as file:
        return pq.ParquetFile(file, page_checksum_verification=True).read()


def write_table(path: Path, table: pa.Table) -> None:
    with replace_atomically(path) as temporary_path:
        pq.write_table(table, temporary_path, use_dictionary=False, write_page_checksum=True)
