"""A run directory preserves the user's files, recovers from corruption, and supports concurrent commands."""

import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import FrozenInstanceError
from pathlib import Path
from types import SimpleNamespace

import datasets
import pyarrow.parquet as pq
import pytest
from pydantic import ValidationError

from hf_coreset import CoresetError, load_dynamics, load_run, report, score, select
from hf_coreset.runs.exports import find_intact_export
from hf_coreset.runs.store import RunStore, load_run_state
from tests.support import factories


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def find_training_shard(run):
    return next((run / "coreset" / "data").glob("train-*"))


def test_user_files_in_export_directory_are_preserved(run):
    (run / "coreset" / "LICENSE").write_text("mine")
    select(run, keep=0.2)
    select(run, keep=0.2, export=False)
    assert read_files(run / "coreset") == {run / "coreset" / "LICENSE": b"mine"}


def test_user_backup_with_export_name_is_not_removed_or_overwritten(run):
    before = read_files(shutil.copytree(run / "coreset", run / "coreset-v1"))
    select(run, name="v1", export=False)
    with pytest.raises(CoresetError, match=r"coreset-v1.*is yours"):
        select(run, name="v1")
    assert read_files(run / "coreset-v1") == before


def test_edited_shard_is_not_replaced(run):
    pq.write_table(pq.read_table(find_training_shard(run)).slice(1), find_training_shard(run))
    before = read_files(run / "coreset")
    with pytest.raises(CoresetError, match="was edited"):
        select(run, keep=0.2)
    assert read_files(run / "coreset") == before and sum(factories.read_score_table(run)["in_coreset"]) == 30


@pytest.mark.parametrize("name", ["suspects.csv", "report.html", "kept.txt"])
def test_edited_artifact_is_preserved_and_new_one_is_numbered(name, pets_run, capsys):
    (pets_run / name).write_text("my notes")
    for keep in (0.25, 0.75):
        select(pets_run, keep=keep)
        report(pets_run)
    numbered_name = name.replace(".", ".2.")
    assert (pets_run / name).read_text() == "my notes" and numbered_name in capsys.readouterr().out
    assert [path.name for path in pets_run.glob("*.[0-9].*")] == [numbered_name]


@pytest.mark.parametrize("corrupt_file", [truncate_file, Path.unlink])
def test_corrupt_export_is_detected_and_rebuilt(corrupt_file, run):
    before = read_files(run / "coreset")
    assert find_intact_export(load_run_state(run), None)["train"] == [find_training_shard(run)]
    corrupt_file(find_training_shard(run))
    assert find_intact_export(load_run_state(run), None) is None
    select(run, keep=0.5)
    assert read_files(run / "coreset") == before


@pytest.mark.parametrize("corrupt_file", [truncate_file, Path.unlink])
def test_corrupt_score_table_is_restored_with_coresets(corrupt_file, run):
    before = factories.read_score_table(run)
    corrupt_file(run / "scores.parquet")
    report(run)
    assert factories.read_score_table(run) == before


def test_score_table_without_backup_is_reported_and_rebuilt_from_dynamics(run, quick, no_training):
    before = factories.read_score_table(run)
    (run / "scores.parquet").unlink()
    shutil.rmtree(run / "internal")
    with pytest.raises(CoresetError, match=r"scores\.parquet is missing"):
        select(run)
    assert list(score(factories.make_splits(), output_dir=run, **quick)["train"]["du"]) == before["du"]


@pytest.mark.parametrize("corrupt_file", [truncate_file, Path.unlink])
def test_corrupt_dynamics_file_is_reported_and_recorded_again(corrupt_file, run, quick):
    before = factories.read_score_table(run)
    corrupt_file(run / "dynamics" / "run-0-epoch-0002.npy")
    with pytest.raises(CoresetError, match="run-0-epoch-0002"):
        load_dynamics(run)
    score(factories.make_splits(), output_dir=run, **quick)
    assert factories.read_score_table(run) == before


def test_truncated_manifest_error_includes_path(run):
    truncate_file(run / "run.json")
    with pytest.raises(CoresetError, match=r"Cannot read .*run\.json"):
        select(run)


