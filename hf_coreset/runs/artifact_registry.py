"""Track the files that were written for the user. Only those are replaced or removed, and only while unchanged."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Self

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, Field

from hf_coreset.console import logger
from hf_coreset.runs.layout import INTERNAL_DIRECTORY
from hf_coreset.storage import compute_files_digest, create_temporary_sibling, has_content, write_json

REGISTRY_FILE = f"{INTERNAL_DIRECTORY}/written.json"


class FileVersion(BaseModel):
    size: int
    digest: str


class ExportRecord(BaseModel):
    key: str  # A digest of everything that the files depend on.
    files: dict[str, list[str]]  # By split.


class ArtifactRegistry(BaseModel):
    """Names are relative to the run directory. Change the registry only within a transaction of `RunStore`."""

    directory: Path = Field(Path(), exclude=True)
    files: dict[str, list[FileVersion]] = {}  # By name: the version that was replaced, if any, and the latest.
    exports: dict[str, ExportRecord] = {}  # By directory name.

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """If the registry is missing or corrupt, every file counts as the user's."""
        with suppress(OSError, ValueError):
            registry = cls.model_validate_json((directory / REGISTRY_FILE).read_bytes())
            return registry.model_copy(update={"directory": directory})
        return cls(directory=directory)

    def is_unchanged(self, name: str) -> bool:
        return _read_version(self.directory / name) in self.files.get(name, [])

    def is_latest(self, name: str) -> bool:
        return _read_version(self.directory / name) in self.files.get(name, [])[-1:]

    def can_replace(self, name: str) -> bool:
        return not (self.directory / name).exists() or self.is_unchanged(name) or self._is_corrupt_shard(name)

    def list_files(self, directory_name: str) -> list[str]:
        return [name for name in self.files if name.startswith(f"{directory_name}/")]

    def register_files(self, names: Iterable[str]) -> None:
        self.files |= {name: [version] for name in names if (version := _read_version(self.directory / name))}
        self._save_records()

    def move_files(self, temporary_paths: dict[str, Path]) -> None:
        """Move each temporary file to its name. It is registered first, so a crash never leaves it unregistered."""
        for name, path in temporary_paths.items():
            replaced_version = _read_version(self.directory / name) if name in self.files else None
            self.files[name] = [version for version in (replaced_version, _read_version(path)) if version]
        self._save_records()
        for name, path in temporary_paths.items():
            (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
            path.replace(self.directory / name)

    def remove_files(self, names: Iterable[str]) -> None:
        for name in names:
            if self.can_replace(name):
                (self.directory / name).unlink(missing_ok=True)
                del self.files[name]
        self._save_records()

    def write_file(self, name: str, content: bytes) -> Path:
        """If the user created or edited the file `name`, write a numbered one, such as `suspects.2.csv`."""
        stem, _, suffix = name.rpartition(".")
        for number in count(1):
            new_name = name if number == 1 else f"{stem}.{number}.{suffix}"
            if self.can_replace(new_name) or has_content(self.directory / new_name, content):
                break
        with create_temporary_sibling(self.directory / new_name) as temporary_path:
            temporary_path.write_bytes(content)
            self.move_files({new_name: temporary_path})
        if new_name != name:
            logger.info(f"{self.directory / name} is yours or was edited, so it stays. The new one is {new_name}.")
        return self.directory / new_name

    def _save_records(self) -> None:
        write_json(self.directory / REGISTRY_FILE, self.model_dump())

    def _is_corrupt_shard(self, name: str) -> bool:
        """Return whether a registered shard no longer parses. A readable one that differs may be a user's edit."""
        if not name.endswith(".parquet") or name not in self.files:
            return False
        try:
            with pq.ParquetFile(self.directory / name) as shard:
                for row_group in range(shard.num_row_groups):
                    shard.read_row_group(row_group)
        except (pa.ArrowInvalid, OSError):
            return True
        return False


def _read_version(path: Path) -> FileVersion | None:
    return FileVersion(size=path.stat().st_size, digest=compute_files_digest(path)) if path.is_file() else None
