"""Find the directories that are splits. A name is not enough: `test_tube`, or `train` next to `bus`, is a class."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from hf_coreset.data import split_names
from hf_coreset.data.split_names import has_word, infer_role, is_evaluation_split, list_non_role_words, split_words
from hf_coreset.formatting import format_list, quote_arguments

UNLABELLED_WORDS = {"unlabeled", "unlabelled"}
SPLIT_LIKE_WORDS = {
    *(*UNLABELLED_WORDS, "extra", "holdout", "pred", "predict", "prediction", "inference", "submission", "public"),
    *("private", "gallery", "query", "fold", "split", "tr", "te", "ts", "va"),
}
PathParts = tuple[str, ...]
Siblings = dict[str, set[str]]  # Maps each subdirectory of one parent to the names of its subdirectories.


def build_directory_pattern(depth: int) -> str:
    """Return the --label-from-name pattern that captures the directory at `depth`."""
    return "^" + "[^/]+/" * depth + "([^/]+)/"


def has_negation(name: str, names: Iterable[str]) -> bool:
    """Return whether `names` includes a negation of `name`, such as `invalid` or `no_masks`. Both are then classes."""
    negation = re.compile(rf"(in|no|non|not|without)[\W_]?{re.escape(name)}", re.IGNORECASE)
    return any(map(negation.fullmatch, names))


class SplitDirectories:
    """The split directories among `image_directories` and their ancestors.

    `explicit_classes` are the class names that --label-from-name captures.
    """

    def __init__(self, image_directories: Iterable[PathParts], explicit_classes: Collection[str]) -> None:
        self.split_by_path: dict[PathParts, str] = {}
        self.ambiguity: str | None = None  # An error only if the classes are to come from the directories.
        self._image_directories = set(image_directories)
        self._explicit_classes = explicit_classes
        self._children: dict[PathParts, set[str]] = defaultdict(set)
        for parts in self._image_directories:
            for depth, name in enumerate(parts):
                self._children[parts[:depth]].add(name)
        self._walk_directory((), is_in_split=False)

    def _walk_directory(self, parent: PathParts, is_in_split: bool) -> None:
        siblings = {name: self._children[*parent, name] for name in sorted(self._children[parent])}
        splits = set(self._select_splits(parent, siblings, is_in_split))
        training_names = [name for name in splits if infer_role(name) == "train"]
        for name in splits:
            is_shard = name in training_names and _is_sharded_split(training_names, siblings)
            self.split_by_path[*parent, name] = "train" if is_shard else split_names.normalize_split_name(name)
        for name, children in siblings.items():
            if children:
                self._walk_directory((*parent, name), is_in_split or name in splits)

    def _select_splits(self, parent: PathParts, siblings: Siblings, is_in_split: bool) -> list[str]:
        """Return the names in `siblings` that are splits, and set `ambiguity` if one of them could be a class."""
        names = list(siblings)
        if not any(infer_role(name) or "unlabel" in name.lower() for name in names):
            return []
        role_names = [name for name in names if infer_role(name) and not list_non_role_words(name)]
        if len(names) == 1:
            is_wrapper = is_in_split or (parent and parent in self._image_directories)
            return [] if is_wrapper or split_words(names[0])[1:] else role_names
        if all(name in self._explicit_classes and not siblings[name] for name in names):
            return []
        if role_names == names or _has_only_splits(siblings):
            return names
        if is_in_split:
            return [name for name in names if _contains_sibling_classes(name, siblings)]
        certain_splits = [name for name in names if _is_certain_split(name, siblings)]
        certain_splits += [name for name in role_names if self._is_next_to_splits(parent, name)]
        candidates = [name for name in role_names if is_evaluation_split(name) or len(siblings[name]) > 1]
        resolved_names = {*certain_splits, *self._explicit_classes}
        ambiguous_names = [name for name in candidates if name not in resolved_names and not has_negation(name, names)]
        if not ambiguous_names:
            return certain_splits
        is_training = infer_role(ambiguous_names[0]) == "train"
        names_to_ignore = [name for name in names if name != ambiguous_names[0]] if is_training else ambiguous_names
        self.ambiguity = (
            f"{ambiguous_names[0]}/ could be a split or one of the classes {format_list(names)}. If it is a split, "
            f"pass --label-column folder, or {quote_arguments('--ignore', *names_to_ignore[:20])}. If it is a class, "
            f"pass {quote_arguments('--label-from-name', build_directory_pattern(len(parent)))}."
        )
        return names if is_training else certain_splits + ambiguous_names

    def _is_next_to_splits(self, parent: PathParts, name: str) -> bool:
        """Return whether the only sibling of `name` wraps a training split, as in `test/` next to `archive/train/`."""
        other_names = self._children[parent] - {name}
        wrapper = (*parent, other_names.pop())
        while not other_names and len(self._children[wrapper]) == 1:
            wrapper = (*wrapper, *self._children[wrapper])
        return not other_names and "train" in map(infer_role, self._children[wrapper])


def _has_only_splits(siblings: Siblings) -> bool:
    training_names = [name for name in siblings if infer_role(name) == "train"]
    evaluation_words = [list_non_role_words(name) for name in siblings if is_evaluation_split(name)]
    has_only_split_names = all(infer_role(name) or has_word(name, SPLIT_LIKE_WORDS) for name in siblings)
    # A pair differs only in its role, as seg_train and seg_test do.
    has_pair = any(list_non_role_words(name) in evaluation_words for name in training_names)
    if has_pair or (has_only_split_names and 0 < len(training_names) < len(siblings)):
        return True
    names_with_classes = [name for name in training_names if len(siblings[name]) > 1]
    return any(evaluation_words or _has_common_subdirectory(name, siblings) for name in names_with_classes)


def _is_certain_split(name: str, siblings: Siblings) -> bool:
    """Return whether `name` is a split although the other `siblings` are not."""
    is_unlabelled = bool(split_words(name)) and set(split_words(name)) <= UNLABELLED_WORDS
    if is_unlabelled or not is_evaluation_split(name):
        return is_unlabelled
    is_next_to_class_root = len(siblings) == 2 and any(len(siblings[other]) > 1 for other in siblings if other != name)
    has_same_classes = len(siblings[name]) > 1 and _has_common_subdirectory(name, siblings)
    return is_next_to_class_root or has_same_classes or _contains_sibling_classes(name, siblings)


def _has_common_subdirectory(name: str, siblings: Siblings) -> bool:
    return any(siblings[name] & siblings[other] for other in siblings if other != name)


def _contains_sibling_classes(name: str, siblings: Siblings) -> bool:
    """Return whether `name` is like `val/` with `val/cat/` and `val/dog/`, next to `cat/` and `dog/`."""
    return is_evaluation_split(name) and len(siblings[name] & siblings.keys()) > 1


def _is_sharded_split(training_names: list[str], siblings: Siblings) -> bool:
    """Return whether `training_names` are parts of one split, as train_1 and train_2 are.

    train and train_extra are separate splits, and so are train_small and train_large if they have class directories.
    """
    if len(training_names) < 2 or any(name.lower() in ("train", "training") for name in training_names):
        return False
    return len(set(map(split_words, training_names))) == 1 or not any(siblings[name] for name in training_names)
