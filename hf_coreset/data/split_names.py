"""Infer a split's role from a name such as `train`, `seg_train`, `TrainingSet` or `test1`."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Literal

from hf_coreset.errors import CoresetError
from hf_coreset.formatting import format_list

Role = Literal["train", "validation", "test"]
ROLES: dict[str, Role] = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# Directory names that say only that the directory holds images.
CONTAINER_WORDS = {
    *("images", "image", "imgs", "img", "jpegimages", "photos", "pictures", "jpg", "png"),
    *("data", "dataset"),
}
FILLER_WORDS = {*CONTAINER_WORDS, "set", "list", "files", "split"}
ANY_ROLE = "|".join(ROLES)
ANY_FILLER = "|".join([*sorted(FILLER_WORDS), "label"])
ROLE_SUBSTRING = re.compile(ANY_ROLE)
# Matches the first word of a compound such as `testset` or `imagestrain`.
COMPOUND_PREFIX = re.compile(rf"({ANY_ROLE})(?={ANY_FILLER})|\b({ANY_FILLER})(?=(?:{ANY_ROLE})\b)")


@lru_cache(maxsize=4096)
def split_words(name: str) -> tuple[str, ...]:
    """Return the lower-case words of `name`, split at punctuation, digits, capitals and compounds like `testset`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return tuple(re.findall(r"[^\W\d_]+", COMPOUND_PREFIX.sub(r"\g<0> ", spaced)))


def has_word(name: str, words: Collection[str]) -> bool:
    return any(word in words for word in split_words(name))


def find_role_word(name: str) -> str | None:
    """Return the word that gives `name` its role, or None if it has no role or two, as `train_test_split` has.

    The exception is `train_val`, which is a training split.
    """
    role_words = [word for word in split_words(name) if word in ROLES]
    roles = list(dict.fromkeys(ROLES[word] for word in role_words))
    return role_words[0] if len(roles) == 1 or roles == ["train", "validation"] else None


@lru_cache(maxsize=4096)
def infer_role(name: str | None) -> Role | None:
    if not name or not ROLE_SUBSTRING.search(name.lower()):  # This is much faster than `split_words`.
        return None
    return ROLES.get(find_role_word(name) or "")


def list_non_role_words(name: str) -> list[str]:
    """Return the words of `name` other than roles and fillers: none for `test_images`, and `tube` for `test_tube`."""
    return [word for word in split_words(name) if word not in ROLES and word not in FILLER_WORDS]


def normalize_split_name(text: str) -> str:
    """Return the split name for a directory name or a cell value."""
    return re.sub(r"\W", "_", text.lower())


def is_evaluation_split(name: str | None) -> bool:
    return infer_role(name) in ("validation", "test")


def list_evaluation_splits(names: Iterable[str]) -> list[str]:
    """Return the validation splits among `names`, followed by the test splits."""
    evaluation_names = [name for name in names if is_evaluation_split(name)]
    return sorted(evaluation_names, key=lambda name: (infer_role(name) == "test", name.lower() not in ROLES))


def find_training_split(names: Iterable[str]) -> str | None:
    """Return the training split among `names`, or the only split, or None if it is ambiguous."""
    names = list(names)
    training_names = [name for name in names if infer_role(name) == "train"]
    exact_matches = [name for word in ("train", "training") for name in training_names if name.lower() == word]
    candidates = exact_matches[:1] or training_names or names
    return candidates[0] if len(candidates) == 1 else None


def resolve_split(names: Iterable[str], requested: str | None, flag: str = "--split") -> str:
    """Return the `requested` split, or else the training split. An error message refers to the option `flag`."""
    names = [str(name) for name in names]
    if requested is not None and requested not in names:
        raise CoresetError(f"There is no split {requested!r}. Pass {flag} with one of: {format_list(names)}.")
    split = requested or find_training_split(names)
    if not split:
        raise CoresetError(f"Found {len(names)} splits: {format_list(names)}. Pass {flag} with one of them.")
    return split
