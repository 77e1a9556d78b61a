"""`FileTree`: a dataset's files by relative path, whether they are in a directory, in zip files or on the Hub."""

import fnmatch
import glob
import os
import re
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import IO, Self

from PIL import Image

from hf_coreset.data.reading_version import READING_VERSION
from hf_coreset.data.split_names import infer_role
from hf_coreset.errors import CoresetError, summarize_error
from hf_coreset.storage import compute_digest

SYSTEM_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir"}
NON_IMAGE_SUFFIXES = {".h5", ".hdf", ".pdf", ".mpg", ".mpeg", ".bufr", ".grib"}  # Pillow registers these too.
IMAGE_SUFFIXES = {*Image.registered_extensions(), ".avif", ".heic", ".heif"} - NON_IMAGE_SUFFIXES
DECIMAL_PREFIX = re.compile(r"\.\d{1,3}(?!\d)")  # A directory such as `.22 cal` or `.308` is a class, not hidden.
TOOL_DIRECTORIES = {".git", ".ipynb_checkpoints", ".thumbnails", ".appledouble", *SYSTEM_NAMES}
ZIP_UTF8_FLAG = 0x800


def get_suffix(file: str) -> str:
    """Return the last suffix of `file` in lower case, with its dot, or "" if it has none."""
    _, dot, suffix = get_file_name(file).rpartition(".")
    return f".{suffix.lower()}" if dot else ""


def get_file_name(file: str) -> str:
    return file.rpartition("/")[2]


def get_stem(file: str) -> str:
    name = get_file_name(file)
    return name.rpartition(".")[0] or name


def get_directory(file: str) -> str:
    return file.rpartition("/")[0]


def is_image(file: str) -> bool:
    return get_suffix(file) in IMAGE_SUFFIXES


def is_visible(file: str, reading_version: int = READING_VERSION) -> bool:
    """Return whether no component of the path `file` is hidden."""
    *directories, name = file.split("/")
    is_hidden_directory = _is_hidden_directory if reading_version > 1 else _is_hidden
    return not _is_hidden(name) and not any(map(is_hidden_directory, directories))


def find_hidden_images(files: Iterable[str]) -> list[str]:
    """Return the images that are excluded only because their parent directory is hidden, unless a tool created it."""

    def is_in_hidden_directory(file: str) -> bool:
        parent, _, directory = get_directory(file).rpartition("/")
        is_user_directory = _is_hidden_directory(directory) and directory.lower() not in TOOL_DIRECTORIES
        return is_user_directory and is_visible(f"{parent}/{get_file_name(file)}")

    return sorted(file for file in files if is_in_hidden_directory(file) and is_image(file))


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in SYSTEM_NAMES


def _is_hidden_directory(name: str) -> bool:
    return _is_hidden(name) and not DECIMAL_PREFIX.match(name)


