"""`score`, `select` and `prune`, and the run directory that they share."""

import copy
import json
import signal
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch

from hf_coreset import CoresetError, audit, load_dynamics, prune, report, score, select
from hf_coreset.training import jobs
from tests.support import factories, oracle

SCORES = ["du", "el2n", "grand", "confidence", "variability", "forgetting", "aum", "dual"]
DROPPED_FLAGS = ("blank", "leak", "copy", "conflict", "wrong_label")


def test_pipeline_scores_match_reference_formulas(quick, monkeypatch):
    data = factories.make_dataset(41)
    recorders = []
    build_trainer = jobs.build_trainer
    pixels = [torch.tensor(np.array(image)) for image in data["img"]]

    def build_recorded_trainer(*args, **kwargs):
        trainer = build_trainer(*args, **kwargs)
        initial_model = copy.deepcopy(trainer.model)
        recorders.append((oracle.ReferenceRecorder(trainer.model, pixels, data["label"], "inputs"), initial_model))
        trainer.add_callback(recorders[-1][0])
        return trainer

    monkeypatch.setattr(jobs, "build_trainer", build_recorded_trainer)
    scored = score(data, **quick | {"epochs": 5, "runs": 2, "window": 3, "score_epoch": 2, "augmentation": "none"})
    runs = [
        recorder.compute_history_scores(3) | recorder.compute_snapshot_scores(initial_model, 2)
        for recorder, initial_model in recorders
    ]
    assert not np.allclose(runs[0]["du"], runs[1]["du"])
    oracle.assert_scores(scored, {name: np.mean([scores[name] for scores in runs], axis=0) for name in SCORES})
    assert [dynamics.read("probability").shape for dynamics in load_dynamics("runs/dataset")] == [(5, 41)] * 2


def test_coreset_preserves_columns_class_names_bytes_and_other_splits(run):
    source = factories.make_splits()
    coreset = datasets.load_dataset(str(run / "coreset"))
    kept = np.flatnonzero(factories.read_score_table(run)["in_coreset"])
    assert coreset["train"].features == {
        **source["train"].features,
        **dict.fromkeys([*SCORES, "auto_priority", "label_quality"], datasets.Value("float32")),
        "copy_group": datasets.Value("int64"),
        "audit_flag": datasets.Value("string"),
        "suggested_label": source["train"].features["label"],
        "soft_label": datasets.List(datasets.Value("float32")),
    }
    assert len(kept) == 30 and factories.get_image_bytes(coreset["train"]) == factories.get_image_bytes(
        source["train"].select(kept)
    )
    assert factories.get_image_bytes(coreset["test"]) == factories.get_image_bytes(source["test"]) and set(
        coreset["test"]["du"]
    ) == {None}
    assert factories.read_manifest(run)["options"].items() >= {"window": 2, "score_epoch": 3}.items()


def test_select_replaces_coreset_of_same_name_only(run):
    def count_rows(directory):
        return len(datasets.load_dataset(str(run / directory), split="train"))

    assert count_rows("coreset") == 30
    select(run, keep=0.2)
    select(run, keep=0.1, name="tiny", by="el2n")
    assert (
        count_rows("coreset"),
        count_rows("coreset-tiny"),
        sum(factories.read_score_table(run)["in_coreset_tiny"]),
    ) == (12, 6, 6)
    select(run, keep=0.3, export=False)
    assert not (run / "coreset").exists() and sum(factories.read_score_table(run)["in_coreset"]) == 18


def test_sigkill_during_export_preserves_previous_coreset(run):
    arguments = ["hf_coreset.data.parquet_writer:_build_row_groups", 2, "select", run, "--keep", 0.2]
    assert (
        factories.run_python(factories.SCRIPTS_DIRECTORY / "killed.py", *arguments, check=False).returncode
        == -signal.SIGKILL
    )
    assert (
        len(datasets.load_dataset(str(run / "coreset"), split="train"))
        == sum(factories.read_score_table(run)["in_coreset"])
        == 30
    )
    assert len(select(run, keep=0.2)["train"]) == 12 and not list(run.rglob(".new-*"))


