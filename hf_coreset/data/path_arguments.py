"""Interpret an argument as a local path or a Hub repository id, without contacting the Hub."""

import re
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from hf_coreset.data.file_tree import get_suffix
from hf_coreset.data.split_names import CONTAINER_WORDS
from hf_coreset.data.table_files import TABLE_SUFFIXES

DATASET_FILE_SUFFIXES = (".zip", *TABLE_SUFFIXES)
# An existing directory with such a name is not interpreted as a Hub account. Others may be: `me/model` is a common
# output directory beside the Hub dataset `me/dataset`.
GENERIC_DIRECTORY_NAMES = {*CONTAINER_WORDS, "datasets", "downloads", "input", "runs"}
MIN_TYPO_SIMILARITY = 0.7


def resolve_path(path: Path) -> Path:
    """Resolve symlinks, except a final one whose target lacks its suffix, as a blob of the Hub cache does."""
    target = path.resolve()
    return path.parent.resolve() / path.name if path.is_file() and path.suffix and not target.suffix else target


def is_repository_id(argument: str) -> bool:
    """Return whether `argument` has the syntax of a Hub repository id."""
    try:
        validate_repo_id(argument)
    except HFValidationError:
        return False
    return True


def looks_like_local_path(argument: str) -> bool:
    """Return whether a valid repository id is more probably a mistyped relative path."""
    directory_name, separator, _ = argument.partition("/")
    if separator and directory_name.lower() in GENERIC_DIRECTORY_NAMES and Path(directory_name).is_dir():
        return True
    return get_suffix(argument) in DATASET_FILE_SUFFIXES or find_similar_path(argument) is not None


def find_similar_path(argument: str) -> Path | None:
    """Return the existing path that differs from `argument` only by typos, or None."""
    path = Path()
    for name in Path(argument).expanduser().parts:
        candidates = []
        with suppress(OSError):
            candidates = [name] if (path / name).exists() else [child.name for child in path.iterdir()]
        digits = re.findall(r"\d", name)  # `cifar100` is a different dataset from `cifar10`, not a typo.
        candidates = [candidate for candidate in candidates if re.findall(r"\d", candidate) == digits]
        candidates = [candidate for candidate in candidates if abs(len(candidate) - len(name)) <= 1]
        matches = get_close_matches(name, candidates, n=1, cutoff=MIN_TYPO_SIMILARITY)
        if not matches:
            return None
        path /= matches[0]
    return path