@dataclass(frozen=True)
class FileTree:
    """A listing of files. A `file` is a path relative to `root`, with forward slashes."""

    root: Path  # The directory that holds the files, or that will hold them once they are fetched.
    file_sizes: dict[str, int]  # Sorted by path.
    fingerprint: str  # Changes whenever a file does.
    download: Callable[[Sequence[str]], None] | None = None  # None for a local tree.
    open_remote: Callable[[str], IO[bytes]] | None = None  # Opens a file that is not fetched, to read parts of it.
    is_streamed: bool = False  # Files are deleted once they have been read.
    zip_members: dict[str, tuple[str, str]] = field(default_factory=dict)  # The archive and the member name, by file.
    hidden_images: list[str] = field(default_factory=list)  # Not in `file_sizes`; see `find_hidden_images`.
    reading_version: int = READING_VERSION

    def with_reading_version(self, version: int) -> Self:
        if version == self.reading_version:
            return self
        return replace(self.filter_files(lambda file: is_visible(file, version)), reading_version=version)

    def filter_files(self, predicate: Callable[[str], bool]) -> Self:
        return replace(self, file_sizes={file: size for file, size in self.file_sizes.items() if predicate(file)})

    def fetch_files(self, files: Sequence[str]) -> None:
        if self.download and (missing_files := [file for file in files if not self.is_local(file)]):
            self.download(missing_files)

    def is_local(self, file: str) -> bool:
        return self.download is None or file in self.zip_members or (self.root / file).exists()

    def get_physical_file(self, file: str) -> str:
        """Return the zip archive that contains `file`, or else `file` itself."""
        return self.zip_members[file][0] if file in self.zip_members else file

    def format_url(self, file: str) -> str:
        """Return the absolute path or `zip://` URL by which `datasets` opens `file`."""
        if file in self.zip_members:
            archive, member = self.zip_members[file]
            return f"zip://{member}::{self.root / archive}"
        return f"{self.root}{os.sep}{file.replace('/', os.sep)}"

    def read_bytes(self, file: str, max_bytes: int = -1) -> bytes:
        self.fetch_files([file])
        if file not in self.zip_members:
            with (self.root / file).open("rb") as stream:
                return stream.read(max_bytes)
        archive, member = self.zip_members[file]
        try:
            with _open_zip(self.root / archive, self.fingerprint, os.getpid()).open(member) as member_stream:
                return member_stream.read(max_bytes)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:  # Corrupt or encrypted.
            reason = summarize_error(error)
            raise CoresetError(f"Cannot read {member} in {archive}: {reason}. Unpack it first.") from None

    def read_bytes_or_empty(self, file: str) -> bytes:
        """Return the content of `file`, or b"" on an `OSError`, which decoding then reports as an unreadable row."""
        with suppress(OSError):
            return self.read_bytes(file)
        return b""

    def find_relative_path(self, path: str) -> str | None:
        """Return the local `path` relative to `root`, or None if it does not exist under `root`."""
        expanded = Path(path).expanduser()
        absolute = expanded.parent.resolve() / expanded.name
        is_inside = os.path.lexists(absolute) and absolute.is_relative_to(self.root)
        return absolute.relative_to(self.root).as_posix() if is_inside else None

    def match_ignore_patterns(self, patterns: Sequence[str]) -> set[str]:
        """Return the files whose path, name or any directory matches one of `patterns`. Each must match a file."""
        ignored: set[str] = set()
        for pattern in patterns:
            matches = self._match_pattern(pattern)
            if not matches and (relative_path := self.find_relative_path(pattern)):
                matches = self._match_pattern(f"./{relative_path}")
            if not matches:
                raise CoresetError(
                    f"--ignore {pattern!r} matches no file, such as {next(iter(self.file_sizes), 'none')}. "
                    "Pass a name, a path or a glob within the dataset."
                )
            ignored.update(matches)
        return ignored

    def _match_pattern(self, pattern: str) -> list[str]:
        """Match `pattern` both as a glob and as a literal, which may contain brackets. A leading `./` anchors it."""
        pattern = pattern.replace("\\", "/")
        anchor = "/" if pattern.startswith("./") else "*/"
        pattern = pattern.removeprefix("./").removeprefix("**/").rstrip("/")
        globs = (f"{anchor}{variant}/*" for variant in (pattern, glob.escape(pattern)))
        regex = re.compile("|".join(map(fnmatch.translate, globs)))
        return [file for file in self.file_sizes if regex.match(f"/{file}/")]

    def expand_zip_files(self) -> Self:
        """Return a tree in which each zip file is a directory named after its stem.

        A single zip file becomes the root, unless its stem is a split name.
        """
        archives = [file for file in self.file_sizes if get_suffix(file) == ".zip"]
        self.fetch_files(archives)
        file_sizes = {file: size for file, size in self.file_sizes.items() if get_suffix(file) != ".zip"}
        zip_members = {}
        excluded_files = []
        for archive in archives:
            try:
                members = _open_zip(self.root / archive, self.fingerprint, os.getpid()).infolist()
            except zipfile.BadZipFile:
                raise CoresetError(f"{archive} is not a complete zip file. Download it again.") from None
            prefix = f"{archive[: -len('.zip')]}/" if len(archives) > 1 or infer_role(get_stem(archive)) else ""
            for member in members:
                name = _decode_member_name(member) if self.reading_version > 1 else member.filename
                name = name.replace("\\", "/").removeprefix("./").lstrip("/")
                if not is_visible(name, self.reading_version):
                    excluded_files.append(prefix + name)
                elif not member.is_dir():
                    file_sizes[prefix + name] = member.file_size
                    zip_members[prefix + name] = (archive, member.filename)
        hidden_images = [*self.hidden_images, *find_hidden_images(excluded_files)]
        file_sizes = dict(sorted(file_sizes.items()))
        return replace(self, file_sizes=file_sizes, zip_members=zip_members, hidden_images=hidden_images)


