"""Load datasets from the mock Hub with the real client."""

import io
import json
import zipfile
from pathlib import Path

import datasets
import pyarrow as pa
import pytest
from huggingface_hub import constants

from hf_coreset.data.hub_tree import CONVERTED_REVISION, load_with_datasets, open_hub_dataset
from hf_coreset.data.loading import load_splits
from hf_coreset.data.provenance import trace_memory_provenance
from hf_coreset.data.reading_version import READING_VERSION, StoredReadingOptions
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import format_flag
from tests.support import factories
from tests.support.hub_factories import (
    CARD,
    add_source_repo,
    encode_tar,
    get_complete_downloads,
    make_parquet_shards,
    make_repo_id,
    make_tar_shards,
)
from tests.support.hub_loading import open_source, read_train_images
from tests.support.mock_hub import ErrorResponse


@pytest.mark.parametrize("make_shards", [make_parquet_shards, make_tar_shards])
def test_rows_match_load_dataset_and_splits_download_lazily(make_shards, hub):
    name = add_source_repo(hub, make_shards, shard_count=3)
    source = open_source(name)
    assert get_complete_downloads(hub) == []
    images = read_train_images(source)
    assert len(get_complete_downloads(hub)) == 3
    assert not any("test" in path for path in get_complete_downloads(hub))
    expected = datasets.load_dataset(name, split="train")
    assert images == factories.get_image_bytes(expected, source.image_column)
    assert source.targets.single_labels.tolist() == list(expected[source.label_column])
    assert (source.provenance.revision, source.provenance.license) == (
        hub.repos[name].head,
        {"license": "cc-by-sa-4.0"},
    )


def test_legacy_name_resolves_to_canonical_id(hub):
    name = add_source_repo(hub)
    legacy_name = name.partition("/")[2]
    hub.redirects[legacy_name] = name
    source = open_source(legacy_name)
    assert source.provenance.hub_name == name
    assert read_train_images(source) == factories.get_image_bytes(factories.make_dataset())


def test_hub_image_directory_is_parsed_like_a_local_one(hub):
    paths = [f"{factories.CLASS_NAMES[row % 3]}/{'test_' * (row < 6)}{row}.png" for row in range(24)]
    files = {path: factories.make_image_bytes(row, row) for row, path in enumerate(paths)}
    name = make_repo_id()
    hub.add_repo(name, files)
    source = open_source(name)
    assert list(source.splits) == ["train"]
    assert get_complete_downloads(hub) == []
    assert read_train_images(source) == [files[path] for path in sorted(files)]
    assert [source.targets.format_label(row) for row in range(24)] == [path.partition("/")[0] for path in sorted(files)]


@pytest.mark.parametrize("layout", ["label file", "zip files"])
def test_images_with_label_file_or_in_zip_archives_are_loaded(layout, hub):
    labels = {f"{row:02d}.png": ["None", "NA", "mild"][row % 3] for row in range(9)}
    files = {}
    for split in ("train", "test"):
        if layout == "label file":
            files |= {f"{split}/{file}": factories.make_image_bytes(0, row) for row, file in enumerate(labels)}
            lines = ["file_name,label", *map(",".join, labels.items())]
            files[f"{split}/metadata.csv"] = "\n".join(lines).encode()
        else:
            buffer = io.BytesIO()
            with zipfile.ZipFile(buffer, "w") as archive:
                for row, (file, label) in enumerate(labels.items()):
                    archive.writestr(f"{split}/{label}/{file}", factories.make_image_bytes(0, row))
            files[f"data/{split}.zip"] = buffer.getvalue()
    name = make_repo_id()
    hub.add_repo(name, files)
    source = open_source(name)
    labels_by_image = {image: source.targets.format_label(row) for row, image in enumerate(read_train_images(source))}
    assert labels_by_image == {factories.make_image_bytes(0, row): label for row, label in enumerate(labels.values())}
    assert set(source.splits) == {"train", "test"}


def test_offline_load_rejects_a_different_cached_commit(hub, monkeypatch):
    name = make_repo_id()
    repo = hub.add_repo(name, {"train.csv": b"image,label\na.png,0\n"})
    old_revision = open_hub_dataset(name, None)
    repo.add_commit(repo.files | {"train.csv": b"image,label\nb.png,1\n"})
    assert load_with_datasets(open_hub_dataset(name, None), None)["train"][0]["label"] == 1
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    with pytest.raises(CoresetError, match=f"Expected commit {old_revision.commit[:7]}"):
        load_with_datasets(old_revision, None)


