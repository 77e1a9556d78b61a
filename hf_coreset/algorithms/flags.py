"""Integer codes for a row's audit finding and for the user's decision. Member names, in lower case, are stored."""

from enum import IntEnum


class Flag(IntEnum):
    """The values of the `audit_flag` column, in the order in which `auto` drops rows."""

    NONE = 0
    BLANK = 1
    LEAK = 2
    COPY = 3  # A duplicate.
    CONFLICT = 4
    WRONG_LABEL = 5  # A label error.
    OUTLIER = 6  # Reported, but not a reason to drop the row.


DROPPED_FIRST = (Flag.BLANK, Flag.LEAK, Flag.COPY, Flag.CONFLICT, Flag.WRONG_LABEL)


class Action(IntEnum):
    """The values of the `decision` column."""

    NONE = 0
    KEEP = 1
    DROP = 2
