"""`CoresetCallback.attach` and `CoresetCallback.coreset`."""

import warnings

import numpy as np
import pytest
import torch
from transformers import Trainer, default_data_collator

from hf_coreset import CoresetCallback, CoresetError, load_dynamics, report, select
from tests.support import factories
from tests.support.callback_training import DATASET, LABELS, TORCH_DATASET, train_model

SHUFFLED = DATASET.add_column("confidence", [0.5] * 50).add_column("id", list(range(50))).shuffle(0)


@pytest.fixture(scope="module")
def trained_callback(tmp_path_factory):
    """A callback that has recorded `SHUFFLED`, which has a column with the name of a score."""
    callback = CoresetCallback()
    train_model([callback], dataset=SHUFFLED, arguments={"output_directory": tmp_path_factory.mktemp("out")})
    return callback


def test_attach_before_training_is_rejected():
    with pytest.raises(CoresetError, match="Nothing was recorded"):
        CoresetCallback().attach(DATASET)


def test_attach_rejects_other_rows():
    callback = CoresetCallback(["du"])
    train_model([callback], dataset=DATASET)
    first, second = np.flatnonzero(factories.read_column(DATASET, "label") == 0)[:2]
    swapped = DATASET.select([{first: second, second: first}.get(row, row) for row in range(50)])
    for other in (DATASET.shuffle(0), DATASET.take(49), factories.make_tensor_dataset(seed=1), swapped, TORCH_DATASET):
        with pytest.raises(CoresetError, match="not the dataset that was trained on"):
            callback.attach(other)


def test_attach_and_save_accept_shuffled_transformed_dataset():
    def convert_to_tensors(batch):
        pixels = [torch.tensor(np.array(image)).permute(2, 0, 1) / 255 for image in batch["img"]]
        return {"pixel_values": pixels, "labels": [factories.CLASS_NAMES.index(name) for name in batch["color"]]}

    raw = factories.make_dataset(30)
    colors = [factories.CLASS_NAMES[label] for label in raw["label"]]
    raw = raw.add_column("color", colors).remove_columns("label").shuffle(0)
    dataset = raw.with_transform(convert_to_tensors)
    callback = CoresetCallback()
    train_model([callback], dataset=dataset, arguments={"remove_unused_columns": False, "num_train_epochs": 8})
    scored = callback.attach(dataset)
    assert factories.get_image_bytes(scored) == factories.get_image_bytes(raw)
    assert len(select(scored, keep=0.5)) == 15

    callback.save("run", dataset)
    assert list(select("run", keep=0.5)["train"]["du"]) == list(select(scored, keep=0.5)["du"])
    assert "Most uncertain" in report("run").read_text()
    assert load_dynamics("run")[0].read("probability").shape == (8, 30)
    table = factories.read_score_table("run")
    # The model's output indices follow `CLASS_NAMES`, but the run's class indices are sorted by name.
    assert np.mean(np.equal(table["label"], table["predicted"])) > 0.8
    with pytest.raises(CoresetError, match="has files"):
        callback.save("run", dataset)


@pytest.mark.parametrize(
    "options",
    [{}, {"keep": 0.5}, {"keep": 0.2, "by": "grand"}, {"keep_rows": 7, "strategy": "random", "seed": 3}, {"by": "id"}],
)
def test_coreset_matches_select(trained_callback, options):
    expected = select(trained_callback.attach(SHUFFLED.remove_columns("confidence")), **options)
    coreset = trained_callback.coreset(**options)
    assert coreset[:]["id"].tolist() == list(expected["id"])
    assert coreset.column_names == SHUFFLED.column_names
    assert coreset.format == SHUFFLED.format


@pytest.mark.parametrize(
    ("options", "message"),
    [({"keep": "auto"}, "callback.save"), ({"keep": 2}, "keep"), ({"name": "a"}, "does not apply")],
)
def test_coreset_rejects_unsupported_options(trained_callback, options, message):
    with pytest.raises(CoresetError, match=message):
        trained_callback.coreset(**options)


def test_coreset_of_torch_dataset_is_a_subset():
    callback = CoresetCallback()
    arguments = factories.make_training_arguments()
    trainer = Trainer(factories.make_resnet(), arguments, train_dataset=TORCH_DATASET, callbacks=[callback])
    trainer.train()
    trainer.train_dataset = coreset = callback.coreset(keep=0.4)
    assert coreset.dataset is TORCH_DATASET
    assert coreset.indices == list(select(callback.attach(TORCH_DATASET), keep=0.4)["row"])
    assert callback.coreset(keep=0.2).dataset is TORCH_DATASET
    trainer.train()
    assert len(callback.attach(coreset)) == 20


def test_coreset_uses_dataset_of_custom_data_loader():
    subset = torch.utils.data.Subset(TORCH_DATASET, range(20, 50))

    class SubsetTrainer(Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(subset, 8, shuffle=True, collate_fn=default_data_collator)

    callback = CoresetCallback(["du"])
    train_model([callback], trainer_class=SubsetTrainer)
    assert callback.coreset(keep=0.5).dataset is subset


def test_coreset_needs_no_label_column():
    def parse_labels(batch):
        return {"pixel_values": torch.tensor(batch["pixel_values"]), "labels": [int(name[0]) for name in batch["name"]]}

    file_names = [f"{label}-{row}.png" for row, label in enumerate(LABELS.tolist())]
    dataset = DATASET.remove_columns("label").add_column("name", file_names).with_transform(parse_labels)
    callback = CoresetCallback(["du"])
    train_model([callback], dataset=dataset, arguments={"remove_unused_columns": False})
    labels = callback.coreset(keep=0.5)[:]["labels"]
    assert len(labels) == 25
    assert set(labels) == {0, 1, 2}


@pytest.mark.parametrize("scores", [None, ["el2n"]])
def test_coreset_warns_only_about_chance_level_model(scores):
    dataset = torch.utils.data.StackDataset(**factories.make_tensor_dataset(120)[:])
    callback = CoresetCallback(scores)
    train_model([callback], dataset=dataset, arguments={"learning_rate": 0, "num_train_epochs": 3})
    with pytest.warns(UserWarning, match="near chance level"):
        callback.coreset(keep=0.5)
    callback = CoresetCallback(scores)
    train_model([callback], dataset=dataset)
    with warnings.catch_warnings(action="error", category=UserWarning):
        callback.coreset(keep=0.5)
