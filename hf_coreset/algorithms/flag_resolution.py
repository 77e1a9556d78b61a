"""Update the audit's flags and the priorities for the user's decisions, so that each image keeps one eligible row."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hf_coreset.algorithms.flags import DROPPED_FIRST, Action, Flag


class _Member(NamedTuple):
    """A training row in a group of duplicates. It holds Python values, which are faster in a loop."""

    row: int
    audit_flag: int
    action: int
    label: int
    is_relabelled: bool

    @property
    def is_confirmed(self) -> bool:
        return self.is_relabelled or self.action == Action.KEEP


@dataclass
class FlagResolution:
    """The flags after decisions, and the rows that now represent their group of duplicates."""

    audit_flags: np.ndarray
    flags: np.ndarray
    originals_by_promoted_row: dict[int, int] = field(default_factory=dict)
    conflict_winners: list[int] = field(default_factory=list)

    def adjust_priorities(self, priorities: np.ndarray) -> np.ndarray:
        """Return `priorities` with a value for each row whose flag was cleared, which the audit never ranked.

        A promoted duplicate takes its original's rank. The row that remains of a conflict ranks first, because the user
        has just chosen it. Any other row, such as a corrected label error, gets a seeded random priority.
        """
        was_ranked = ~np.isin(self.audit_flags, DROPPED_FIRST)
        is_cleared = ~was_ranked & ~np.isin(self.flags, DROPPED_FIRST) & np.isfinite(priorities)
        if not is_cleared.any():
            return priorities
        values = np.random.default_rng(0).random(len(priorities), np.float32)
        for row, original in self.originals_by_promoted_row.items():
            if was_ranked[original] and np.isfinite(priorities[original]):
                values[row] = priorities[original]
        values[self.conflict_winners] = max(1, np.nanmax(priorities))
        return np.where(is_cleared, values, priorities)


def resolve_flags(
    audit_flags: np.ndarray, groups: np.ndarray, actions: np.ndarray, labels: np.ndarray, relabelled_mask: np.ndarray
) -> FlagResolution:
    """Return the flags after decisions. Every array has one entry per training row.

    Args:
        groups: The group of duplicates, or -1.
        actions: The `Action`.
        labels: An id of the row's classes after relabelling, or -1 if it is unlabelled.
    """
    resolution = FlagResolution(audit_flags, audit_flags.copy())
    resolution.flags[relabelled_mask & (audit_flags == Flag.WRONG_LABEL)] = Flag.NONE
    is_member = (groups >= 0) & (audit_flags != Flag.LEAK) & (audit_flags != Flag.BLANK)
    decided_groups = groups[is_member & (relabelled_mask | (actions != Action.NONE))]
    rows = np.flatnonzero(is_member & np.isin(groups, decided_groups))
    columns = [column[rows].tolist() for column in (audit_flags, actions, labels, relabelled_mask)]
    members_by_group = defaultdict(list)
    for group, member in zip(groups[rows].tolist(), map(_Member, rows.tolist(), *columns), strict=True):
        members_by_group[group].append(member)
    for members in members_by_group.values():
        members = [member for member in members if member.label >= 0] or members  # An unlabelled row has no scores.
        remaining = [member for member in members if member.action != Action.DROP]
        if remaining and any(member.audit_flag == Flag.CONFLICT for member in members):
            _resolve_conflict(resolution, remaining)
        elif remaining:
            _resolve_duplicates(resolution, members, remaining)
    return resolution


def _resolve_conflict(resolution: FlagResolution, remaining: list[_Member]) -> None:
    """End a conflict if the `remaining` rows agree on a label, or if those that the user kept or relabelled do."""
    labels = {member.label for member in [member for member in remaining if member.is_confirmed] or remaining}
    if len(labels) > 1:
        return
    agreeing = [member for member in remaining if member.label in labels]
    # A relabelled row was scored with its wrong label, so it is the last choice.
    winner = min(agreeing, key=lambda member: (member.action != Action.KEEP, member.is_relabelled))
    resolution.flags[[member.row for member in agreeing]] = Flag.COPY
    resolution.flags[winner.row] = Flag.NONE
    resolution.conflict_winners.append(winner.row)


def _resolve_duplicates(resolution: FlagResolution, members: list[_Member], remaining: list[_Member]) -> None:
    """Promote a duplicate if its original was dropped, or if the user corrected the duplicate's label instead."""
    originals = [member for member in members if member.audit_flag != Flag.COPY]
    duplicates = [member for member in remaining if member.audit_flag == Flag.COPY]
    if not originals or not duplicates:
        return
    original = min(originals, key=lambda member: member.action == Action.DROP)
    if original.action != Action.DROP:
        duplicates = [member for member in duplicates if member.is_relabelled and member.label != original.label]
        if original.is_confirmed or not duplicates:
            return
        resolution.flags[original.row] = Flag.CONFLICT
    promoted = min(duplicates, key=lambda member: (member.action != Action.KEEP, not member.is_relabelled))
    # The image and the label are the original's, so a finding about the original applies to the duplicate too.
    flag = Flag.WRONG_LABEL if original.is_relabelled else original.audit_flag
    resolution.flags[promoted.row] = Flag.NONE if promoted.is_relabelled and flag == Flag.WRONG_LABEL else flag
    resolution.originals_by_promoted_row[promoted.row] = original.row
