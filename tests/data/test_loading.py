"""Loading of table datasets from the Hub and from local files."""

import tarfile
from pathlib import Path

import datasets
import pandas as pd
import pytest
from datasets import DatasetDict

from hf_coreset import CoresetError, prune, score
from tests.support import factories
from tests.support.downloads import open_source
from tests.support.hub_factories import encode_tar

DATASET = factories.make_dataset(12)


def test_hub_dataset_is_pinned_and_its_configs_are_listed(hub, repo_id):
    DATASET.push_to_hub(repo_id, "cropped_digits")
    first_commit = hub.repos[repo_id].head
    assert open_source(repo_id).provenance.revision == first_commit

    factories.make_dataset(9).push_to_hub(repo_id, "cropped_digits")
    DATASET.push_to_hub(repo_id, "full_numbers")
    with pytest.raises(CoresetError, match="--dataset-config with one of: cropped_digits, full_numbers"):
        open_source(repo_id)
    assert open_source(repo_id, dataset_config="cropped_digits", revision=first_commit).train.row_count == 12
    assert open_source(repo_id, dataset_config="cropped_digits").train.row_count == 9
    with pytest.raises(CoresetError, match="no such revision"):
        open_source(repo_id, revision="nope")


def test_gated_missing_scripted_and_offline_errors_have_distinct_messages(hub, repo_id, monkeypatch):
    hub.add_repo(repo_id, {"data/train-0.parquet": factories.encode_parquet(DATASET)}, gated=True, readable=False)
    with pytest.raises(CoresetError, match=r"is gated.*hf auth login"):
        open_source(repo_id)
    with pytest.raises(CoresetError, match="was not found"):
        open_source("me/nothing-here")
    hub.add_repo("me/scripted", {"scripted.py": b""})
    with pytest.raises(CoresetError, match="refs/convert/parquet"):
        open_source("me/scripted")
    hub.faults += [("/me/locked/", 403, "GatedRepo")] * 9
    with pytest.raises(CoresetError, match="model me/locked is gated"):
        score(DATASET, model="me/locked")
    with pytest.raises(CoresetError, match="model 'me/no-model' was not found"):
        score(DATASET, model="me/no-model")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    with pytest.raises(CoresetError, match=r"dataset me/elsewhere .* cannot be reached"):
        open_source("me/elsewhere")
    with pytest.raises(CoresetError, match=r"model me/far .* cannot be reached"):
        score(DATASET, model="me/far")


def test_parquet_and_saved_directories_have_the_same_digest():
    Path("tables").mkdir()
    Path("tables/train.parquet").write_bytes(factories.encode_parquet(DATASET))
    DATASET.save_to_disk("dataset")
    DatasetDict(train=DATASET).save_to_disk("dict")
    assert {open_source(path).digest for path in ("tables", "dataset", "dict")} == {open_source(DATASET).digest}


def test_parquet_file_may_store_plain_bytes_or_paths():
    images = factories.get_image_bytes(DATASET)
    paths = [f"files/{row}.png" for row in range(12)]
    Path("files").mkdir()
    for path, image in zip(paths, images, strict=True):
        Path(path).write_bytes(image)
    for cells in (images, paths):
        pd.DataFrame({"photo": cells, "label": list(DATASET["label"])}).to_parquet("table.parquet")
        assert open_source("table.parquet").digest == open_source(DATASET).digest


def test_webdataset_export_contains_no_local_path(quick):
    members = {}
    for row in range(12):
        members[f"{row}.png"] = factories.make_image_bytes(row, row)
        members[f"{row}.cls"] = str(row % 3).encode()
    Path("wds").mkdir()
    Path("wds/train-0.tar").write_bytes(encode_tar(members))
    prune("wds", keep=0.5, **quick)
    coreset = datasets.load_dataset("runs/wds/coreset", split="train")
    assert len(coreset) == 6
    assert set(coreset["__url__"]) == {"train-0.tar"}


def test_one_tar_file_per_class_is_not_read_as_webdataset():
    Path("train").mkdir()
    Path("1.png").write_bytes(factories.make_image_bytes(0, 0))
    for name in factories.CLASS_NAMES:
        with tarfile.open(f"train/{name}.tar", "w") as archive:
            archive.add("1.png")
    with pytest.raises(CoresetError, match="unpack"):
        open_source("train")
