"""Interpret names: directories such as `part_1` and `day2` that are not classes, and files such as `cat.12.jpg`."""

import re
from collections import Counter
from collections.abc import Collection

from hf_coreset.data.file_tree import get_file_name, get_stem
from hf_coreset.data.imagefolder.cell_values import to_nfc
from hf_coreset.data.split_names import CONTAINER_WORDS, ROLES, split_words
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import escape_surrogates, format_list

BATCH_WORDS = {*CONTAINER_WORDS, "batch", "part", "chunk", "shard", "folder", "upload", "export"}
# These say when, where or from whom images were acquired. They can also be classes, such as the days of an embryo or
# the subjects in face recognition.
ACQUISITION_WORDS = {
    *(*BATCH_WORDS, "fold", "set", "session", "day", "week", "month", "year", "date", "run", "round", "visit", "trip"),
    *("site", "location", "region", "source", "camera", "cam", "plate", "slide", "patient", "subject", "study"),
    *("case", "video", "clip", "sequence"),
}
DATE = re.compile(r"(19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d\b.*")
YEAR_OR_MONTH = re.compile(r"(19|20)\d\d([-_.]?[01]\d)?")
CLASS_THEN_NUMBER = re.compile(r"^(\D+?)[\W_]*\d+\)?\.\w+$")
# The words of the file names that cameras, phones and scripts generate.
GENERATED_NAME_WORDS = {
    *(*ACQUISITION_WORDS, *ROLES, "dsc", "dscn", "dscf", "dcim", "pxl", "gopr", "dji", "vid", "mvimg", "pano", "im"),
    *("photo", "pic", "picture", "screenshot", "frame", "scan", "file", "sample", "copy", "untitled", "download"),
    *("id", "left", "right", "tile", "patch", "aug", "of", "new", "cimg", "imgp", "pict", "sdc"),
}


def is_batch_series(names: Collection[str]) -> bool:
    """Return whether `names` are like part_1 and part_2, or like 2024-05-01 and 2024-05-02. These are never classes."""
    return _is_series(names, BATCH_WORDS) or all(map(DATE.fullmatch, names))


def is_acquisition_series(names: Collection[str]) -> bool:
    """Return whether `names` are like day1 and day2, or 2023 and 2024. These are classes only as a last resort."""
    return _is_series(names, ACQUISITION_WORDS) or is_batch_series(names) or all(map(YEAR_OR_MONTH.fullmatch, names))


def is_numbered_series(names: Collection[str]) -> bool:
    """Return whether `names` all contain a number and have the same words, as n01 and n02 do."""
    return len(set(map(split_words, names))) == 1 and all(re.search(r"\d", name) for name in names)


def _is_series(names: Collection[str], vocabulary: set[str]) -> bool:
    """Return whether `names` differ only in a number or a single letter, which follows a word in `vocabulary`."""
    stems = {tuple(word for word in split_words(name) if len(word) > 1) for name in names}
    return len(stems) == 1 and any(word in vocabulary for word in stems.pop()[-1:])


def extract_pattern_labels(images: list[str], pattern: str) -> dict[str, str]:
    """Return the label of each image that matches `pattern`: the group `label`, else the first group, else the match.

    `pattern` is tried on the file names, then the stems, then the paths. If it contains a slash, only on the paths.
    """
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise CoresetError(f"--label-from-name {pattern!r} is not a regular expression: {error}.") from None
    group: str | int = "label" if "label" in regex.groupindex else min(1, regex.groups)
    has_slash = "/" in re.sub(r"\[\^[^]]*\]", "", pattern)
    for get_text in (str,) if has_slash else (get_file_name, get_stem, str):
        matches = ((image, regex.search(to_nfc(get_text(image)))) for image in images)
        if labels := {image: escape_surrogates(match[group]) for image, match in matches if match and match[group]}:
            return labels
    raise CoresetError(
        f"--label-from-name {pattern!r} matches none of the file names, such as {format_list(images, 3)}. "
        "Capture the class in parentheses, as in '^(.+)_\\d+'."
    )


def infer_file_name_labels(images: list[str], training_images: list[str]) -> dict[str, str]:
    """Return the label of each image that is named by a class and a number.

    The result is empty unless 90% of `training_images` are named so, the classes repeat, and none is a generated name.
    """
    labels = {image: match[1] for image in images if (match := CLASS_THEN_NUMBER.match(to_nfc(get_file_name(image))))}
    class_sizes = Counter(labels[image] for image in training_images if image in labels)
    if class_sizes.total() < 0.9 * len(training_images) or not 2 <= len(class_sizes) <= class_sizes.total() / 2:
        return {}
    if any(all(word in GENERATED_NAME_WORDS or len(word) < 2 for word in split_words(name)) for name in class_sizes):
        return {}
    return {image: escape_surrogates(label) for image, label in labels.items() if label in class_sizes}
