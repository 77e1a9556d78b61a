"""An incomplete Hub cache is never mistaken for the complete dataset."""

import shutil

import datasets
import pytest
from huggingface_hub import hf_hub_download, snapshot_download

from hf_coreset import CoresetError, CoresetWarning, audit, inspect, select
from hf_coreset.data import hub_tree
from tests.support import factories
from tests.support.hub_factories import (
    CARD,
    add_source_repo,
    make_parquet_shards,
    make_repo_id,
    make_tar_shards,
    mock_sleep,
)
from tests.support.mock_hub import ErrorResponse


@pytest.fixture(autouse=True)
def sleep_durations(monkeypatch):
    return mock_sleep(monkeypatch)


def count_rows(name, **options):
    return {split: summary["rows"] for split, summary in inspect(name, **options)["splits"].items()}


def add_unnumbered_source(hub):
    """Return a dataset whose file names do not reveal the shard count."""
    files = {
        f"train/part-{index}.parquet": factories.encode_parquet(factories.make_dataset().shard(4, index))
        for index in range(4)
    }
    files["test/part-0.parquet"] = factories.encode_parquet(factories.make_dataset(18, seed=1))
    name = make_repo_id()
    hub.add_repo(name, files)
    return name


def cache_partially(name, method):
    file = "train/part-2.parquet"
    if method == "snapshot_download":
        snapshot_download(name, repo_type="dataset", allow_patterns=file)
    elif method == "data_files":
        datasets.load_dataset(name, data_files=file)
    elif method == "deleted snapshot":
        datasets.load_dataset(name)
        shutil.rmtree(hub_tree.get_snapshots_directory(name))
    hf_hub_download(name, file, repo_type="dataset")


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("method", ["hf_hub_download", "snapshot_download", "data_files", "deleted snapshot"])
def test_partial_cache_is_not_used_as_the_dataset(method, status, hub):
    name = add_unnumbered_source(hub)
    cache_partially(name, method)
    hub.outage = ErrorResponse(status)
    with pytest.raises(CoresetError, match=f"Hub .*{status}"):
        count_rows(name)
    hub.outage = None
    hub.faults.append((f"GET /api/datasets/{name}", status))
    assert count_rows(name) == {"train": 60, "test": 18}


def test_complete_training_split_does_not_hide_a_missing_test_split(hub):
    name = add_source_repo(hub)
    hf_hub_download(name, "data/train-00000-of-00001.parquet", repo_type="dataset")
    hub.faults.append((f"GET /api/datasets/{name}", 503))
    assert count_rows(name) == {"train": 60, "test": 18}


def test_cached_config_is_not_used_for_a_larger_config(hub):
    configs = "configs:\n- {config_name: small, data_files: a.parquet}\n- {config_name: all, data_files: '*.parquet'}"
    files = {
        f"{stem}.parquet": factories.encode_parquet(factories.make_dataset(6, seed)) for seed, stem in enumerate("ab")
    }
    name = make_repo_id()
    hub.add_repo(name, files | {"README.md": f"---\n{configs}\n---\n".encode()})
    datasets.load_dataset(name, "small")
    hub.outage = ErrorResponse(503)
    assert count_rows(name, dataset_config="small") == {"train": 6}
    with pytest.raises(CoresetError, match=r"Hub .*503"):
        count_rows(name, dataset_config="all")


@pytest.mark.parametrize("make_shards", [make_parquet_shards, make_tar_shards])
def test_complete_snapshot_opens_during_an_outage(make_shards, hub, sleep_durations):
    name = add_source_repo(hub, make_shards, shard_count=2)
    snapshot_download(name, repo_type="dataset")
    hub.outage = ErrorResponse(503)
    assert count_rows(name) == {"train": 60, "test": 18}
    assert sleep_durations == []


def test_images_that_load_dataset_skipped_are_not_lost(hub):
    files = {
        f"{factories.CLASS_NAMES[row % 3]}/{'test_' * (row < 6)}{row}.png": factories.make_image_bytes(row, row)
        for row in range(24)
    }
    name = make_repo_id()
    hub.add_repo(name, files | {"README.md": CARD})
    assert datasets.load_dataset(name).num_rows == {"test": 6}
    hub.outage = ErrorResponse(503)
    with pytest.raises(CoresetError, match=r"Hub .*503"):
        count_rows(name)


def test_load_dataset_cache_with_inferred_splits_is_used_only_after_all_retries(hub):
    name = add_unnumbered_source(hub)
    repo = hub.repos[name]
    repo.add_commit(
        repo.files | {"README.md": CARD, "extra.parquet": factories.encode_parquet(factories.make_dataset(3, seed=2))}
    )
    datasets.load_dataset(name)
    hub.outage = ErrorResponse(503)
    with pytest.warns(CoresetWarning, match="may have skipped"):
        assert count_rows(name) == {"train": 60, "test": 18}
    hub.outage = None
    hub.faults.append((f"GET /api/datasets/{name}", 503))
    assert count_rows(name) == {"train": 60, "test": 18, "extra": 3}


def test_run_scored_from_a_partial_cache_does_not_export_other_rows(hub, quick, monkeypatch):
    name = add_unnumbered_source(hub)
    file = "train/part-2.parquet"
    partial_dataset = hub_tree.HubDataset(name, hub.repos[name].head, {file: len(hub.repos[name].files[file])}, "")
    with monkeypatch.context() as patch:
        patch.setattr(hub_tree, "open_hub_dataset", lambda *arguments: partial_dataset)
        audit(name, feature_model=quick["model"], feature_size=16, output_dir="run")
    with pytest.raises(CoresetError, match=r"60 rows instead of 15.*--extend"):
        select("run", keep=0.5)
