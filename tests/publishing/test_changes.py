"""Which rows and values a push publishes."""

import socket
from pathlib import Path

import datasets
import pytest
from huggingface_hub import DatasetCard

from hf_coreset import CoresetError, prune, push
from tests.support import factories
from tests.support.publishing import read_card


def test_local_paths_token_and_hostname_are_not_published(hub, repo_id, quick, tmp_path):
    directory = factories.write_class_directories(tmp_path / "pets")
    paths = [str(path) for path in sorted(directory.rglob("*.png"))]
    scans = [f"{directory}/{row}/scan.dcm" for row in range(36)]
    columns = {
        "image": paths,
        "label": [0, 1, 2] * 12,
        "scan": scans,
        "nested": [{"at": [f"file://{scan}"]} for scan in scans],
    }
    dataset = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    labels = directory.parent / "labels.csv"
    labels.write_text("file,label\n" + "".join(f"{row:02d}.png,{row % 3}\n" for row in range(36)))
    options = {"keep": 0.5, "push_to_hub": repo_id, "include_scored": True, "cache_dir": tmp_path / "cache", **quick}
    prune(directory, name="directory", labels=labels, **options)
    prune(dataset, name="memory", output_dir="run", **options)

    scored = datasets.load_dataset(repo_id, "scored", split="train")
    published_bytes = b"".join(hub.repos[repo_id].files.values()) + repr(scored.data.to_pydict()).encode()
    for secret in (str(tmp_path), str(Path(quick["model"]).parent), "hf_writer", f'"{socket.gethostname()}"'):
        assert secret.encode() not in published_bytes
    assert list(scored["scan"]) == [f"{row}/scan.dcm" for row in range(36)]
    assert list(scored["nested"]) == [{"at": [f"file:{row}/scan.dcm"]} for row in range(36)]
    assert set(datasets.load_dataset("run/coreset-memory", split="train")["scan"]) < set(scans)
    assert DatasetCard(read_card(hub, repo_id)).data.license == "unknown"


@pytest.mark.parametrize("corruption", ["missing", "truncated", "flipped bit"])
def test_corrupt_export_is_not_published(corruption, hub, run, repo_id):
    push(run, repo_id)
    expected = datasets.load_dataset(repo_id, split="train").data.to_pydict()
    shard = next(run.glob("coreset/data/train-*"))
    content = bytearray(shard.read_bytes())
    content[2000] ^= 1
    shard.unlink()
    if corruption != "missing":
        shard.write_bytes(content[: len(content) // 2] if corruption == "truncated" else content)
    push(run, repo_id)
    assert datasets.load_dataset(repo_id, split="train").data.to_pydict() == expected


@pytest.mark.parametrize("change", ["test image deleted", "class renamed"])
def test_modified_source_is_not_pushed_from_a_stale_export(change, hub, leaky_run, repo_id):
    if change == "class renamed":
        for split in ("train", "test"):
            Path(f"pets/{split}/red").rename(f"pets/{split}/rouge")
    else:
        Path("pets/test/green/01.png").unlink()
    with pytest.raises(CoresetError, match="not the dataset that was scored"):
        push(leaky_run, repo_id, source="pets")
    assert repo_id not in hub.repos


def test_only_requested_splits_are_pushed(hub, run, repo_id):
    push(run, repo_id)
    push(run, repo_id, splits="train")
    assert datasets.load_dataset(repo_id).num_rows == {"train": 30}
    assert "Excluded splits: test." in read_card(hub, repo_id)
    assert not any("test" in path for path in hub.repos[repo_id].files)
    with pytest.raises(CoresetError, match="some of: train, test"):
        push(run, repo_id, splits="val")


def test_multi_label_rows_are_published_and_tagged(hub, repo_id, quick):
    labels = [[["red"], ["red", "blue"], []][row % 3] for row in range(60)]
    prune(factories.replace_column(factories.make_dataset(), "label", labels), keep=1.0, push_to_hub=repo_id, **quick)
    assert list(datasets.load_dataset(repo_id, split="train")["label"]) == labels
    assert DatasetCard(read_card(hub, repo_id)).data.task_ids == ["multi-label-image-classification"]
    assert "| red | 40 | 40 |" in read_card(hub, repo_id)
    assert "| blue | 20 | 20 |" in read_card(hub, repo_id)