def test_paginated_file_listing_is_read_completely(hub):
    name = make_repo_id()
    hub.add_repo(name, {f"{factories.CLASS_NAMES[row % 3]}/{row}.png": b"" for row in range(1100)})
    assert open_source(name).train.row_count == 1100


def test_parquet_conversion_separates_configs_and_notes_partial_splits(hub):
    name = make_repo_id()
    repo = hub.add_repo(name, {"README.md": CARD, f"{name.partition('/')[2]}.py": b""})
    converted_files = {
        "full/train/0000.parquet": factories.make_dataset(12),
        "small/partial-train/0000.parquet": factories.make_dataset(6),
    }
    repo.add_commit(
        {path: factories.encode_parquet(rows) for path, rows in converted_files.items()}, CONVERTED_REVISION
    )
    with pytest.raises(CoresetError, match=f"loading script.*--revision {CONVERTED_REVISION}"):
        open_source(name)
    with pytest.raises(CoresetError, match=r"--dataset-config with one of: full, small"):
        open_source(name, revision=CONVERTED_REVISION)
    full, small = (
        open_source(name, revision=CONVERTED_REVISION, dataset_config=config_name) for config_name in ("full", "small")
    )
    assert (len(read_train_images(full)), len(read_train_images(small))) == (12, 6)
    assert not full.provenance.notes
    assert "partial" in small.provenance.notes[0]
    assert full.provenance.license == {"license": "cc-by-sa-4.0"}
    assert "@misc{toys" in full.provenance.citation


@pytest.mark.parametrize("outage", ["offline", 429, 503])
@pytest.mark.parametrize("cached_by", ["hf_coreset", "datasets"])
def test_cached_dataset_opens_at_its_commit_during_an_outage(outage, cached_by, hub, sleep_durations, monkeypatch):
    name = add_source_repo(hub)
    repo = hub.repos[name]
    old_commit = repo.head
    repo.add_commit(repo.files | make_parquet_shards(factories.make_dataset(9, seed=5), "train", 1))
    for revision in (old_commit, None):
        if cached_by == "datasets":
            datasets.load_dataset(name, revision=revision)
        else:
            read_train_images(open_source(name, revision=revision))
    if outage == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    else:
        hub.outage = ErrorResponse(outage)
    for revision, commit, row_count in ((old_commit, old_commit, 60), (None, repo.head, 9)):
        source = open_source(name, revision=revision)
        assert (source.provenance.revision, len(read_train_images(source))) == (commit, row_count)
        assert source.provenance.license == {"license": "cc-by-sa-4.0"}
    assert sleep_durations == []
    with pytest.raises(CoresetError, match=r"cannot be reached|returned HTTP"):
        open_source(name, revision="f" * 40)


def test_only_an_unmodified_dataset_is_identified_as_its_hub_source(hub):
    name = add_source_repo(hub, shard_count=2)
    loaded = datasets.load_dataset(name)
    provenance = trace_memory_provenance(loaded)
    assert (provenance.hub_name, provenance.revision) == (name, hub.repos[name].head)
    train = loaded["train"]
    for derived in (
        train.shuffle(0),
        train.select(range(30)),
        train.filter(bool, input_columns="label"),
        train.map(lambda label: {"label": 2 - label}, input_columns="label"),
        datasets.concatenate_datasets([train, loaded["test"]]),
        datasets.load_dataset(name, split="train", keep_in_memory=True),
        datasets.load_dataset(name, split="train", data_files="data/train-00001-*"),
    ):
        provenance = trace_memory_provenance({"train": derived})
        assert (provenance.hub_name, provenance.derived_from) == (None, [name])
        assert provenance.license == {"license": "cc-by-sa-4.0"}


def test_unidentified_hub_source_is_not_treated_as_local_data(tmp_path):
    uncached_dataset = factories.make_dataset(6)
    uncached_dataset.info.dataset_name = "never_cached"
    assert trace_memory_provenance({"train": uncached_dataset}).has_unknown_hub_source
    directory = str(factories.write_class_directories(tmp_path / "pets"))
    for local_dataset in (
        factories.make_dataset(6),
        datasets.load_dataset(directory, split="train", keep_in_memory=True),
    ):
        provenance = trace_memory_provenance({"train": local_dataset})
        assert not provenance.has_unknown_hub_source
        assert not provenance.hub_sources


