"""Atomic writes, reads that name a corrupt file, and digests."""

import errno
import hashlib
import json
import os
import shutil
import uuid
import weakref
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from filelock import FileLock

from hf_coreset.errors import CoresetError, summarize_error
from hf_coreset.formatting import format_list, format_size

STAGING_PREFIX = ".new-files-"


def remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def create_temporary_sibling(path: Path) -> Iterator[Path]:
    """Yield a hidden path beside `path`, and remove it afterwards. The next call cleans up after a crash."""
    temporary_path = path.with_name(f".new-{path.name}")
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_path(temporary_path)
    try:
        yield temporary_path
    finally:
        remove_path(temporary_path)


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, then move the file or directory that was created there to `path`."""
    old_path = path.with_name(f".old-{path.name}")
    with create_temporary_sibling(path) as temporary_path:
        yield temporary_path
        if path.is_dir():  # A rename cannot replace a non-empty directory.
            remove_path(old_path)
            path.rename(old_path)
        temporary_path.replace(path)
        remove_path(old_path)


class LockedDirectory:
    """A uniquely named temporary directory, locked by its owner until `close`, garbage collection or process exit."""

    def __init__(self, parent: Path, prefix: str) -> None:
        root = parent.absolute() / f"{prefix}{uuid.uuid4().hex}"
        lock = FileLock(root / ".lock", thread_local=False)
        lock.acquire()
        self.close = weakref.finalize(self, self._release_and_remove, lock, root)
        self.path = root / "files"
        self.path.mkdir()  # After locking, so that `remove_abandoned` never finds a live one unlocked.

    @classmethod
    def remove_abandoned(cls, parent: Path, prefix: str) -> list[Path]:
        """Remove the directories of killed processes, and return the `path` of each one that is still locked."""
        locked_paths = []
        for path in list(parent.glob(f"{prefix}*/files")):
            lock = FileLock(path.parent / ".lock")
            try:
                lock.acquire(timeout=0)
            except OSError:  # A timeout, or the lock file belongs to another user.
                locked_paths.append(path)
            else:
                cls._release_and_remove(lock, path.parent)
        return locked_paths

    @staticmethod
    def _release_and_remove(lock: FileLock, root: Path) -> None:
        lock.release()  # Windows cannot remove a locked file.
        shutil.rmtree(root, ignore_errors=True)


@contextmanager
def add_entries_atomically(directory: Path) -> Iterator[Path]:
    """Yield a private temporary directory, then move its entries into `directory`. Existing entries are an error."""
    LockedDirectory.remove_abandoned(directory, STAGING_PREFIX)
    staging = LockedDirectory(directory, STAGING_PREFIX)
    try:
        yield staging.path
        # Directories first: renaming onto one fails, so the loser of a race stops before it replaces a file.
        entries = sorted(staging.path.iterdir(), key=lambda entry: (entry.is_file(), entry.name))
        entries = [entry for entry in entries if entry.name != ".lock"]
        check_names_unused(directory, [entry.name for entry in entries])
        for entry in entries:
            entry.rename(directory / entry.name)
    finally:
        staging.close()


def check_names_unused(directory: Path, names: Iterable[str]) -> None:
    existing_names = [name for name in names if os.path.lexists(directory / name)]
    if existing_names:
        raise CoresetError(
            f"{directory} already has {format_list(existing_names)}, and nothing is overwritten. Pass a new directory."
        )


@contextmanager
def wrap_read_errors(path: Path, advice: str) -> Iterator[None]:
    try:
        yield
    except CoresetError:
        raise
    except FileNotFoundError:
        raise CoresetError(f"{path} is missing. {advice}") from None
    except (OSError, ValueError, EOFError, KeyError, TypeError, zipfile.BadZipFile) as error:
        raise CoresetError(f"Cannot read {path}: {summarize_error(error).rstrip('.')}. {advice}") from None


@contextmanager
def wrap_disk_full_errors() -> Iterator[None]:
    """Translate a full disk into a `CoresetError`. Libraries raise their own types, but all include the OS message."""
    try:
        yield
    except Exception as error:
        reasons = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT), os.strerror(errno.EFBIG))
        if isinstance(error, CoresetError) or not any(reason in str(error) for reason in reasons):
            raise
        raise CoresetError(
            f"The disk is full ({summarize_error(error)}). Nothing is lost: free some, and run the same command again."
        ) from None


def write_json(path: Path, content: Any) -> None:
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(encode_json(content))


def encode_json(content: Any) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def has_content(path: Path, content: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content


def link_or_copy(source: Path, target: Path) -> None:
    """Share an immutable file without copying it, where the file system allows."""
    try:
        target.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)


def get_free_bytes(path: Path) -> int:
    """Return the free space of the file system where `path` is, or would be created."""
    return shutil.disk_usage(next(filter(Path.exists, (path, *path.absolute().parents)))).free


def check_disk_space(path: Path, required_bytes: int, subject: str, advice: str) -> None:
    free_bytes = get_free_bytes(path)
    if required_bytes > free_bytes:
        raise CoresetError(
            f"{subject} needs about {format_size(required_bytes)} of disk in {path}, but {format_size(free_bytes)} is "
            f"free. {advice}"
        )


def compute_digest(*parts: Any) -> str:
    """Return a digest of arrays, and of other values by their `repr`, which must be stable across releases."""
    hasher = xxhash.xxh3_128()
    for part in parts:
        hasher.update(xxhash.xxh3_128_digest(part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode()))
    return hasher.hexdigest()


def compute_files_digest(*paths: Path) -> str:
    hasher = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: hasher)
    return hasher.hexdigest()


def compute_files_fingerprint(paths: Iterable[str | Path]) -> str:
    """Return a digest of the files' sizes and times, without reading them."""
    statuses = ((str(path), Path(path).stat()) for path in paths)
    return compute_digest([(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in statuses])
