"""The callback on multi-hot labels."""

import datasets
import numpy as np
import pytest
import torch

from hf_coreset import CoresetCallback, select
from tests.support import factories, oracle
from tests.support.callback_training import MULTI_HOT, PIXELS, assert_same_weights, train_model

CLASS_LISTS = [vector.nonzero()[:, 0].tolist() for vector in MULTI_HOT]
NAME_LISTS = [[factories.CLASS_NAMES[index] for index in classes] for classes in CLASS_LISTS]
LABEL_FORMATS = {
    "multi-hot vectors": {"labels": MULTI_HOT.tolist()},
    "lists of names": {"tags": NAME_LISTS},
    "delimited names": {"finding": ["|".join(names) for names in NAME_LISTS]},
    "one column per class": dict(zip(factories.CLASS_NAMES, MULTI_HOT.T.int().tolist(), strict=True)),
}


def convert_to_multi_hot(batch):
    row_indices = [int(name) for name in batch["name"]]
    return {"pixel_values": torch.tensor(batch["pixel_values"]), "labels": MULTI_HOT[row_indices]}


def test_multi_label_scores_use_binary_cross_entropy():
    assert set(map(len, CLASS_LISTS)) == {0, 1, 2, 3}
    dataset = torch.utils.data.StackDataset(pixel_values=PIXELS, labels=MULTI_HOT)
    model = factories.make_resnet()
    callback = CoresetCallback()
    reference = oracle.ReferenceRecorder(model, PIXELS, MULTI_HOT)
    assert_same_weights(train_model([callback, reference], model, dataset), train_model([], dataset=dataset))
    scored = callback.attach(dataset)
    expected = reference.compute_history_scores(2) | reference.compute_snapshot_scores(factories.make_resnet(), 1, 2, 3)
    oracle.assert_scores(scored, expected)
    assert list(scored["label"]) == CLASS_LISTS
    assert callback.coreset(keep=0.5).indices == list(select(scored, keep=0.5)["row"])


@pytest.mark.parametrize("label_format", LABEL_FORMATS)
def test_label_columns_are_matched_in_every_format(label_format):
    columns = {"pixel_values": PIXELS, "name": [str(row) for row in range(50)]} | LABEL_FORMATS[label_format]
    dataset = datasets.Dataset.from_dict(columns).with_transform(convert_to_multi_hot)
    callback = CoresetCallback(["du"])
    train_model([callback], dataset=dataset, arguments={"remove_unused_columns": False})
    kept_names = list(callback.coreset(keep=0.5).with_format(None)["name"])
    assert len(kept_names) == 25
    assert kept_names == list(select(callback.attach(dataset), keep=0.5)["name"])
    assert kept_names == list(select(callback.save("run", dataset), keep=0.5)["train"]["name"])

    class_names = factories.read_manifest("run")["source"]["classes"]["names"]
    output_names = ["0", "1", "2"] if label_format == "multi-hot vectors" else factories.CLASS_NAMES
    expected = [output_names[np.bincount(outputs).argmax()] for outputs in callback.dynamics.read("predicted").T]
    assert [class_names[index] for index in factories.read_score_table("run")["predicted"]] == expected
