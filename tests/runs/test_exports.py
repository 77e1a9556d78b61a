"""The Parquet export preserves every value of every split."""

import datetime
import tempfile
import time
from pathlib import Path

import datasets
import pyarrow.parquet as pq
import pytest
from datasets import Dataset, DatasetDict, Features, List, Value
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_coreset import CoresetError, audit, prune, select
from hf_coreset.data import parquet_writer
from tests.support import factories

TEXT_VALUES = st.sampled_from(["007", "1.10", "", "NA", "/a/scan.dcm", "/b/scan.dcm", "file:///tmp/x", "=1+1", "猫\n"])
COLUMN_TYPES = [
    (Value("string"), TEXT_VALUES),
    (Value("int64"), st.integers(-(2**63), 2**63 - 1)),
    (Value("float64"), st.floats(allow_nan=False)),
    (Value("bool"), st.booleans()),
    (Value("binary"), st.binary(max_size=4)),
    (Value("date32"), st.dates(datetime.date(1900, 1, 1))),
    (List(Value("string")), st.lists(TEXT_VALUES, max_size=2)),
    (
        {"path": Value("string"), "size": Value("int8")},
        st.fixed_dictionaries({"path": TEXT_VALUES, "size": st.integers(0, 9)}),
    ),
]


@pytest.fixture(scope="module")
def audit_options(model):
    """Options for an audit, which creates a run without training."""
    return {"feature_model": model, "feature_size": 16}


@st.composite
def generate_splits(draw):
    """Draw a DatasetDict whose splits differ in class order and in which extra columns they have."""
    column_types = draw(st.lists(st.sampled_from(COLUMN_TYPES), max_size=4))
    other_split_names = draw(
        st.lists(st.sampled_from(["test", "测试", "训练", "val-1", "val_1", "Test"]), unique=True, max_size=3)
    )
    splits = DatasetDict()
    for seed, name in enumerate(["train", *other_split_names]):
        classes = draw(st.permutations([*factories.CLASS_NAMES, *(["extra"] * draw(st.booleans()))]))
        dataset = factories.make_dataset(6, seed=seed, names=classes)
        columns = dataset.to_dict()
        features = dict(dataset.features)
        for index, (feature, values) in enumerate(column_types):
            if draw(st.booleans()):
                columns[f"c{index}"] = draw(st.lists(st.none() | values, min_size=6, max_size=6))
                features[f"c{index}"] = feature
        splits[name] = Dataset.from_dict(columns, Features(features))
    return splits


def to_dict_with_class_names(dataset):
    return dataset.to_dict() | {"label": dataset.features["label"].int2str(list(dataset["label"]))}


@settings(max_examples=15)
@given(generate_splits())
def test_export_preserves_random_schemas_and_splits(audit_options, splits):
    with tempfile.TemporaryDirectory() as run:
        audit(splits, output_dir=run, **audit_options)
        select(run, keep=1)
        loaded = datasets.load_dataset(f"{run}/coreset")
        stems = parquet_writer.assign_split_stems(splits)
        assert set(loaded) == set(stems.values()) and len(loaded) == len(splits)
        for name, source in splits.items():
            assert to_dict_with_class_names(loaded[stems[name]]).items() >= to_dict_with_class_names(source).items()


def test_conflicting_column_types_are_rejected_before_training(quick, no_training):
    splits = factories.make_splits()
    splits["train"] = splits["train"].add_column("code", list(range(60)))
    splits["test"] = splits["test"].add_column("code", ["007"] * 18)
    with pytest.raises(CoresetError, match=r"'code'.*int64.*string"):
        prune(splits, **quick)


def test_shard_size_limit_uses_actual_bytes():
    files = [{"bytes": factories.make_image_bytes(0, row, 128 if row >= 45 else 4), "path": None} for row in range(50)]
    dataset = Dataset.from_dict({"img": files}, Features(img=datasets.Image()))
    shards = list(parquet_writer.write_shards(Path("out"), "train", [dataset.data.table], dataset.features, 60_000))
    assert len(shards) > 2 and max(path.stat().st_size for path in shards) < 120_000
    assert factories.get_image_bytes(datasets.load_dataset("out")["train"]) == factories.get_image_bytes(dataset)


def test_writing_many_small_batches_takes_linear_time():
    dataset = factories.make_dataset(3000)
    batches = [dataset.data.table.slice(row, 1) for row in range(3000)]
    start_time = time.process_time()
    (shard,) = parquet_writer.write_shards(Path("out"), "train", batches, dataset.features)
    assert time.process_time() - start_time < 5  # Summing the pending batches for each one takes over 15 s.
    assert pq.read_metadata(shard).num_row_groups == 3
