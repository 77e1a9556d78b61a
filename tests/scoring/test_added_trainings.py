"""`score --runs N` continues a run that has fewer trainings."""

import shutil
from pathlib import Path

import datasets
import pytest
from scipy.stats import spearmanr
from transformers import Trainer

from hf_coreset import CoresetError, add_score, load_dynamics, load_run, score, select
from tests.support import factories


@pytest.fixture
def trained_seeds(monkeypatch):
    seeds = []
    train = Trainer.train

    def record_seed(trainer, **options):
        seeds.append(trainer.args.seed)
        return train(trainer, **options)

    monkeypatch.setattr(Trainer, "train", record_seed)
    return seeds


def test_continued_run_equals_a_new_run_and_keeps_decisions(run, quick, trained_seeds, capsys):
    Path("decisions.csv").write_text("row,action\n3,drop\n4,keep\n")
    select(run, decisions="decisions.csv")
    add_score(run, "mine", range(60))
    old_table = factories.read_score_table(run)
    shutil.copytree(run, "runs/dataset")
    score(factories.make_splits(), runs=2, audit=False, **quick)
    assert trained_seeds == [1] and [path.name for path in Path("runs").iterdir()] == ["dataset"]
    confidences = [dynamics.read("probability").mean(axis=0) for dynamics in load_dynamics("runs/dataset")]
    correlation = max(0, spearmanr(*confidences).statistic)
    reliability = factories.read_manifest("runs/dataset")["reliability"]
    assert reliability["confidence"] == pytest.approx(2 * correlation / (1 + correlation), abs=2e-3)
    assert f"another seed: du {reliability['du']:.2f}, el2n" in capsys.readouterr().out

    score(factories.make_splits(), runs=2, output_dir="new", **quick)
    add_score("new", "mine", range(60))
    select("new", keep=0.5, decisions="decisions.csv")
    table = factories.read_score_table("runs/dataset")
    assert table == factories.read_score_table("new")
    assert table["du"] != old_table["du"] and table["in_coreset"] != old_table["in_coreset"]
    exported = datasets.load_dataset("runs/dataset/coreset", split="train")
    assert list(exported["du"]) == [du for du, is_kept in zip(table["du"], table["in_coreset"], strict=True) if is_kept]

    trained_seeds.clear()
    with pytest.raises(CoresetError, match="Pass --runs 2 or more"):
        score(factories.make_splits(), output_dir="new", **quick)
    Path("runs/dataset").rename("runs/dataset-2")
    shutil.copytree(run, "runs/dataset")
    score(factories.make_splits(), runs=2, **quick)
    assert trained_seeds == []


def test_interrupted_continuation_is_unfinished_until_it_is_abandoned(run, quick, no_training):
    old_table = factories.read_score_table(run)
    with pytest.raises(pytest.fail.Exception, match="Training began"):
        score(factories.make_splits(), runs=3, output_dir=run, **quick)
    with pytest.raises(CoresetError, match="has not finished"):
        load_run(run)
    score(factories.make_splits(), output_dir=run, **quick)
    assert factories.read_score_table(run) == old_table
    assert len(load_run(run)["train"]) == 60


def test_extended_run_is_not_continued(run, no_training):
    previous = shutil.copytree(run, "runs/dataset")
    with pytest.raises(pytest.fail.Exception, match="Training began"):
        score(factories.make_splits(), extend=previous, runs=2)
    assert factories.read_manifest(previous) == factories.read_manifest(run)
    assert factories.read_manifest("runs/dataset-2")["options"]["runs"] == 2
