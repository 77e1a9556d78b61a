"""A size-limited disk cache of the data derived from each shard: its index, resized pixels and features."""

import os
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from filelock import FileLock
from huggingface_hub import cached_assets_path

from hf_coreset import storage
from hf_coreset.options import MachineOptions

MAX_DISK_FRACTION = 0.5
METADATA_FILE = "index.json"
ENTRY_NAME = re.compile(r"[0-9a-f]{32}")
TEMPORARY_NAME = re.compile(r"\.new-[0-9a-f]{32}-\d+")
MAX_TEMPORARY_AGE_SECONDS = 24 * 3600
LEASE_PREFIX = ".in-use-"
LEASED_KEYS_FILE = "keys.txt"


@dataclass
class Cache:
    """Each entry is a directory named by the digest of all its inputs, so it is never stale.

    Each instance lists the entries that it uses in a lease file, and no process evicts an entry in a live lease.
    """

    root: Path
    max_bytes: int
    _reserved_keys: set[str] = field(default_factory=set, repr=False)
    _lease: storage.LockedDirectory | None = field(default=None, repr=False)

    @classmethod
    def from_options(cls, options: MachineOptions) -> Self:
        root = Path(options.cache_dir).expanduser() if options.cache_dir else cached_assets_path("hf_coreset", "images")
        return cls(root.absolute(), int(options.cache_gb * 1e9))

    def read_metadata(self, key: str) -> dict[str, Any] | None:
        """Reserve the entry `key` and return its metadata, or None if the entry is missing or corrupt."""
        directory = self.root / key
        if not directory.is_dir():
            return None
        with suppress(OSError, ValueError, KeyError):
            self.reserve_entry(key)
            metadata = storage.read_json(directory / METADATA_FILE)
            if all((directory / name).stat().st_size == size for name, size in metadata["sizes"].items()):
                os.utime(directory)
                return metadata
        return None

    def reserve_entry(self, key: str) -> None:
        """Protect the entry `key` from eviction until `trim` is called or this instance is garbage collected."""
        if key in self._reserved_keys:
            return
        with FileLock(self.root / ".lock"):
            self._lease = self._lease or storage.LockedDirectory(self.root, LEASE_PREFIX)
            with (self._lease.path / LEASED_KEYS_FILE).open("a") as file:
                file.write(f"{key}\n")
        self._reserved_keys.add(key)

    @contextmanager
    def add_entry(self, key: str, metadata: dict[str, Any]) -> Iterator[Path]:
        """Yield a directory for the files of the entry `key`. `metadata` is stored on exit, so it may still change."""
        self.reserve_entry(key)
        with storage.create_temporary_sibling(self.root / f"{key}-{uuid.uuid4().int}") as directory:
            directory.mkdir()
            yield directory
            metadata["sizes"] = {path.name: path.stat().st_size for path in directory.iterdir()}
            storage.write_json(directory / METADATA_FILE, metadata)
            with FileLock(self.root / ".lock"):
                if self.read_metadata(key) is None:  # Another process may have added the entry meanwhile.
                    storage.remove_path(self.root / key)
                    directory.rename(self.root / key)

    def compute_size_limit(self) -> int:
        """Return `max_bytes`, capped at `MAX_DISK_FRACTION` of the disk space available to the cache."""
        available_bytes = storage.get_free_bytes(self.root) + sum(self._measure_entries().values())
        return min(self.max_bytes, int(MAX_DISK_FRACTION * available_bytes))

    def evict_to_fit(self, required_bytes: int) -> None:
        """Evict the least recently used unreserved entries until `required_bytes` more fit within the limit."""
        entry_sizes = self._measure_entries()
        if not entry_sizes:
            return
        excess_bytes = sum(entry_sizes.values()) + required_bytes - self.compute_size_limit()
        with FileLock(self.root / ".lock"):
            leased_keys = self._read_leased_keys()
            for path, size in entry_sizes.items():
                if excess_bytes > 0 and path.name not in leased_keys:
                    with suppress(OSError):  # Windows cannot delete a file that another process has open.
                        storage.remove_path(path)
                        excess_bytes -= size

    def trim(self) -> None:
        """Release all reservations and shrink to the size limit, which a running command may exceed."""
        if self._lease:
            self._lease.close()
        self._lease = None
        self._reserved_keys.clear()
        self.evict_to_fit(0)

    def evict_entry(self, key: str) -> None:
        """Remove the entry `key`, whose content has proved incorrect."""
        with FileLock(self.root / ".lock"):
            storage.remove_path(self.root / key)

    def _read_leased_keys(self) -> set[str]:
        keys: set[str] = set()
        for lease_path in storage.LockedDirectory.remove_abandoned(self.root, LEASE_PREFIX):
            with suppress(FileNotFoundError):  # The lease was released after it was listed.
                keys.update((lease_path / LEASED_KEYS_FILE).read_text().split())
        return keys

    def _measure_entries(self) -> dict[Path, int]:
        """Return the size of each entry, oldest first. Other files are skipped: `root` may hold the user's too."""
        entries = []
        for path in self.root.iterdir() if self.root.is_dir() else ():
            with suppress(OSError):
                last_used = path.stat().st_mtime
                is_expired = TEMPORARY_NAME.fullmatch(path.name) and time.time() - last_used > MAX_TEMPORARY_AGE_SECONDS
                if is_expired or (ENTRY_NAME.fullmatch(path.name) and (path / METADATA_FILE).exists()):
                    entries.append((last_used, path, sum(file.stat().st_size for file in path.iterdir())))
        return {path: size for _, path, size in sorted(entries)}
