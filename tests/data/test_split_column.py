"""A `split` column partitions every type of source, and runs that ignored it still open."""

import json
from pathlib import Path

import datasets
import pytest

from hf_coreset import apply_scores, audit, inspect, load_run, prune, push, select
from hf_coreset.data.hub_tree import get_snapshots_directory
from hf_coreset.data.loading import LoadedSplits
from tests.support import factories
from tests.support.hub_factories import get_complete_downloads, make_parquet_shards, make_repo_id
from tests.support.mock_hub import ErrorResponse

# In three shards, the first has only test rows, the second is mixed and the third has only training rows.
SPLIT_NAMES = ["test"] * 12 + ["train", "test", "train"] * 4 + ["train"] * 12


def build_dataset(seed=0):
    return factories.make_dataset(36, seed).add_column("split", SPLIT_NAMES)


def get_expected_images(split, seed=0):
    images = factories.get_image_bytes(build_dataset(seed))
    return [image for image, name in zip(images, SPLIT_NAMES, strict=True) if name == split]


def build_source(source_type, hub):
    dataset = build_dataset()
    name = make_repo_id()
    if source_type == "hub":
        hub.add_repo(name, make_parquet_shards(dataset, "train", 3))
        return name
    if source_type == "hub arrow":
        dataset.save_to_disk("arrow", num_shards=3)
        hub.add_repo(name, {path.name: path.read_bytes() for path in Path("arrow").glob("*.arrow")})
        return name
    if source_type == "loaded from hub":
        return datasets.load_dataset(build_source("hub", hub))
    if source_type == "saved":
        dataset.save_to_disk("saved")
        return "saved"
    if source_type == "class label":
        return dataset.class_encode_column("split")
    return dataset


def run_audit(source, quick, output_dir="run", **options):
    return audit(source, feature_model=quick["model"], feature_size=16, output_dir=output_dir, **options)


@pytest.mark.parametrize("source_type", ["hub", "hub arrow", "loaded from hub", "dataset", "saved", "class label"])
def test_test_rows_are_excluded_from_the_coreset(source_type, hub, quick, repo_id):
    source = build_source(source_type, hub)
    run_audit(source, quick)
    for coreset in (select("run", keep=0.5), datasets.load_dataset(str(Path("run/coreset").absolute()))):
        assert len(coreset["train"]) == 10
        assert set(factories.get_image_bytes(coreset["train"])) < set(get_expected_images("train"))
        assert factories.get_image_bytes(coreset["test"]) == get_expected_images("test")

    push("run", repo_id, scores_only=True)
    assert "source.select" not in hub.repos[repo_id].files["README.md"].decode()
    scored = apply_scores(source, repo_id)
    scored = scored if isinstance(source, datasets.Dataset) else scored["train"]
    assert factories.get_image_bytes(scored.filter(bool, input_columns="in_coreset")) == factories.get_image_bytes(
        coreset["train"]
    )


def test_select_by_a_user_column_excludes_test_rows():
    dataset = build_dataset().add_column("mine", [-float(row) for row in range(36)])
    assert list(select(dataset, keep=0.5, by="mine")["split"]) == ["train"] * 10
    assert select(datasets.DatasetDict(train=dataset), keep=0.5, by="mine").num_rows == {"train": 10, "test": 16}


def test_in_memory_datasets_have_separate_cache_entries(quick):
    for seed in (0, 1):
        run_audit(build_dataset(seed), quick, output_dir=f"run{seed}")
    assert factories.read_manifest("run0")["source"]["digest"] != factories.read_manifest("run1")["source"]["digest"]
    assert factories.get_image_bytes(load_run("run1")["train"]) == get_expected_images("train", seed=1)


def test_hub_split_column_is_read_without_downloading_shards_and_cached(hub):
    name = build_source("hub", hub)
    row_counts = {split: summary["rows"] for split, summary in inspect(name)["splits"].items()}
    assert row_counts == {"train": 20, "test": 16}
    assert get_complete_downloads(hub) == []

    datasets.load_dataset(name)
    hub.outage = ErrorResponse(503)
    assert inspect(name)["splits"]["test"]["rows"] == 16


def test_partitioned_hub_dataset_is_streamed(hub, quick, repo_id):
    name = build_source("hub", hub)
    prune(name, keep=0.5, stream=True, output_dir="run", push_to_hub=repo_id, **quick)
    assert not list(get_snapshots_directory(name).rglob("*.parquet"))
    pushed = datasets.load_dataset(repo_id)
    kept_rows = zip(get_expected_images("train"), factories.read_score_table("run")["in_coreset"], strict=True)
    assert factories.get_image_bytes(pushed["train"]) == [image for image, is_kept in kept_rows if is_kept]
    assert factories.get_image_bytes(pushed["test"]) == get_expected_images("test")


def test_hub_run_exports_the_same_rows_from_a_local_copy(hub, quick):
    run_audit(build_source("hub", hub), quick)
    expected_images = factories.get_image_bytes(select("run", keep=0.5, export=False)["train"])
    build_dataset().to_parquet("copy.parquet")
    select("run", keep=0.5, source="copy.parquet")
    exported = datasets.load_dataset(str(Path("run/coreset").absolute()), split="train")
    assert factories.get_image_bytes(exported) == expected_images


@pytest.mark.parametrize("values", [["train"] * 6, ["a", "b"] * 3])
def test_column_without_evaluation_values_is_an_ordinary_column(values, hub):
    dataset = factories.make_dataset(6).add_column("split", values)
    name = make_repo_id()
    hub.add_repo(name, make_parquet_shards(dataset, "train", 2))
    for source in (dataset, name):
        assert {split: summary["rows"] for split, summary in inspect(source)["splits"].items()} == {"train": 6}


@pytest.mark.parametrize("source_type", ["hub", "dataset", "saved"])
def test_run_that_ignored_the_column_opens_with_all_rows(source_type, hub, quick, repo_id, monkeypatch):
    source = build_source(source_type, hub)
    with monkeypatch.context() as patch:
        patch.setattr(LoadedSplits, "partition_by_split_column", lambda loaded: loaded)
        run_audit(source, quick)
    manifest = factories.read_manifest("run")
    manifest["source"]["origin"].pop("split_column", None)
    Path("run/run.json").write_text(json.dumps(manifest))

    assert list(load_run("run")["train"]["split"]) == SPLIT_NAMES
    assert select("run", keep=0.5).num_rows == {"train": 18}
    push("run", repo_id, scores_only=True)
    scored = apply_scores(source, repo_id)
    assert scored.num_rows == (36 if source_type == "dataset" else {"train": 36})