def add_webdataset(hub, make_extra_files):
    files = {}
    for row in range(12):
        sample = {"png": factories.make_image_bytes(row, row), "cls": str(row % 3).encode(), **make_extra_files(row)}
        files |= {f"{row}.{extension}": content for extension, content in sample.items()}
    name = make_repo_id()
    hub.add_repo(name, {"train-0.tar": encode_tar(files)})
    return name


def test_webdataset_json_keeps_keys_and_types_of_late_rows(hub):
    notes = [{"size": row} if row < 10 else {"size": 0.5, "late": [{"a": "b"}]} for row in range(12)]
    source = open_source(add_webdataset(hub, lambda row: {"json": json.dumps(notes[row]).encode()}))
    assert list(source.train.to_dataset()["json"]) == notes
    assert len(source.load_index("train")) == 12
    assert pa.types.is_integer(source.read_labels("train").type)


@pytest.mark.parametrize(
    ("make_extra_files", "expected_message"),
    [
        (lambda row: {"txt": b"late"} if row > 9 else {}, "only some rows have txt"),
        (lambda row: {"json": b"0.5" if row > 9 else b"1"}, "int64 and later double"),
        (lambda row: {"id": b"x" if row > 9 else b"1"}, r"Cannot read the \.id files"),
    ],
)
def test_webdataset_with_inconsistent_values_is_rejected(make_extra_files, expected_message, hub):
    with pytest.raises(CoresetError, match=expected_message):
        open_source(add_webdataset(hub, make_extra_files)).load_index("train")


@pytest.mark.parametrize(
    ("argument", "suggestion"),
    [
        ("animals/pest", "Did you mean animals/pets"),
        ("aminals/pets", "Did you mean animals/pets"),
        ("aminals", "Did you mean animals"),
        ("animals/pets/rde", "Check the path"),
        ("data/missing", "Check the path"),
        ("elsewhere/train.parquet", "Check the path"),
        ("my photos", "Check the path"),
    ],
)
def test_mistyped_relative_path_is_not_sent_to_the_hub(argument, suggestion, hub):
    factories.write_class_directories("animals/pets", 1)
    Path("data").mkdir()
    hub.reset()
    with pytest.raises(CoresetError, match=f"was not found. {suggestion}"):
        open_source(argument)
    assert hub.requests == []


def test_hub_name_that_resembles_a_local_path_can_be_loaded(hub):
    for name in ("others/cifar10", "others/birds"):
        hub.add_repo(name, make_parquet_shards(factories.make_dataset(6), "train", 1))
    for directory in ("others/cifar100", "others/bird"):
        Path(directory).mkdir(parents=True)
    assert open_source("others/cifar10").train.row_count == 6
    with pytest.raises(CoresetError, match="--revision main"):
        open_source("others/birds")
    assert open_source("others/birds", revision="main").train.row_count == 6


def test_dataset_without_splits_raises_coreset_error(hub):
    with pytest.raises(CoresetError, match="at least one split"):
        open_source(datasets.DatasetDict())
    card = b"---\nconfigs:\n- {config_name: default, data_files: 'missing/*'}\n---\n"
    name = make_repo_id()
    hub.add_repo(name, {"README.md": card, "train.parquet": factories.encode_parquet(factories.make_dataset(6))})
    with pytest.raises(CoresetError, match=name):
        open_source(name)


@pytest.mark.parametrize(
    "options", [{"ignore": ["notes.txt"]}, {"labels": ["train.csv"]}, {"label_from_name": "(.)"}], ids=str
)
def test_directory_options_are_rejected_for_load_dataset_formats_unless_reopening(options, hub):
    name = make_repo_id()
    hub.add_repo(name, {"train.csv": b"image,label\na.png,0\n", "notes.txt": b"text"})
    with pytest.raises(CoresetError, match=f"{format_flag(*options)} is for a directory of images"):
        open_source(name, **options)
    stored_options = StoredReadingOptions(**options, reading_version=READING_VERSION)
    assert load_splits(name, stored_options, Path()).splits["train"].row_count == 1


def test_shards_in_a_zip_file_are_read_but_not_streamed(hub):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("train.parquet", factories.encode_parquet(factories.make_dataset(6)))
    name = make_repo_id()
    hub.add_repo(name, {"data.zip": buffer.getvalue()})
    assert len(read_train_images(open_source(name))) == 6
    with pytest.raises(CoresetError, match="--stream reads Parquet"):
        open_source(name, stream=True)
