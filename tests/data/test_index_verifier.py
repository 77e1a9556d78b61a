"""A source that changes while a command runs is rejected by every reader, and leaves no stale cache entry."""

import shutil
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hf_coreset import CoresetError, prune, select
from hf_coreset.data import file_tree
from hf_coreset.data.cache import Cache
from hf_coreset.runs.previews import load_previews
from hf_coreset.runs.store import load_run_state
from hf_coreset.scoring import pipeline as scoring
from tests.support import factories
from tests.support.downloads import open_source
from tests.support.preprocessing import preprocess_pixels

CHANGED_MESSAGE = "changed while the command was running"


def read_all_rows(source, row_mask=None):
    shard_sizes = source.load_index("train").count_rows_per_shard(len(source.train.shards))
    return pa.concat_tables(table for _, table in source.train.read_batches(shard_sizes, row_mask=row_mask))


def write_table_of_paths(path):
    files = sorted(str(file.absolute()) for file in factories.write_class_directories("pets", 2).rglob("*.png"))
    dataset = datasets.Dataset.from_dict({"image": files, "label": [0, 1] * 3})
    pq.write_table(dataset.cast_column("image", datasets.Image()).data.table, path)
    return files


@pytest.mark.parametrize("split", ["train", "test"])
def test_images_overwritten_during_training_are_not_exported(split, quick, monkeypatch):
    factories.write_class_directories("pets/train")
    factories.write_images("pets/test", "red/a.png", "blue/b.png")
    shutil.copytree("pets", "original")
    run_scoring_trainings = scoring.run_scoring_trainings

    def train_and_overwrite(*arguments, **keywords):
        run_scoring_trainings(*arguments, **keywords)
        for seed, path in enumerate(Path("pets", split).rglob("*.png"), 1000):
            factories.write_image(path, 0, seed)

    monkeypatch.setattr(scoring, "run_scoring_trainings", train_and_overwrite)
    with pytest.raises(CoresetError, match=f"{CHANGED_MESSAGE}.*image of {split}/"):
        prune("pets", keep=0.5, audit=False, output_dir="run", **quick)
    assert not list(Path("run").glob("coreset/**/*.parquet"))

    shutil.copytree("original", "pets", dirs_exist_ok=True)
    select("run", keep=0.5)
    exported = factories.get_image_bytes(datasets.load_dataset("run/coreset", split="train"), "image")
    assert exported == [Path("original", file).read_bytes() for file in Path("run/kept.txt").read_text().split()]


def test_image_overwritten_between_hashing_and_decoding_is_not_cached():
    path = factories.write_class_directories("pets", 2) / "blue/02.png"
    original = path.read_bytes()
    source = open_source("pets")
    source.load_index("train")
    factories.write_image(path, 0, 1000)
    with pytest.raises(CoresetError, match=r"image of blue/02\.png"):
        preprocess_pixels(source)

    path.write_bytes(original)
    source = open_source("pets")
    pixels = preprocess_pixels(source).open_array()[[0]]
    np.testing.assert_array_equal(pixels[0], source.to_datasets()["train"][0]["image"])


def test_images_decoded_on_demand_are_verified():
    path = factories.write_class_directories("pets", 2) / "blue/05.png"
    source = open_source("pets").replace_cache(Cache(Path("cache").absolute(), max_bytes=0))
    pixels = preprocess_pixels(source).open_array()
    factories.write_image(path, 0, 1000)
    assert pixels[np.array([3, 0])].shape == (2, 16, 16, 3)
    with pytest.raises(CoresetError, match=r"image of blue/05\.png"):
        pixels[np.array([3, 1])]


@pytest.mark.parametrize("use_row_mask", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.slice(0, 10), "fewer than its 12"),
        (lambda table: pa.concat_tables([table, table]), "more than its 12"),
        (lambda table: table.take(list(range(11, -1, -1))), "image of"),
        (lambda table: table.set_column(1, "label", pa.array([0] * 12)), "column values of"),
    ],
)
def test_parquet_file_replaced_after_indexing_is_rejected(change, message, use_row_mask):
    table = factories.make_dataset(12).data.table
    pq.write_table(table, "data.parquet")
    source = open_source("data.parquet")
    row_mask = np.arange(12) > 3 if use_row_mask else None
    assert len(read_all_rows(source, row_mask)) == (8 if use_row_mask else 12)
    pq.write_table(change(table), "data.parquet")
    with pytest.raises(CoresetError, match=message):
        read_all_rows(source, row_mask)


def test_stored_index_is_verified_after_reopening(quick):
    prune(factories.write_class_directories("pets"), keep=0.5, audit=False, output_dir="run", **quick)
    run = load_run_state("run")
    assert len(load_previews(run, "train", [0], 16)) == 1
    Path("pets/blue/02.png").unlink()
    with pytest.raises(CoresetError, match=CHANGED_MESSAGE):
        load_previews(run, "train", [0], 16)


def test_cached_index_is_evicted_when_timestamps_hide_a_change(monkeypatch):
    monkeypatch.setattr(file_tree, "compute_digest", lambda *parts: "constant timestamps")
    path = factories.write_class_directories("pets", 2) / "blue/02.png"
    open_source("pets").load_index("train")
    factories.write_image(path, 0, 1000)
    with pytest.raises(CoresetError, match=CHANGED_MESSAGE):
        read_all_rows(open_source("pets"))
    assert read_all_rows(open_source("pets"))["image"][0].as_py()["bytes"] == path.read_bytes()


def test_converted_table_of_paths_follows_its_image_files():
    files = write_table_of_paths("table.parquet")
    for seed in (1000, 1001):
        factories.write_image(files[0], 0, seed)
        converted = open_source("table.parquet").to_datasets()["train"]
        assert factories.get_image_bytes(converted, "image")[0] == factories.make_image_bytes(0, seed)


@pytest.mark.parametrize("column_type", [pa.binary(), pa.large_binary()])
def test_index_of_binary_column_is_cached(column_type, monkeypatch):
    contents = pa.array(factories.get_image_bytes(factories.make_dataset(6)), column_type)
    pq.write_table(pa.table({"image": contents, "label": [0, 1] * 3}), "table.parquet")
    expected = open_source("table.parquet").digest
    monkeypatch.setattr("hf_coreset.data.source.index_shard", lambda *_: pytest.fail("The shard was indexed again."))
    assert open_source("table.parquet").digest == expected
