"""After any decisions, an image that the user did not reject keeps an eligible row with the right label."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_coreset.algorithms.flag_resolution import resolve_flags
from hf_coreset.algorithms.flags import Action, Flag


def resolve_group(flags, labels, decisions):
    """Resolve one group. Each of `decisions` is "", "keep", "drop", a new label, or such as "keep 2"."""
    words = [decision.split() for decision in decisions.split(",")]
    actions = [next((Action[word.upper()] for word in row if word.isalpha()), Action.NONE) for row in words]
    new_labels = np.array([next((int(word) for word in row if word.isdigit()), -1) for row in words])
    codes = np.array([Flag[name.upper()] for name in flags.split()], np.int8)
    labels = np.where(new_labels >= 0, new_labels, labels)
    return resolve_flags(codes, np.zeros(len(codes), int), np.array(actions), labels, new_labels >= 0)


@pytest.mark.parametrize(
    ("flags", "labels", "decisions", "expected"),
    [
        ("none copy copy", [0, 0, 0], "drop,,", "none none copy"),
        ("none copy copy", [0, 0, 0], "drop,drop,", "none copy none"),
        ("none copy copy", [0, 0, 0], "drop,,keep", "none copy none"),
        ("none copy copy", [0, -1, 0], "drop,,", "none copy none"),
        ("none copy", [-1, -1], "drop,", "none none"),
        ("none copy", [0, 0], ",keep", "none copy"),
        ("none copy", [0, 0], "1,", "none copy"),
        ("none copy", [0, 0], ",1", "conflict none"),
        ("none copy", [0, 0], "1,1", "none copy"),
        ("none copy", [0, 0], "drop 1,", "none wrong_label"),
        ("wrong_label copy", [0, 0], "drop,", "wrong_label wrong_label"),
        ("wrong_label copy", [0, 0], "drop,1", "wrong_label none"),
        ("outlier copy", [0, 0], "drop,", "outlier outlier"),
        ("leak leak", [0, 0], "drop,", "leak leak"),
        ("conflict conflict", [0, 1], "drop,", "conflict none"),
        ("conflict conflict", [0, 1], "1,", "copy none"),
        ("conflict conflict", [0, 1], "keep 1,", "none copy"),
        ("conflict conflict", [0, 1], "2,", "none conflict"),
        ("conflict conflict", [0, 1], "keep,keep", "conflict conflict"),
        ("conflict conflict conflict", [0, 1, 2], "drop,,", "conflict conflict conflict"),
        ("conflict conflict conflict", [-1, 0, 1], ",drop,", "conflict conflict none"),
    ],
)
def test_flags_after_decisions(flags, labels, decisions, expected):
    assert [Flag(code).name.lower() for code in resolve_group(flags, labels, decisions).flags] == expected.split()


def test_promoted_duplicate_takes_priority_of_original_and_conflict_winner_ranks_first():
    promotion = resolve_group("none copy copy", [0, 0, 0], "drop,,")
    assert promotion.adjust_priorities(np.array([0.25, 0, 0])).tolist() == [0.25, 0.25, 0]
    conflict = resolve_group("conflict conflict", [0, 1], "drop,")
    assert conflict.adjust_priorities(np.zeros(2)).tolist() == [0, 1]


@given(st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=2, max_size=5))
def test_dropping_leaves_exactly_one_eligible_row_if_the_rest_agree(rows):
    labels = [label for label, _ in rows]
    flags = "conflict " * len(rows) if len(set(labels)) > 1 else "none" + " copy" * (len(rows) - 1)
    resolution = resolve_group(flags, labels, ",".join("drop" * is_dropped for _, is_dropped in rows))
    remaining = [row for row, (_, is_dropped) in enumerate(rows) if not is_dropped]
    eligible_count = (resolution.flags[remaining] == Flag.NONE).sum()
    assert eligible_count == (len({labels[row] for row in remaining}) == 1)
