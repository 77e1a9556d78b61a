"""Local copies of a gated dataset are traced to the Hub before their images are published."""

import shutil
import subprocess
from pathlib import Path

import datasets
import pytest
from huggingface_hub import hf_hub_download, snapshot_download

from hf_coreset import CoresetError, audit, inspect, prune, push, select
from hf_coreset.hub.source_detection import HubSources, detect_hub_sources
from tests.support import factories
from tests.support.hub_factories import add_source_repo, make_repo_id


def run_git(*arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "core.hooksPath=none"]
    subprocess.run(["git", *identity, *arguments], check=True, capture_output=True)


def create_clone(directory, url):
    run_git("init", directory)
    run_git("-C", directory, "remote", "add", "origin", url)


@pytest.fixture
def gated_name(hub):
    files = {
        f"data/images/train/{factories.CLASS_NAMES[row % 3]}/{row}.png": factories.make_image_bytes(row, row)
        for row in range(6)
    }
    files["tables/all/train.parquet"] = factories.encode_parquet(factories.make_dataset(6))
    name = make_repo_id()
    hub.add_repo(name, files, gated=True)
    return name


@pytest.mark.parametrize("method", ["clone", "local_dir"])
@pytest.mark.parametrize("usage", ["nested", "file", "parent", "symlinks", "in memory", "concatenated", "audited"])
def test_local_copy_of_a_gated_dataset_requires_republish(method, usage, hub, gated_name, repo_id, quick, no_training):
    snapshot_download(gated_name, repo_type="dataset", local_dir="parent/copy")
    if method == "clone":
        shutil.rmtree("parent/copy/.cache")
        create_clone("parent/copy", f"{hub.url}/datasets/{gated_name}")
    image_paths = sorted(Path("parent/copy").absolute().rglob("*.png"))
    source = {"nested": "parent/copy/data/images", "parent": "parent"}.get(
        usage, "parent/copy/tables/all/train.parquet"
    )
    if usage == "symlinks":
        source = "links"
        for path in image_paths:
            Path(source, path.parent.name).mkdir(parents=True, exist_ok=True)
            Path(source, path.parent.name, path.name).symlink_to(path)
    elif usage in ("in memory", "concatenated"):
        local_paths = (
            sorted(factories.write_class_directories(Path("local").absolute(), 1).rglob("*.png"))
            if usage != "in memory"
            else []
        )
        paths = [str(path) for path in (*local_paths, *image_paths)]
        columns = {"image": paths, "label": [row % 3 for row in range(len(paths))]}
        source = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    elif usage == "audited":
        source = audit(source, feature_model=quick["model"], feature_size=16, column_prefix="first_")
    with pytest.raises(CoresetError, match=f"{gated_name} is gated" if method == "clone" else "cannot be checked"):
        prune(source, push_to_hub=repo_id, **quick)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://huggingface.co/datasets/owner/my.set", HubSources({"owner/my.set"})),
        ("https://user:hf_secret@huggingface.co/datasets/owner/name.git/", HubSources({"owner/name"})),
        ("git@hf.co:datasets/owner/name", HubSources({"owner/name"})),
        ("ssh://git@hf.co:22/datasets/owner/name.git", HubSources({"owner/name"})),
        ("https://huggingface.co/datasets/cifar10", HubSources({"cifar10"})),
        ("https://mirror.example/datasets/owner/name", HubSources(has_unknown_source=True)),
        ("https://huggingface.co/owner/model", HubSources()),
        ("git@github.com:datasets/project.git", HubSources()),
    ],
)
def test_dataset_name_is_parsed_from_git_remote_url(url, expected):
    create_clone("clone", url)
    assert detect_hub_sources(["clone"]) == expected


def test_linked_worktree_is_traced():
    create_clone("clone", "git@hf.co:datasets/owner/name")
    run_git("-C", "clone", "commit", "--allow-empty", "-m", "Initial commit")
    run_git("-C", "clone", "worktree", "add", "../worktree")
    assert detect_hub_sources(["worktree"]).names == {"owner/name"}


def test_download_into_the_home_directory_restricts_only_the_downloaded_files(gated_name, tmp_path, monkeypatch):
    snapshot_download(gated_name, repo_type="dataset", local_dir=tmp_path)
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    factories.write_class_directories("photos/pets", 1)
    assert detect_hub_sources(["data/images"]).has_unknown_source
    assert not detect_hub_sources(["photos/pets"]).has_unknown_source


def test_push_traces_a_run_that_recorded_no_hub_source(hub, gated_name, pets_run, repo_id):
    create_clone("pets", f"{hub.url}/datasets/{gated_name}")
    with pytest.raises(CoresetError, match=f"{gated_name} is gated"):
        push(pets_run, repo_id)
    push(pets_run, repo_id, republish=True)
    assert len(datasets.load_dataset(repo_id, split="train")) == 18


def test_parquet_path_from_hf_hub_download_is_read_and_traced(hub, repo_id, quick):
    name = add_source_repo(hub, gated=True)
    path = hf_hub_download(name, "data/train-00000-of-00001.parquet", repo_type="dataset")
    audit(path, feature_model=quick["model"], feature_size=16, output_dir="run")
    assert select("run", keep=0.5).num_rows == {"train": 30}
    with pytest.raises(CoresetError, match=f"{name} is gated"):
        push("run", repo_id)


def test_label_file_path_from_hf_hub_download_is_read(hub, quick):
    factories.write_images("flat", *(f"{row}.png" for row in range(6)))
    labels = datasets.Dataset.from_dict({"file": [f"{row}.png" for row in range(6)], "label": ["a", "b"] * 3})
    name = make_repo_id()
    hub.add_repo(name, {"labels.parquet": factories.encode_parquet(labels)})
    path = hf_hub_download(name, "labels.parquet", repo_type="dataset")
    assert inspect("flat", labels=path)["classes"] == ["a", "b"]
    audit("flat", labels=path, feature_model=quick["model"], feature_size=16, output_dir="run")
    assert list(select("run", keep=1.0)["train"]["label"]) == ["a", "b"] * 3
