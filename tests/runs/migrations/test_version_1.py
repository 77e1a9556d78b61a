"""Runs of format version 1 open completely. tests/formats/1 was written by that release."""

import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest

from hf_coreset import (
    CoresetError,
    CoresetWarning,
    audit,
    export,
    load_dynamics,
    load_run,
    prune,
    push,
    report,
    score,
    select,
)
from tests.support import factories

OPTIONS = {"model": "model", "image_size": 16, "epochs": 3, "batch_size": 9, "learning_rate": 0.01}


@pytest.fixture(autouse=True)
def copy_stored_runs(tmp_path):
    shutil.copytree(factories.ROOT / "tests" / "formats" / "1", tmp_path, dirs_exist_ok=True)
    for path in [*tmp_path.glob("*/run.json"), *tmp_path.glob("*/compare.json")]:
        path.write_text(path.read_text().replace("FIXTURES", str(tmp_path)))


def test_reading_a_run_changes_nothing():
    before = {path: path.read_bytes() for path in Path("finished").rglob("*") if path.is_file()}
    train, table = load_run("finished")["train"], factories.read_score_table("finished")
    assert all(list(train[name]) == table[name] for name in ("du", "grand", "in_coreset", "in_coreset_tiny"))
    assert before == {path: path.read_bytes() for path in Path("finished").rglob("*") if path.is_file()}


def test_migration_preserves_scores_and_coreset_rows():
    before = factories.read_score_table("finished")
    report("finished")
    select("finished", keep=0.5, name="new")
    assert (
        factories.read_manifest("finished")["format_version"] == 3
        and factories.read_score_table("finished").items() >= before.items()
    )
    assert len(list(export("finished", "out", name="tiny").glob("train/*/*"))) == 4


def test_push_migrates_the_run(hub, repo_id):
    push("finished", repo_id, scores_only=True)
    assert factories.read_manifest("finished")["source"]["splits"]


def test_unedited_files_are_replaced_and_edited_files_are_preserved():
    Path("finished/dropped.txt").write_text("mine")
    select("finished", keep=1 / 3)
    report("finished")
    assert [path.name for path in Path("finished").glob("*.2.*")] == ["dropped.2.txt"]
    assert Path("finished/dropped.txt").read_text() == "mine"
    assert len(datasets.load_dataset("finished/coreset", split="train")) == 6


def test_annotated_suspects_file_is_preserved():
    path = Path("finished/suspects.csv")
    path.write_text(annotated := path.read_text().replace("confidence", "confidence,checked"))
    report("finished")
    assert path.read_text() == annotated


def test_run_of_in_memory_dataset_opens():
    confidence = factories.read_score_table("in-memory")["confidence"]
    assert len(select("in-memory", keep=0.5)["train"]) == 6 and report("in-memory").exists()
    np.testing.assert_allclose(load_dynamics("in-memory")[0].read("probability").mean(0), confidence, rtol=1e-6)


def test_run_of_misread_directory_opens_with_warning():
    """Version 1 ignored split lists, which now divide these rows into two splits."""
    files = sorted(path.relative_to("pets").as_posix() for path in Path("pets/train").rglob("*.png"))
    shutil.rmtree("pets/test")
    for directory in Path("pets/train").iterdir():
        directory.rename(Path("pets", directory.name))
    for name, listed in (("train", files[::2]), ("test", files[1::2])):
        Path("pets", f"{name}.txt").write_text("".join(f"{file.removeprefix('train/')}\n" for file in listed))
    for _ in range(2):
        with pytest.warns(CoresetWarning, match="misread"):
            assert len(select("finished", keep=1 / 3)["train"]) == 6


def test_renamed_class_is_rejected():
    for split in ("train", "test"):
        Path("pets", split, "red").rename(Path("pets", split, "rose"))
    with pytest.raises(CoresetError, match="not the dataset that was scored"):
        select("finished")


def test_interrupted_run_finishes_with_scores_of_uninterrupted_run(capsys):
    scored = score("pets", output_dir="interrupted", **OPTIONS)["train"]
    assert "Continuing from" in capsys.readouterr().out
    for name in ("du", "el2n", "grand"):
        np.testing.assert_allclose(scored[name], factories.read_score_table("finished")[name], rtol=1e-3, atol=1e-5)


def test_finished_run_is_reused_audited_and_extended(monkeypatch):
    before = factories.read_score_table("finished")
    with monkeypatch.context() as patch:
        patch.setattr("transformers.Trainer.train", None)
        assert list(score("pets", output_dir="finished", **OPTIONS)["train"]["du"]) == before["du"]
        assert "audit_flag" in audit("in-memory", feature_model="model")["train"].features
    assert factories.read_score_table("finished")["in_coreset"] == before["in_coreset"]
    assert len(prune("pets", extend="finished", output_dir="new")["train"]) == 9