def scan_local_tree(path: Path) -> FileTree:
    """Return the tree of the directory or single file at `path`."""
    root = path.parent if path.is_file() else path
    stats, excluded_files = ({path.name: path.stat()}, []) if path.is_file() else _scan_directory(path)
    files = sorted(stats)
    signatures = [(stats[file].st_size, stats[file].st_mtime_ns, stats[file].st_ctime_ns) for file in files]
    file_sizes = {file: stats[file].st_size for file in files}
    fingerprint = compute_digest(str(path), files, signatures)
    return FileTree(root, file_sizes, fingerprint, hidden_images=find_hidden_images(excluded_files))


def _scan_directory(root: Path) -> tuple[dict[str, os.stat_result], list[str]]:
    """Return the status of each visible file, and the paths of the direct children of hidden directories.

    Each directory is read once, however many symlinks lead to it. Symlinks come last, so that its real name is used.
    """
    stats: dict[str, os.stat_result] = {}
    excluded_files: list[str] = []
    directories = [""]
    symlinks = deque[str]()
    visited = set(map(str, root.parents))
    while directories or symlinks:
        prefix = directories.pop() if directories else symlinks.popleft()
        directory = f"{root}/{prefix}"
        if (real_path := os.path.realpath(directory)) in visited:
            continue
        visited.add(real_path)
        entries = _list_entries(directory)
        if prefix and _is_run_directory(entries):
            continue
        for name, entry in entries.items():
            if _is_hidden(name) and (not entry.is_dir() or _is_hidden_directory(name)):
                with suppress(OSError):  # It is a file, or it cannot be listed.
                    excluded_files += [f"{prefix}{name}/{child.name}" for child in Path(entry).iterdir()]
            elif entry.is_file():
                stats[prefix + name] = entry.stat()
            elif entry.is_dir():
                (symlinks if entry.is_symlink() else directories).append(f"{prefix}{name}/")
            elif entry.is_symlink():  # A broken symlink becomes an unreadable row.
                stats[prefix + name] = entry.stat(follow_symlinks=False)
    return stats, excluded_files


def _list_entries(directory: str) -> dict[str, os.DirEntry[str]]:
    try:
        return {entry.name: entry for entry in sorted(os.scandir(directory), key=lambda entry: entry.name)}
    except OSError as error:
        raise CoresetError(f"Cannot list {error.filename}: {error.strerror}.") from None


def _is_run_directory(entries: dict[str, os.DirEntry[str]]) -> bool:
    """Return whether `entries` are those of a run, which `hf-coreset prune .` writes inside the dataset."""
    manifest = entries.get("run.json")
    return manifest is not None and manifest.is_file() and b'"format_version"' in Path(manifest).read_bytes()


def _decode_member_name(member: zipfile.ZipInfo) -> str:
    """Decode the name as UTF-8, which macOS and Info-ZIP write without the UTF-8 flag. `zipfile` assumes CP437."""
    if not member.flag_bits & ZIP_UTF8_FLAG:
        with suppress(UnicodeError):
            return member.filename.encode("cp437").decode()
    return member.filename


@lru_cache(maxsize=16)
def _open_zip(path: Path, fingerprint: str, process_id: int) -> zipfile.ZipFile:
    """Keep the archive open, because listing it is slow. `process_id` gives each fork a separate file offset."""
    return zipfile.ZipFile(path)
