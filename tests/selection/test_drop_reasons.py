"""The `drop_reason` column, as stored by a selection and as derived for runs of earlier releases."""

import shutil
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from hf_coreset import apply_scores, select
from hf_coreset.runs.score_table import ScoreTable
from hf_coreset.runs.store import RunStore, load_run_state
from hf_coreset.selection.drop_reasons import compute_drop_reasons
from tests.support import factories
from tests.support.decisions import write_decisions_file
from tests.support.runs import set_flags

FLAGS = {0: "blank", 1: "leak", 2: "copy", 3: "wrong_label", 4: "outlier", 5: "leak", 6: "wrong_label"}


def remove_stored_reasons(state):
    names = [name for name in state.table.arrow.column_names if name.startswith("drop_reason")]
    return replace(state, table=ScoreTable(state.table.arrow.drop_columns(names), state.classes))


@pytest.mark.parametrize(
    ("options", "uses_flags"),
    [
        ({"keep": 0.1}, True),
        ({"keep": "clean", "strategy": "top"}, True),
        ({"keep": 0.1, "strategy": "top"}, False),
        ({"keep": 0.1, "strategy": "random"}, False),
    ],
)
def test_flag_is_the_reason_only_if_the_selection_used_it(run, options, uses_flags):
    def remove_scores_of_row_7(state):
        is_row_7 = np.arange(60) == 7
        return state.replace_columns(
            {name: pa.array(values, mask=is_row_7) for name, values in state.table.scores.items()}
        )

    set_flags(run, FLAGS)
    RunStore(run).update_state(remove_scores_of_row_7)
    decisions = write_decisions_file("5,drop,", "6,keep,", "8,drop,", header="row,action,label")
    select(run, name="small", decisions=decisions, export=False, **options)

    expected = {5: "decision", 7: "unscored", 8: "decision"} | {row: FLAGS[row] for row in range(4) if uses_flags}
    table = factories.read_score_table(run)
    expected = [None if table["in_coreset_small"][row] else expected.get(row, "low_priority") for row in range(60)]
    state = load_run_state(run)
    assert table["drop_reason_small"] == expected
    assert compute_drop_reasons(state, "small").to_pylist() == expected
    assert compute_drop_reasons(remove_stored_reasons(state), "small").to_pylist() == expected


def test_flag_of_a_later_audit_is_not_a_reason(run):
    set_flags(run, {})
    select(run, keep=0.5, export=False)
    mask = load_run_state(run).get_coreset_mask(None)
    set_flags(run, {mask.argmax(): "leak", mask.argmin(): "leak"})
    state = load_run_state(run)
    for candidate in (state, remove_stored_reasons(state)):
        assert set(compute_drop_reasons(candidate, None).to_pylist()) == {None, "low_priority"}


@pytest.mark.parametrize("version", ["1", "2"])
def test_run_of_an_earlier_format_has_reasons(version):
    shutil.copytree(factories.ROOT / "tests" / "formats" / version / "finished", "finished")
    reasons = compute_drop_reasons(load_run_state("finished"), None).to_pylist()
    assert [reason is None for reason in reasons] == factories.read_score_table("finished")["in_coreset"]
    assert "low_priority" in reasons


def test_applied_scores_have_reasons_and_decisions(run):
    applied = apply_scores(factories.make_splits(), run)
    assert list(applied["train"]["drop_reason"]) == factories.read_score_table(run)["drop_reason"]
    assert set(applied["test"]["drop_reason"]) == set(applied["train"]["decision"]) == {None}
