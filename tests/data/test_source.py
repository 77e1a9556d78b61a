"""`DatasetSource`: validation on opening, and the methods that derive a new source."""

from pathlib import Path

import pytest
from datasets import ClassLabel, DatasetDict

from hf_coreset import CoresetError, score
from hf_coreset.data.cache import Cache
from tests.support import factories
from tests.support.downloads import open_source

DATASET = factories.make_dataset(12)
TWO_LABEL_COLUMNS = DATASET.rename_column("label", "shape").add_column(
    "color", [0, 1] * 6, feature=ClassLabel(names=["a", "b"])
)


def replace_labels(labels):
    return factories.replace_column(DATASET, "label", labels)


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (replace_labels([[[0, 1, 4, 4]]] * 12), {}, "boxes"),
        (DATASET, {"labels": "labels.csv"}, "for a directory of images"),
        (replace_labels([0.5] * 12), {}, "regression"),
        (factories.replace_column(DATASET, "img", [[[0.0]]] * 12), {}, "type Image"),
        (TWO_LABEL_COLUMNS, {}, "shape, color. Pass --label-column"),
        (DATASET, {"label_column": "lable"}, "one of: img, label"),
        (DATASET, {"image_column": "label"}, "one of: img"),
        (DatasetDict(a=DATASET, b=DATASET), {}, "a, b. Pass --split"),
        (DATASET.to_iterable_dataset(), {}, "streaming"),
        (replace_labels([0, 1] + [None] * 10), {}, "only 2 of 12"),
        (replace_labels([1] * 12), {}, "two or more classes"),
        (DATASET.add_column("confidence", [0.5] * 12), {}, "--column-prefix"),
    ],
)
def test_unusable_dataset_is_rejected_before_training(dataset, options, message, quick, no_training):
    with pytest.raises(CoresetError, match=message):
        score(dataset, **quick, **options)
    assert not Path("runs").exists()


def test_remove_splits_does_not_modify_the_original():
    source = open_source(factories.make_splits())
    source.load_index("test")
    reduced = source.remove_splits(["test"])
    assert (list(reduced.splits), list(reduced.indexes)) == (["train"], [])
    assert (list(source.splits), list(source.indexes)) == (["train", "test"], ["test"])


def test_replace_cache_keeps_indexes_and_does_not_modify_the_original(tmp_path):
    source = open_source(DATASET)
    index = source.load_index("train")
    cache = Cache(tmp_path / "other", 10**9)
    derived = source.replace_cache(cache)
    assert derived.cache is cache
    assert derived.indexes["train"] is index
    assert source.cache is not cache


def test_attached_index_is_enforced_only_by_the_new_source():
    source = open_source(DATASET)
    other_index = open_source(factories.make_dataset(12, seed=1)).load_index("train")
    derived = source.attach_indexes({"train": other_index})
    with pytest.raises(CoresetError, match="changed after indexing"):
        list(derived.train.read_all_batches())
    assert sum(len(table) for _, table in source.train.read_all_batches()) == 12
