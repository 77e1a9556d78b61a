"""Detect which Hub datasets local files were downloaded or cloned from."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from huggingface_hub import constants

HUB_DATASET_PATH = re.compile(r"datasets--([^/\\]+?)[/\\](snapshots|blobs)[/\\]|hf://datasets/([^/]+/[^/@]+)")
# Matches `url = https://user:token@host/datasets/owner/name.git` and `url = git@host:datasets/owner/name`.
GIT_DATASET_REMOTE = re.compile(
    r"""^\s*url\s*=\s*"?(?:\w+://)?(?:[^/\s]*@)?(?P<host>[\w.-]+)(?::\d+)?[:/]+datasets/"""
    r"""(?P<name>[\w.-]+?(?:/[\w.-]+?)?)(?:\.git)?/?"?\s*$""",
    re.MULTILINE,
)
HUB_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")
# `hf download --local-dir` writes this directory, which does not record the repository's name.
DOWNLOAD_METADATA_DIRECTORY = ".cache/huggingface/download"
UNKNOWN_SOURCE_URL = "hf://datasets/"
MAX_SYMLINK_DEPTH = 8


@dataclass
class HubSources:
    """The Hub datasets that some files come from, and whether any file comes from one that cannot be identified."""

    names: set[str] = field(default_factory=set)
    has_unknown_source: bool = False


def detect_hub_sources(paths: Iterable[str]) -> HubSources:
    """Inspect `paths`, which may also be URLs, their symlink targets, and all their parent directories."""
    sources = HubSources()
    visited_paths: set[Path] = set()
    for path in paths:
        sources.has_unknown_source |= path == UNKNOWN_SOURCE_URL
        local_paths = list(_walk_symlink_chain(path.rpartition("::")[2]))  # As in `zip://1.png::/data/images.zip`.
        for location in (path, *(f"{local_path}/" for local_path in local_paths)):
            if match := HUB_DATASET_PATH.search(location):
                sources.names.add(match[3] or parse_cache_directory_name(match[1]))
        for local_path in local_paths:
            for ancestor in (local_path, *local_path.parents):
                if ancestor in visited_paths:
                    break
                visited_paths.add(ancestor)
                _add_git_remotes(ancestor, sources)
                sources.has_unknown_source |= _is_download_directory(ancestor, local_path)
    return sources


def parse_cache_directory_name(directory_name: str) -> str:
    """Return `owner/name` for `datasets--owner--name`."""
    return directory_name.removeprefix("datasets--").replace("--", "/", 1)


def _walk_symlink_chain(location: str) -> Iterator[Path]:
    """Yield each step of a symlink chain. Its final target may be a shared blob, whose path names no repository."""
    path = Path(location)
    for _ in range(MAX_SYMLINK_DEPTH):
        if not location or not os.path.lexists(path):
            return
        path = Path(os.path.normpath(path.parent.resolve() / path.name))
        yield path
        if not path.is_symlink():
            return
        path = path.parent / path.readlink()


def _is_download_directory(directory: Path, path: Path) -> bool:
    """Return whether `path` lies in the target `directory` of an `hf download --local-dir`."""
    metadata_directory = directory / DOWNLOAD_METADATA_DIRECTORY
    if not os.path.isdir(metadata_directory):  # noqa: PTH112 (it does not raise PermissionError)
        return False
    if directory != Path.home().resolve() or directory == path:
        return True
    # One download into the home directory must not restrict all of the user's data.
    top_level_name = path.relative_to(directory).parts[0]
    return any((metadata_directory / name).exists() for name in (top_level_name, f"{top_level_name}.metadata"))


def _add_git_remotes(directory: Path, sources: HubSources) -> None:
    for remote in GIT_DATASET_REMOTE.finditer(_read_git_config(directory)):
        if remote["host"].lower() in (*HUB_HOSTS, urlsplit(constants.ENDPOINT).hostname):
            sources.names.add(remote["name"])
        elif "/" in remote["name"]:  # A mirror, whose repository cannot be looked up.
            sources.has_unknown_source = True


def _read_git_config(directory: Path) -> str:
    """Return the git config of the working tree whose root is `directory`, or an empty string."""
    git_directory = directory / ".git"
    try:
        if git_directory.is_file():  # A submodule or a linked worktree.
            git_directory = directory / os.fsdecode(git_directory.read_bytes()).removeprefix("gitdir:").strip()
            if (git_directory / "commondir").is_file():
                git_directory /= os.fsdecode((git_directory / "commondir").read_bytes()).strip()
        return (git_directory / "config").read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
