"""`CoresetCallback.save` writes a run directory, including the held-out splits."""

import numpy as np
import pytest
import torch
from datasets import DatasetDict, Value, concatenate_datasets

from hf_coreset import CoresetCallback, CoresetError, audit, compare, report, select
from hf_coreset.errors import CoresetWarning
from tests.support import factories
from tests.support.callback_training import DATASET, TORCH_DATASET, train_model

TRAIN = factories.make_dataset(30)
HELD_OUT = factories.make_dataset(18, seed=1)
LEAKED_ROWS = [4, 11]
LEAKY = concatenate_datasets([HELD_OUT, TRAIN.select(LEAKED_ROWS)])


def convert_to_tensors(batch):
    pixels = [torch.tensor(np.array(image)).permute(2, 0, 1) / 255 for image in batch["img"]]
    return {"pixel_values": pixels, "labels": batch["label"]}


def train_callback(eval_dataset=None):
    callback = CoresetCallback(["du"])
    arguments = {"num_train_epochs": 3, "remove_unused_columns": False}
    dataset = TRAIN.with_transform(convert_to_tensors)
    train_model([callback], dataset=dataset, arguments=arguments, eval_dataset=eval_dataset)
    return callback


def get_split_sizes(run):
    return select(run, keep=1.0, export=False).num_rows


def test_audit_and_compare_use_saved_eval_dataset(quick, capsys):
    run = train_callback(LEAKY.with_transform(convert_to_tensors)).save("run", TRAIN)
    audited = audit(run, feature_model=quick["model"], feature_size=16)
    assert factories.get_image_bytes(audited["validation"]) == factories.get_image_bytes(LEAKY)
    assert [row for row, flag in enumerate(audited["train"]["audit_flag"]) if flag == "leak"] == LEAKED_ROWS
    compare(run, keep=0.5, seeds=1, **quick)
    assert "18 validation rows" in capsys.readouterr().out
    assert not (run / "holdout").exists()


@pytest.mark.parametrize("train_name", ["train", "fold_a"])
def test_save_keeps_every_split_of_a_dataset_dict(train_name):
    splits = DatasetDict({"test": HELD_OUT, train_name: TRAIN, "extra": factories.make_dataset(30, seed=2)})
    run = train_callback(LEAKY).save("run", splits)
    assert select(run, keep=0.5).num_rows == {"test": 18, train_name: 15, "extra": 30}


def test_save_rejects_a_dataset_dict_without_the_trained_split():
    with pytest.raises(CoresetError, match="18 rows instead of 30"):
        train_callback().save("run", DatasetDict(train=HELD_OUT, test=LEAKY))


def test_save_names_each_of_several_eval_datasets():
    run = train_callback({"test": HELD_OUT, "night": LEAKY}).save("run", DatasetDict(train=TRAIN))
    assert get_split_sizes(run) == {"train": 30, "test": 18, "validation_night": 20}


def test_save_omits_an_eval_dataset_of_training_rows(capsys):
    run = train_callback({"train": TRAIN.shuffle(0).take(9), "val": HELD_OUT}).save("run", TRAIN)
    assert get_split_sizes(run) == {"train": 30, "val": 18}
    assert "only training rows" in capsys.readouterr().out


def test_eval_dataset_adds_no_column_to_the_run():
    run = train_callback(HELD_OUT.add_column("cached", [0.5] * 18)).save("run", TRAIN)
    assert "cached" not in select(run, keep=0.5)["train"].column_names
    assert get_split_sizes(run) == {"train": 30, "validation": 18}


@pytest.mark.parametrize(
    "eval_dataset",
    [
        HELD_OUT.remove_columns("img"),
        HELD_OUT.cast_column("label", Value("string")),
        torch.utils.data.Subset(HELD_OUT, range(9)),
    ],
    ids=["no image column", "other label type", "torch dataset"],
)
def test_save_warns_about_an_eval_dataset_that_it_cannot_store(eval_dataset):
    callback = train_callback(eval_dataset)
    with pytest.warns(CoresetWarning, match="DatasetDict"):
        callback.save("run", TRAIN)
    assert get_split_sizes("run") == {"train": 30}


def test_torch_dataset_is_saved_as_row_indices_and_labels():
    callback = CoresetCallback()
    train_model([callback])
    callback.save("out", TORCH_DATASET)  # This is also the Trainer's `output_dir`.
    expected = select(callback.attach(TORCH_DATASET), keep=0.2)
    assert list(select("out", keep=0.2)["train"]["row"]) == list(expected["row"])
    assert "Easiest" in report("out").read_text()


def test_interrupted_save_can_be_repeated(monkeypatch):
    callback = CoresetCallback()
    train_model([callback], dataset=DATASET)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("pyarrow.parquet.write_table", lambda *args, **kwargs: 1 / 0)
        callback.save("out", DATASET)
    assert len(select(callback.save("out", DATASET), keep=1)["train"]) == len(DATASET)