def test_full_disk_raises_coreset_error_and_changes_nothing(run, monkeypatch):
    def raise_disk_full(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = read_files(run)
    monkeypatch.setattr(pq.ParquetWriter, "write_table", raise_disk_full)
    with pytest.raises(CoresetError, match="disk is full"):
        select(run, keep=0.2)
    assert read_files(run) == before


def test_insufficient_disk_space_is_rejected_before_writing(quick, monkeypatch, no_training):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(CoresetError, match=r"needs about .* is free"):
        score(factories.make_dataset(), output_dir="run", **quick)
    assert not Path("run").exists()


CHANGES = {
    "a test image is deleted": lambda: Path("pets/test/red/t0.png").unlink(),
    "a test image is replaced": lambda: factories.write_image("pets/test/red/t0.png", 0, 999),
    "a test image is relabelled": lambda: Path("pets/test/red/t0.png").rename("pets/test/blue/t0.png"),
    "a class is renamed": lambda: [
        Path(f"pets/{split}/red").rename(f"pets/{split}/rose") for split in ("train", "test")
    ],
    "a file is renamed": lambda: Path("pets/train/red/00.png").rename("pets/train/red/01.png"),
    "a split is added": lambda: factories.write_image("pets/val/red/v.png", 0, 999),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_source_error_suggests_extend(change, pets_run):
    CHANGES[change]()
    for step in (
        select,
        lambda run: select(run, export=False),
        lambda run: find_intact_export(load_run_state(run), None),
    ):
        with pytest.raises(CoresetError, match=r"not the dataset that was scored.*--extend"):
            step(pets_run)


def test_changed_value_in_other_column_is_detected(quick):
    def write_parquet(note):
        factories.make_dataset(18).add_column("note", [note] * 18).to_parquet("data/train.parquet")

    write_parquet("old")
    score("data", output_dir="run", audit=False, **quick)
    write_parquet("new")
    with pytest.raises(CoresetError, match="other values of its split 'train' differ"):
        select("run")


def test_reopening_reads_no_image(quick, run, monkeypatch):
    score(factories.write_class_directories("pets"), output_dir="directory-run", cache_gb=0, **quick)
    monkeypatch.setattr("hf_coreset.data.source.index_shard", None)
    assert [
        len(select(run_directory, keep=0.5, export=False)["train"]) for run_directory in ("directory-run", run)
    ] == [18, 30]


def test_empty_split_and_label_file_reopen_from_other_working_directory(quick, monkeypatch):
    splits = factories.make_splits(row_count=18)
    splits["extra"] = splits["test"].select([])
    score(splits, output_dir="a", **quick)
    factories.write_images("flat", *(f"{row}.png" for row in range(18)))
    Path("outside.csv").write_text("".join(f"{row}.png,{factories.CLASS_NAMES[row % 3]}\n" for row in range(18)))
    score("flat", labels="outside.csv", output_dir="b", audit=False, **quick)
    monkeypatch.chdir("flat")
    assert [len(select(run_directory, keep=0.5)["train"]) for run_directory in ("../a", "../b")] == [9, 9]


def test_concurrent_selections_are_all_stored(run):
    names = [f"n{number}" for number in range(6)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda name: select.execute(run, keep=0.1, name=name), names))
    assert set(factories.read_manifest(run)["coresets"]) == {"default", *names}
    assert all(sum(factories.read_score_table(run)[f"in_coreset_{name}"]) == 6 for name in names)


def test_export_directory_may_be_symlink(run):
    (run / "coreset").rename("elsewhere")
    (run / "coreset").symlink_to(Path("elsewhere").absolute())
    select(run, keep=0.2)
    assert (run / "coreset").is_symlink() and len(datasets.load_dataset("elsewhere", split="train")) == 12


def test_file_backed_dataset_is_not_copied(quick):
    factories.make_dataset(300).save_to_disk("saved")
    stored = datasets.load_from_disk("saved").shuffle(0, keep_in_memory=True).take(60)
    files = sorted(str(path) for path in factories.write_class_directories("pets").rglob("*.png"))
    path_dataset = datasets.Dataset.from_dict({"img": files, "label": [row // 12 for row in range(36)]})
    for number, dataset in enumerate((stored, path_dataset.cast_column("img", datasets.Image()))):
        scored = score(dataset, output_dir=f"run-{number}", audit=False, **quick)
        assert sum(map(len, read_files(f"run-{number}/source").values())) < 10_000
        assert list(select(f"run-{number}", keep=1)["train"]["img"]) == list(scored["img"])
    shutil.rmtree("saved")
    with pytest.raises(CoresetError, match=r"saved.*is missing"):
        select("run-0")


def test_shard_edited_to_the_same_size_is_not_replaced(run):
    shard = find_training_shard(run)
    image = pq.read_table(shard)["img"][0].as_py()["bytes"]
    size = shard.stat().st_size
    shard.write_bytes(shard.read_bytes().replace(image[-100:-50], bytes(50)))
    assert shard.stat().st_size == size and pq.read_table(shard)["img"][0].as_py()["bytes"] != image
    before = read_files(run / "coreset")
    with pytest.raises(CoresetError, match="was edited"):
        select(run, keep=0.2)
    select(run, keep=0.2, export=False)
    assert shard.read_bytes() == before[shard]


@pytest.mark.parametrize("corrupt_file", [lambda path: None, truncate_file, Path.unlink])
def test_reading_a_run_writes_nothing(corrupt_file, run):
    expected_scores = factories.read_score_table(run)["du"]
    corrupt_file(run / "scores.parquet")
    before = read_files(run)
    assert list(load_run(run)["train"]["du"]) == expected_scores
    assert len(load_dynamics(run)) == 1
    assert read_files(run) == before


def test_state_is_frozen_and_changes_only_through_the_store(run):
    store = RunStore(run)
    state = store.load_state()
    with pytest.raises(FrozenInstanceError):
        state.table = None
    with pytest.raises(ValidationError, match="frozen"):
        state.manifest.options.epochs = 1
    updated = store.update_state(lambda current: current.replace_manifest_fields(audit_notes=["note"]))
    assert updated.manifest.audit_notes == factories.read_manifest(run)["audit_notes"] == ["note"]
    assert state.manifest.audit_notes != ["note"]


def test_failed_update_changes_nothing(run):
    before = read_files(run)
    with pytest.raises(ZeroDivisionError):
        RunStore(run).update_state(lambda state: state.replace_manifest_fields(is_audited=1 / 0))
    assert read_files(run) == before