def test_run_is_reused_only_for_same_data_and_options(run, quick, no_training):
    before = factories.read_score_table(run)
    assert list(score(factories.make_splits(), output_dir=run, **quick)["train"]["du"]) == before["du"]
    for data, changes, pattern in (
        (factories.make_splits(), {"epochs": 4}, "--epochs was 3, now 4"),
        (factories.make_splits(seed=5), {}, "data differs"),
    ):
        with pytest.raises(CoresetError, match=pattern):
            score(data, output_dir=run, **quick | changes)
    assert factories.read_score_table(run) == before
    with pytest.raises(CoresetError, match="would replace"):
        score(factories.make_splits(), output_dir=factories.write_images("mine", "coreset/1.png"), **quick)


def test_default_run_directories_are_named_after_dataset_and_numbered(quick):
    for seed in (0, 1, 0):
        score(factories.write_class_directories("pets"), seed=seed, scores="el2n", **quick | {"epochs": 1})
    assert sorted(path.name for path in Path("runs").iterdir()) == ["pets", "pets-2"]


def test_image_directory_gets_file_lists_and_may_move_but_not_change(quick, tmp_path):
    directory = factories.write_class_directories("pets")
    files = {path.relative_to(directory).as_posix() for path in directory.rglob("*.png")}
    with pytest.raises(CoresetError, match="outside"):
        score(directory, output_dir="pets/run", **quick)
    prune(directory, keep=0.25, output_dir="run", **quick)
    assert str(tmp_path).encode() not in b"".join(path.read_bytes() for path in Path("run/coreset/data").iterdir())
    directory.rename("moved")
    with pytest.raises(CoresetError, match="--source"):
        select("run", keep=0.5)
    coreset = select("run", keep=0.5, source="moved")["train"]
    kept, dropped = (Path(f"run/{name}.txt").read_text().splitlines() for name in ("kept", "dropped"))
    assert {*kept, *dropped} == files and len(kept) == len(coreset) == 18
    exported = datasets.load_dataset("run/coreset", split="train")
    assert factories.get_image_bytes(exported, "image") == [Path("moved", name).read_bytes() for name in kept]
    Path("moved", kept[0]).write_bytes(factories.make_image_bytes(0, 99))
    with pytest.raises(CoresetError, match="images or labels differ"):
        report("run", source="moved")


def test_source_columns_are_unchanged_and_label_column_is_stored(quick):
    categories = ["b", "a", None, "rare", *["a", "b"] * 14]
    data = factories.make_dataset(32).add_column("kind", categories).add_column("confidence", np.arange(32.0))
    scored = score(data, label_column="kind", column_prefix="new_", **quick)
    assert scored.select_columns(data.column_names).to_dict() == data.to_dict()
    assert [row for row, du in enumerate(scored["new_du"]) if du is None] == [2]
    assert set(select(scored, keep=0.1)["kind"]) == {"a", "b", "rare"}


def test_max_rows_samples_every_class(quick):
    scored = score(factories.make_dataset().select(np.argsort(np.arange(60) % 3)), max_rows=15, **quick)
    sampled = scored.filter(lambda du: du is not None, input_columns="du")
    assert np.bincount(sampled["label"]).tolist() == [5, 5, 5] and len(select(scored, keep=0.4)) == 6


def test_probe_ranks_label_error_lowest(quick):
    labels = [1, *(row % 3 for row in range(1, 150))]
    scored = score(
        factories.replace_column(factories.make_dataset(150), "label", labels), probe=True, **quick | {"epochs": 30}
    )
    assert np.argmin(scored["confidence"]) == 0 and None not in list(scored["grand"])


def test_newer_format_version_and_missing_run_are_rejected(run):
    (run / "run.json").write_text(json.dumps(factories.read_manifest(run) | {"format_version": 99}))
    for directory, pattern in ((run, "Upgrade"), ("nowhere", "no run.json")):
        with pytest.raises(CoresetError, match=pattern):
            select(directory, keep=0.5)


def make_splits_with_findings():
    """Row 1 duplicates row 4, row 2 duplicates a test row, and row 3 has row 7's image with another label."""
    splits = factories.make_splits()
    files = factories.get_image_bytes(splits["train"])
    files[1:4] = [files[4], factories.get_image_bytes(splits["test"])[2], files[7]]
    splits["train"] = factories.replace_images(splits["train"], files)
    return splits


