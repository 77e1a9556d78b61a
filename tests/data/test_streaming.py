"""Streaming from the mock Hub, which keeps only a few shards on disk at a time."""

import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import datasets
import pytest

from hf_coreset import CoresetError, export, prune, push, report, score, select
from hf_coreset.data import loading
from hf_coreset.data.hub_tree import get_snapshots_directory
from tests.support import factories
from tests.support.hub_factories import (
    add_source_repo,
    get_complete_downloads,
    make_parquet_shards,
    make_tar_shards,
    mock_sleep,
)
from tests.support.mock_hub import ErrorResponse

SHARD_COUNT = 10


@pytest.fixture(autouse=True)
def instant_retries(monkeypatch):
    mock_sleep(monkeypatch)


def list_shards_on_disk():
    """Return the downloaded and staged shards under the working directory. Finished exports do not count."""
    shard_names = []
    for directory, _, names in Path().walk():
        if "downloads" in directory.parts or directory.name.startswith(".new-"):
            shard_names += [name for name in names if name.endswith((".parquet", ".tar"))]
    return [name for name in shard_names if name.startswith(("train", "test"))]


def record_shard_counts(hub, request_patterns):
    """Return a list that receives the number of shards on disk at each request that matches `request_patterns`."""
    shard_counts = []
    hub.faults += [
        (pattern, lambda: shard_counts.append(len(list_shards_on_disk())))
        for pattern in request_patterns
        for _ in range(200)
    ]
    return shard_counts


@pytest.mark.parametrize("make_shards", [make_parquet_shards, make_tar_shards])
def test_streaming_matches_a_full_download_with_few_shards_on_disk(make_shards, hub, quick):
    source = add_source_repo(hub, make_shards, SHARD_COUNT)
    shard_counts = record_shard_counts(hub, ["/resolve/"])
    prune(source, keep=0.5, stream=True, output_dir="streamed", cache_dir="cache", **quick)
    assert 1 <= max(shard_counts) <= 4 and list_shards_on_disk() == []
    assert max(Counter(get_complete_downloads(hub)).values()) == 2  # To score, and to export.
    assert [path.name for path in get_snapshots_directory(source).rglob("*.*")] == ["README.md"]

    prune(source, keep=0.5, output_dir="downloaded", cache_dir="other", **quick)
    assert factories.read_score_table("streamed") == factories.read_score_table("downloaded")
    exports = [datasets.load_dataset(f"{run}/coreset") for run in ("streamed", "downloaded")]
    assert all(exports[0][split].data.equals(exports[1][split].data) for split in ("train", "test"))
    assert exports[0].num_rows == {"train": 30, "test": 18}


def test_dataset_larger_than_free_disk_space_is_streamed_by_default(hub, quick, monkeypatch):
    monkeypatch.setattr(loading, "get_free_bytes", lambda path: 1000)
    source = add_source_repo(hub, shard_count=SHARD_COUNT)
    score(source, output_dir="run", cache_dir="cache", **quick)
    assert not list(get_snapshots_directory(source).rglob("*.parquet"))


def test_later_commands_download_only_what_they_publish(hub, repo_id, quick):
    source = add_source_repo(hub, shard_count=SHARD_COUNT)
    score(source, stream=True, output_dir="run", cache_dir="cache", **quick)
    assert set(Counter(get_complete_downloads(hub)).values()) == {1}
    hub.reset()
    select("run", keep=0.5, export=False)
    report("run")
    push("run", repo_id, scores_only=True)
    push("run", repo_id, dry_run=True)
    assert [path for repo, path, *_ in hub.downloads if repo == source and path != "README.md"] == []

    shard_counts = record_shard_counts(hub, ["/xet-write-token/", f"{source}/resolve/"])
    hub.faults.append(("/commit/", lambda: shard_counts.append(0)))
    initial_commit_count = len(hub.repos[repo_id].commits)
    push("run", repo_id)
    assert 1 <= max(shard_counts) <= 4 and set(Counter(get_complete_downloads(hub)).values()) == {1}
    assert len(hub.repos[repo_id].commits) == initial_commit_count + 1
    assert sum(path.startswith("default/train") for path in hub.repos[repo_id].files) > 2
    images = factories.get_image_bytes(factories.make_dataset())
    in_coreset = factories.read_score_table("run")["in_coreset"]
    kept_images = [image for image, is_kept in zip(images, in_coreset, strict=True) if is_kept]
    assert factories.get_image_bytes(datasets.load_dataset(repo_id, split="train")) == kept_images

    export("run", "exported", splits="train")
    assert sorted(path.read_bytes() for path in Path("exported").rglob("*.png")) == sorted(kept_images)


def test_streamed_dataset_is_rescored_from_the_cache_during_an_outage(hub, quick):
    source = add_source_repo(hub, shard_count=SHARD_COUNT)
    score(source, stream=True, output_dir="first", cache_dir="cache", **quick)
    hub.outage = ErrorResponse(503)
    score(source, stream=True, output_dir="second", cache_dir="cache", **quick)
    assert factories.read_score_table("second") == factories.read_score_table("first")


@pytest.mark.parametrize("interruption", ["kill", "lost connection"])
def test_resuming_downloads_only_the_unfinished_shards(interruption, hub, quick):
    source = add_source_repo(hub, shard_count=SHARD_COUNT)
    options = {"output_dir": "run", "cache_dir": "cache", **quick}
    if interruption == "kill":
        hub.faults.append(("train-00007", lambda: os.kill(process.pid, signal.SIGKILL)))
        arguments = ["-m", "hf_coreset", "score", source, "--stream", *factories.format_flags(options)]
        process = subprocess.Popen([sys.executable, *arguments])
        assert process.wait(200) == -signal.SIGKILL
    else:
        hub.faults += [("train-00007", lambda: 1 / 0)] * 200  # The server drops the connection.
        with pytest.raises(CoresetError, match="cannot be reached"):
            score(source, stream=True, **options)
    hub.reset()
    score(source, stream=True, **options)
    repeated_downloads = {path for path in get_complete_downloads(hub) if "train" in path}
    assert 3 <= len(repeated_downloads) <= 5 and list_shards_on_disk() == []
    score(source, output_dir="uninterrupted", cache_dir="other", **quick)
    assert factories.read_score_table("run") == factories.read_score_table("uninterrupted")


def test_regression_labels_are_rejected_before_the_download(hub, quick):
    regression = factories.replace_column(factories.make_dataset(), "label", [row / 7 for row in range(60)])
    hub.add_repo("others/regression", make_parquet_shards(regression, "train", 3))
    with pytest.raises(CoresetError, match="fractions"):
        score("others/regression", **quick)
    assert get_complete_downloads(hub) == []
