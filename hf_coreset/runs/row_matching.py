"""Match the rows of a changed dataset to those of a previous run, in linear time."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np


class RowIdentity(NamedTuple):
    image_hash: bytes
    path: str
    file_name: str
    label: str  # The source's.
    new_label: str  # After the run's decisions.


# Rows with identical images are told apart by these fields, the strongest evidence first.
MATCH_FIELDS = (("path", "label"), ("path",), ("file_name", "label"), ("label",), ("new_label",), ("file_name",), ())


def match_identities(
    previous_rows: Sequence[RowIdentity], rows: Sequence[RowIdentity], was_dropped: np.ndarray
) -> np.ndarray:
    """Return the index in `previous_rows` of each of `rows`, one to one, or -1 for an added row.

    If fewer indistinguishable duplicates remain than there were, those in `was_dropped` count as the deleted ones.
    """
    matches = np.full(len(rows), -1)
    is_unmatched = np.ones(len(previous_rows), bool)
    for fields in MATCH_FIELDS:
        previous_groups = _group_rows(previous_rows, is_unmatched, fields)
        for key, group in _group_rows(rows, matches < 0, fields).items():
            candidates = previous_groups.get(key, [])
            if len(candidates) > len(group):
                candidates = sorted(sorted(candidates, key=was_dropped.item)[: len(group)])
            for row, previous_row in zip(group, candidates, strict=False):
                matches[row] = previous_row
                is_unmatched[previous_row] = False
    return matches


def find_previous_duplicates(
    previous_rows: Sequence[RowIdentity], rows: Sequence[RowIdentity], matches: np.ndarray
) -> np.ndarray:
    """Return `matches`, where an added row has a previous row with the same image, preferably of the same label."""
    duplicates = matches.copy()
    for fields in (("label",), ()):
        previous_groups = _group_rows(previous_rows, np.ones(len(previous_rows), bool), fields)
        for key, group in _group_rows(rows, duplicates < 0, fields).items():
            duplicates[group] = previous_groups.get(key, [-1])[0]
    return duplicates


def _group_rows(rows: Sequence[RowIdentity], mask: np.ndarray, fields: Sequence[str]) -> dict[Hashable, list[int]]:
    get_key = attrgetter("image_hash", *fields)
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for row in np.flatnonzero(mask).tolist():
        groups[get_key(rows[row])].append(row)
    return groups
