"""Scores that are pushed without images, and `apply_scores`."""

from pathlib import Path

import datasets
import pytest

from hf_coreset import CoresetError, apply_scores, load_run, prune, push, select
from tests.support import factories
from tests.support.hub_factories import make_parquet_shards, make_repo_id
from tests.support.publishing import read_card, run_audit, run_card_snippet


def test_decisions_and_findings_appear_in_card_and_data(hub, leaky_run, repo_id):
    lines = ["file,action,label", "train/blue/08.png,relabel,red", "train/blue/11.png,drop,", "train/blue/14.png,keep,"]
    Path("decisions.csv").write_text("\n".join(lines))
    select(leaky_run, keep="clean")
    push(leaky_run, repo_id, decisions="decisions.csv", include_scored=True)
    for line in ("| Rows relabelled | 1 |", "| Rows kept or dropped by decision | 2 |", "| `leak` | 1 |"):
        assert line in read_card(hub, repo_id)
    pushed = datasets.load_dataset(repo_id, "scored")
    names = pushed["train"].features["label"].names
    assert [names[pushed["train"][0][column]] for column in ("original_label", "label")] == ["blue", "red"]

    push(leaky_run, repo_id, scores_only=True)
    for applied in (apply_scores("pets", repo_id), apply_scores("pets", leaky_run)):
        assert applied["train"].remove_columns(["in_coreset", "drop_reason"]).features == pushed["train"].features
        for split, rows in pushed.remove_columns("image").items():
            assert applied[split].select_columns(rows.column_names)[:] == rows[:]
        assert sum(group is not None for group in applied["test"]["copy_group"]) == 1


def test_published_scores_apply_only_to_the_scored_revision(hub, source_id, repo_id, quick):
    hub.repos[source_id].gated = True
    coreset = prune(source_id, keep=0.5, push_to_hub=repo_id, scores_only=True, **quick)["train"]
    assert "img" not in datasets.load_dataset(repo_id, split="train").column_names
    revised = factories.make_dataset(seed=9)
    hub.repos[source_id].add_commit(hub.repos[source_id].files | make_parquet_shards(revised, "train", 1))

    applied = apply_scores(source_id, repo_id).filter(bool, input_columns="in_coreset")
    assert list(applied["train"]["du"]) == list(coreset["du"])
    assert len(applied["test"]) == 18
    snippet_coreset = run_card_snippet(read_card(hub, repo_id))["coreset"]
    assert factories.get_image_bytes(snippet_coreset) == factories.get_image_bytes(coreset)
    assert len(apply_scores(factories.make_dataset(), repo_id)) == 60
    for mismatched in (revised, factories.replace_column(factories.make_dataset(), "label", [0, 2, 1] * 20)):
        with pytest.raises(CoresetError, match="not the dataset that was scored"):
            apply_scores(mismatched, repo_id)


@pytest.mark.parametrize("source_type", ["shuffled", "image files"])
def test_snippet_omits_selection_if_load_dataset_orders_rows_differently(source_type, hub, source_id, repo_id, quick):
    if source_type == "shuffled":
        dataset = datasets.load_dataset(source_id).shuffle(0)
    else:
        files = {
            f"{factories.CLASS_NAMES[row % 3]}/{'test_' * (row < 6)}{row}.png": factories.make_image_bytes(row, row)
            for row in range(24)
        }
        dataset = make_repo_id()
        hub.add_repo(dataset, files)
    run_audit(dataset, quick, output_dir="run")
    coreset = select("run", keep=0.5)["train"]
    push("run", repo_id, scores_only=True)
    assert "coreset" not in run_card_snippet(read_card(hub, repo_id))
    assert ("derived from" in read_card(hub, repo_id)) == (source_type == "shuffled")
    applied = apply_scores(dataset, repo_id)["train"].filter(bool, input_columns="in_coreset")
    assert list(applied["auto_priority"]) == list(coreset["auto_priority"])


def test_apply_scores_accepts_a_run_directory(run):
    assert list(apply_scores(factories.make_dataset(), "run")["du"]) == list(load_run(run)["train"]["du"])
    with pytest.raises(CoresetError, match="Expected a run"):
        apply_scores(factories.make_dataset(), "./elsewhere")