def test_prune_excludes_flagged_rows(quick, capsys):
    prune(make_splits_with_findings(), keep=0.8, output_dir="run", **quick)
    table = factories.read_score_table("run")
    assert sorted([table["audit_flag"][1] or "", table["audit_flag"][4] or ""]) == ["", "copy"]
    assert [table["audit_flag"][row] for row in (2, 3, 7)] == ["leak", "conflict", "conflict"]
    assert not any(
        kept for kept, flag in zip(table["in_coreset"], table["audit_flag"], strict=True) if flag in DROPPED_FLAGS
    )
    assert datasets.load_dataset("run/coreset", split="test")["copy_group"][2] == table["copy_group"][2] is not None
    assert "1 duplicate, 1 leak, 2 conflicts" in capsys.readouterr().out
    assert len(select("run", keep="clean")["train"]) == 60 - sum(flag in DROPPED_FLAGS for flag in table["audit_flag"])


def test_audit_needs_no_training_and_no_labels(model, no_training):
    audited = audit(
        make_splits_with_findings().remove_columns("label"), feature_model=model, feature_size=16, output_dir="run"
    )
    flags = list(audited["train"]["audit_flag"])
    assert (flags[2], flags.count("copy")) == ("leak", 2) and set(audited["train"]["label_quality"]) == {None}
    assert len(select("run", keep="clean")["train"]) == len(select(audited, keep="clean")["train"]) == 57
    assert report("run").exists()


def test_audit_is_added_to_existing_run(quick, model):
    prune(make_splits_with_findings(), keep=0.5, audit=False, output_dir="run", **quick)
    before = factories.read_score_table("run")
    assert "audit_flag" not in before
    assert audit("run", feature_model=model, feature_size=16)["train"]["audit_flag"][2] == "leak"
    assert factories.read_score_table("run").items() >= before.items()


def test_score_after_audit_reuses_features(quick, model, monkeypatch):
    audit(make_splits_with_findings(), feature_model=model, feature_size=16, output_dir="run", cache_gb=0)
    monkeypatch.setattr("hf_coreset.images.backbone.Backbone.__call__", None)
    scored = score(make_splits_with_findings(), output_dir="run", **quick)["train"]
    assert scored["audit_flag"][2] == "leak" and None not in list(scored["du"])


def test_run_stores_group_column_and_backbone(quick, model):
    data = factories.make_dataset(18).add_column("site", list("abc" * 6))
    audit(data, feature_model=model, feature_size=16, group_column="site", output_dir="run")
    with pytest.raises(CoresetError, match="--feature-size was 16, now 32"):
        score(data, feature_size=32, output_dir="run", **quick)
    score(data, output_dir="run", **quick)
    assert factories.read_manifest("run")["options"].items() >= {"group_column": "site", "epochs": 3}.items()


def test_split_column_in_parquet_file_excludes_test_rows_from_pruning(quick):
    data = factories.make_dataset(30).add_column("split", ["train", "train", "test", "train", "train"] * 6)
    data.to_parquet("all.parquet")
    prune("all.parquet", keep=0.5, audit=False, output_dir="run", **quick)
    for coreset in (select("run", keep=0.5), datasets.load_dataset("run/coreset")):
        assert {name: list(split["split"]) for name, split in coreset.items()} == {
            "train": ["train"] * 12,
            "test": ["test"] * 6,
        }
    assert factories.get_image_bytes(coreset["test"]) == factories.get_image_bytes(data)[2::5]


def test_prune_supports_multi_label_dataset(quick):
    tags = [[], ["a"], ["a", "b"], ["b"], ["a", "rare"], ["a"]] * 8
    data = factories.make_dataset(48).remove_columns("label").add_column("labels", tags)
    coreset = prune(data, keep=0.5, output_dir="run", **quick)
    assert len(coreset) == 24 and {tuple(labels) for labels in coreset["labels"]} >= {(), ("a", "rare")}
    assert np.isfinite([factories.read_column(coreset, name) for name in SCORES]).all()
    assert list(datasets.load_dataset("run/coreset", split="train")["labels"]) == list(coreset["labels"])
