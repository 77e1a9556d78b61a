"""Commands that share an output directory, a cache or a run do not destroy each other's files."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from hf_coreset import CoresetError, export
from hf_coreset.data.cache import Cache
from hf_coreset.runs.store import RunStore, load_run_state
from hf_coreset.selection import class_directories
from tests.support import factories

KEY = "a" * 32


def run_overlapping_exports(run, first_splits, second_splits, monkeypatch):
    """Run a second export from start to end while the first has written its images but not yet moved them."""
    write_split = class_directories._write_split

    def write_split_and_export(*arguments):
        image_count = write_split(*arguments)
        monkeypatch.setattr(class_directories, "_write_split", write_split)
        export(run, "out", splits=second_splits)
        return image_count

    monkeypatch.setattr(class_directories, "_write_split", write_split_and_export)
    export(run, "out", splits=first_splits)


def count_exported_images():
    return {directory.name: len(list(directory.rglob("*.png"))) for directory in Path("out").iterdir()}


def add_cache_entry(cache):
    with cache.add_entry(KEY, {}) as directory:
        (directory / "file").write_bytes(bytes(100))


def test_overlapping_exports_of_different_splits_are_both_complete(pets_run, monkeypatch):
    run_overlapping_exports(pets_run, "train", "test", monkeypatch)
    assert count_exported_images() == {"train": 18, "test": 6}


def test_overlapping_export_of_the_same_split_fails(pets_run, monkeypatch):
    with pytest.raises(CoresetError, match="already has train"):
        run_overlapping_exports(pets_run, "train", "train", monkeypatch)
    assert count_exported_images() == {"train": 18}


def test_export_removes_the_files_of_a_killed_export(pets_run):
    script = """
import os, pathlib
from hf_coreset.storage import add_entries_atomically
with add_entries_atomically(pathlib.Path("out")) as directory:
    (directory / "partial.png").touch()
    os._exit(0)
"""
    factories.run_python("-c", script)
    assert len(list(Path("out").rglob("partial.png"))) == 1
    export(pets_run, "out")
    assert count_exported_images() == {"train": 18, "test": 6}


@pytest.mark.parametrize("is_writer", [True, False])
def test_cache_entry_in_use_by_another_command_is_not_evicted(is_writer, tmp_path):
    user = Cache(tmp_path, 10**9)
    add_cache_entry(user if is_writer else Cache(tmp_path, 10**9))
    assert user.read_metadata(KEY)
    Cache(tmp_path, 0).trim()
    assert (tmp_path / KEY / "file").exists()
    user.trim()
    Cache(tmp_path, 0).trim()
    assert not (tmp_path / KEY).exists()


def test_cache_lease_holds_across_processes_until_its_process_is_killed(tmp_path):
    add_cache_entry(Cache(tmp_path, 10**9))
    script = f"""
import os, pathlib, subprocess, sys
from hf_coreset.data.cache import Cache
cache = Cache(pathlib.Path.cwd(), 10**9)
assert cache.read_metadata({KEY!r})
trim = "import pathlib; from hf_coreset.data.cache import Cache; Cache(pathlib.Path.cwd(), 0).trim()"
subprocess.run([sys.executable, "-c", trim], check=True)
os._exit(0)
"""
    factories.run_python("-c", script)
    assert (tmp_path / KEY).exists()
    Cache(tmp_path, 0).trim()
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == []


def test_restoring_scores_waits_for_the_lock_and_keeps_newer_scores(run):
    writer = load_run_state(run)
    new_table = writer.table.arrow.append_column("new_marker", pc.negate(writer.table.arrow["row"]))
    started = threading.Event()

    def read_scores():
        started.set()
        return RunStore(run).update_state(lambda state: state).table.arrow

    with ThreadPoolExecutor(1) as pool:
        with RunStore(run).lock_directory():
            (run / "scores.parquet").unlink()
            future = pool.submit(read_scores)
            started.wait()
            with pytest.raises(TimeoutError):
                future.result(timeout=0.5)
            assert not (run / "scores.parquet").exists()
            pq.write_table(new_table, run / "scores.parquet")
        assert "new_marker" in future.result().column_names
    assert "new_marker" in factories.read_score_table(run)
