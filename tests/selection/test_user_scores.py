"""`add_score`: the accepted values and names, and where the score appears."""

from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from hf_coreset import CoresetError, apply_scores, audit, load_run, score, select
from hf_coreset.runs.exports import find_intact_export
from hf_coreset.runs.store import load_run_state
from hf_coreset.runs.user_scores import check_score_name, parse_score_values
from hf_coreset.selection.user_scores import add_score
from tests.support import factories

NAN = float("nan")


def read_export(run, directory="coreset"):
    return pq.read_table(next(Path(run, directory, "data").glob("train-*"))).to_pydict()


@pytest.mark.parametrize(
    "make_values",
    [
        lambda: [1, None, -2.0],
        lambda: iter([True, NAN, np.float32(-2)]),
        lambda: [torch.tensor(1.0, requires_grad=True), None, torch.tensor(-2)],
        lambda: np.array([[1], [NAN], [-2]], np.float16),
        lambda: np.ma.masked_equal([1, 0, -2], 0),
        lambda: torch.tensor([1, NAN, -2], dtype=torch.bfloat16, requires_grad=True),
        lambda: pd.Series([1, None, -2], [7, 5, 9], "Int64"),
        lambda: pa.chunked_array([[1], [None, -2]]),
        lambda: datasets.Dataset.from_dict({"x": [-2, None, 1]}).select([2, 1, 0])["x"],
    ],
)
def test_values_are_accepted_in_common_containers(make_values):
    np.testing.assert_array_equal(parse_score_values(make_values(), 3), np.array([1, NAN, -2]), strict=True)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1, 2], "Expected 3 values.*found 2"),
        ([1, -np.inf, 3], "infinite at row 1"),
        ([1, "2", 3], "row 1 of values, found '2'"),
        (np.array(["1", "2", "3"]), "row 0 of values, found '1'"),
        ([1, [2, 3], 4], "row 1 of values"),
        (np.array([1j, 2, 3]), "real number"),
        (np.zeros((3, 2)), r"shape \(3, 2\)"),
        ({0: 1, 1: 2, 2: 3}, "found a dict"),
        ("123", "found a str"),
        ([None, NAN, None], "only None and NaN"),
        (pd.Series([3, 1, 2]).sort_values(), "sort_index"),
    ],
)
def test_invalid_values_are_rejected(values, message):
    with pytest.raises(CoresetError, match=message):
        parse_score_values(values, 3)


def test_reserved_and_unsafe_names_are_rejected(session_run):
    state = load_run_state(session_run).replace_user_score("mine", np.zeros(60))
    for name in ("du", "DU", "auto_priority", "img", "labels", "row", "decision", "in_coreset_a", "soft_label", "Mine"):
        with pytest.raises(CoresetError, match="conflicts with"):
            check_score_name(state, name)
    for name in ("", "../x", "=1+1", "<b>", "a b", "-x", "a\n", "a" * 65, 3):
        with pytest.raises(CoresetError, match="Expected a score name"):
            check_score_name(state, name)


def test_score_selects_rows_and_replacing_it_updates_coresets_and_exports(run):
    auto_mask = factories.read_score_table(run)["in_coreset"]
    values = [None, *(2.0**40 + row for row in range(1, 60))]  # These are equal in float32.
    add_score(run, "mine", values)
    assert find_intact_export(load_run_state(run), None) is None
    assert list(select(run, keep_rows=5, by="mine", name="top")["train"]["mine"]) == values[-5:]
    assert factories.read_score_table(run)["drop_reason_top"][:2] == ["unscored", "low_priority"]
    select(run, keep=0.5, export=True)
    assert factories.read_score_table(run)["in_coreset"] == auto_mask

    add_score(run, "mine", -np.arange(60))
    assert read_export(run, "coreset-top")["mine"] == [0, -1, -2, -3, -4]
    assert read_export(run)["mine"] == [-row for row in range(60) if auto_mask[row]]
    for splits in (load_run(run), apply_scores(factories.make_splits(), run)):
        assert list(splits["train"]["mine"]) == [-row for row in range(60)]
        assert set(splits["test"]["mine"]) == {None}

    stored_table = factories.read_score_table(run)
    with pytest.raises(CoresetError, match="do not fit the coreset 'top'"):
        add_score(run, "mine", [1] + [None] * 59)
    assert factories.read_score_table(run) == stored_table


def test_score_survives_audit_and_follows_its_images_through_extend(run):
    add_score(run, "mine", range(60))
    audit(run)
    changed = datasets.concatenate_datasets([factories.make_dataset(3, seed=5), factories.make_dataset().skip(6)])
    extended = score(changed, extend=run, output_dir="extended")
    assert list(extended["mine"]) == [None] * 3 + list(range(6, 60))
