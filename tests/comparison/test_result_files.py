"""`results.csv` and `curve.png`. The target is a linear probe wherever that suffices, because it trains fastest."""

import csv
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from hf_coreset import compare, score, select
from hf_coreset.comparison import result_files
from hf_coreset.comparison.curves import draw_run_curves
from hf_coreset.runs.store import RunStore, load_run_state
from hf_coreset.selection.user_scores import add_score
from hf_coreset.training import executor
from tests.comparison.test_records import copy_stored_run
from tests.support import factories

VALUES = np.random.default_rng(0).random(60)


def read_results(run):
    with (run / "results.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def list_points(run):
    return sorted((row["subset"], float(row["keep"]), int(row["seed"])) for row in read_results(run))


def read_panels(run):
    """Return the title of each panel of the figure, and the (x, y) points of its curves by label."""
    panels = []
    for axes in draw_run_curves(load_run_state(run), None).axes:
        labels = [text.get_text() for text in axes.get_legend().get_texts() if text.get_text() != "all rows"]
        curves = [container[0].get_xydata().astype(float) for container in axes.containers]
        panels.append((" ".join(axes.get_title("left").split()), dict(zip(labels, curves, strict=True))))
    return panels


def test_results_accumulate_over_fractions_scores_and_seeds(run):
    add_score(run, "mine", VALUES)
    results = compare(run, keep=[0.2, 0.5], by=["du,aum", "mine"], seeds=2, probe=True)["results"]
    subsets = ["top by du", "top by aum", "top by mine", "random"]
    assert [result["subset"] for result in results] == ["full", *subsets, *subsets]
    compare(run, keep=[0.5, 0.8], by="mine", seed=2, seeds=1, probe=True)
    expected = [(subset, keep, seed) for subset in subsets for keep in (0.2, 0.5) for seed in (0, 1)]
    expected += [(subset, keep, 2) for subset in subsets[2:] for keep in (0.5, 0.8)]
    assert list_points(run) == sorted([*expected, *(("full", 1, seed) for seed in range(3))])

    rows = read_results(run)
    assert len({row["setup"] for row in rows}) == 1 and Image.open(run / "curve.png").format == "PNG"
    accuracies = [float(row["accuracy"]) for row in rows if (row["subset"], row["keep"]) == ("random", "0.5")]
    assert accuracies[:2] == results[-1]["metrics"]["accuracy"]["values"]
    ((_, curves),) = read_panels(run)
    assert list(curves) == ["top by du", "top by aum (easiest)", "top by mine", "random"]
    assert curves["random"][:, 0].tolist() == [20, 50, 80]
    assert curves["random"][1, 1] == pytest.approx(100 * np.mean(accuracies))


def test_other_targets_budgets_and_test_rows_get_separate_panels(run):
    compare(run, keep=0.5, seeds=1, epochs=1)
    compare(run, keep=0.5, seeds=1, epochs=1, budget="steps")
    compare(run, keep=0.5, seeds=1, probe=True)
    compare(run, keep="auto", seeds=1, probe=True, tolerance=100)
    rows = read_results(run)
    setups = {row["setup"]: (row["probe"], row["budget"], row["tested_on"]) for row in rows}
    assert list(setups.values()) == [
        ("False", "epochs", "18 test rows"),
        ("False", "steps", "18 test rows"),
        ("True", "", "18 test rows"),
        ("True", "", "9 test rows"),
    ]
    assert [row["steps"] for row in rows if row["subset"] == "auto"][:2] == ["2", "4"]
    assert len({title for title, _ in read_panels(run)}) == 4


def test_changed_scores_and_decisions_outdate_their_results(run):
    add_score(run, "mine", VALUES)
    options = {"keep": 0.5, "seeds": 1, "probe": True}
    compare(run, by=["du", "mine"], **options)
    add_score(run, "mine", -VALUES)
    assert list(read_panels(run)[0][1]) == ["top by du", "random"]
    compare(run, by="mine", **options)
    assert [subset for subset, _, _ in list_points(run)] == ["full", "random", "top by du", "top by mine"]

    Path("decisions.csv").write_text("row,action,label\n0,relabel,blue\n")
    select(run, decisions="decisions.csv")
    result_files.write_result_files(load_run_state(run))
    assert not (run / "results.csv").exists() and draw_run_curves(load_run_state(run), None) is None
    compare(run, by="du", **options)
    assert [subset for subset, _, _ in list_points(run)] == ["full", "random", "top by du"]


def test_recorded_coreset_of_another_rule_is_a_separate_curve(run):
    mask = pa.array(np.arange(60) < 30)
    RunStore(run).update_state(lambda state: state.replace_columns({"in_coreset": mask}))
    assert compare(run, seeds=1, probe=True)["results"][1]["subset"] == "auto, as recorded"
    compare(run, keep=0.5, seeds=1, probe=True)
    assert [subset for subset, _, _ in list_points(run)] == ["auto", "auto, as recorded", "full", "random"]


def test_rules_with_other_options_or_candidates_are_separate_curves(run):
    add_score(run, "partial", np.where(np.arange(60) < 40, VALUES, np.nan))
    options = {"keep": 0.5, "strategy": "window", "seeds": 1, "probe": True}
    compare(run, by=["du", "partial"], **options)
    compare(run, by="du", skip_hardest=0.4, **options)
    ((_, curves),) = read_panels(run)
    assert {" ".join(label.split()): round(points[0, 0]) for label, points in curves.items()} == {
        "window by du": 50,
        "window by du (--skip-hardest 0.4)": 50,
        "window by partial": 33,
        "random": 50,
        "random, of rows with partial": 33,
    }


def test_column_name_stays_text(quick):
    name = r"=$\frac{$,1"
    splits = factories.make_splits(row_count=18)
    splits["train"] = splits["train"].add_column(name, VALUES[:18])
    score(splits, output_dir="run", **quick)
    compare("run", keep=0.5, by=name, seeds=1, probe=True)
    assert read_results(Path("run"))[1]["by"] == f"'{name}"


def test_probe_is_fitted_once_per_subset_whatever_the_runs_epochs(run, monkeypatch, no_training):
    comparison = compare(run, keep=0.2, seeds=3, probe=True)
    assert len(comparison["cells"]) == 1 + 1 + 3 and comparison["results"][1]["payback"] is None
    manifest = factories.read_manifest(run)
    manifest["options"] |= {"epochs": 1, "batch_size": 4}
    (run / "run.json").write_text(json.dumps(manifest))
    monkeypatch.setattr(executor, "run_training", None)
    assert compare(run, keep=0.2, seeds=3, probe=True)["results"] == comparison["results"]


@pytest.mark.parametrize("format_version", [1, 2])
def test_verdict_of_an_earlier_release_is_plotted(format_version, tmp_path):
    run, stored = copy_stored_run(format_version, tmp_path)
    coreset = stored["results"][1]
    ((_, curves),) = read_panels(run)
    assert curves[coreset["subset"]][0, 1] == pytest.approx(100 * coreset["metrics"]["accuracy"]["mean"])
