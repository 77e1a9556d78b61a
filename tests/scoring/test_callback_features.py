"""The callback's features, and the priorities, label errors and soft labels that come from them."""

import datasets
import numpy as np
import pytest
import torch
from torchvision.transforms.functional import to_tensor

from hf_coreset import CoresetCallback, CoresetError, audit, load_run, report, select
from hf_coreset.algorithms.reliability import estimate_reliability
from hf_coreset.options import TrainingOptions
from hf_coreset.recording import feature_file
from hf_coreset.runs.store import load_run_state
from hf_coreset.scoring import callback_results
from hf_coreset.scoring.pipeline import score_without_rows
from tests.support import factories
from tests.support.callback_training import DATASET, PIXELS, TORCH_DATASET, make_reference, train_model

ERROR_ROWS = [0, 31]
FEATURE_COLUMNS = ["auto_priority", "audit_flag", "label_quality", "suggested_label"]
ARGUMENTS = {"remove_unused_columns": False, "num_train_epochs": 6, "per_device_train_batch_size": 16}


def convert_to_tensors(batch):
    """The model's output indices follow `CLASS_NAMES`, but the dataset's classes are sorted by name."""
    labels = [factories.CLASS_NAMES.index(name) for name in batch["color"]]
    extra = {name: batch[name] for name in ("soft_label",) if name in batch}
    return {"pixel_values": list(map(to_tensor, batch["img"])), "labels": labels, **extra}


@pytest.fixture(scope="module")
def raw():
    dataset = factories.make_dataset(96)
    colors = [factories.CLASS_NAMES[(label + (row in ERROR_ROWS)) % 3] for row, label in enumerate(dataset["label"])]
    return dataset.remove_columns("label").add_column("color", colors).add_column("id", list(range(96)))


@pytest.fixture(scope="module")
def callback(raw, tmp_path_factory):
    callback = CoresetCallback()
    arguments = ARGUMENTS | {"output_directory": tmp_path_factory.mktemp("out")}
    train_model([callback], dataset=raw.with_transform(convert_to_tensors), arguments=arguments)
    return callback


def list_ids(dataset):
    return list(dataset.with_format(None)["id"])


@pytest.mark.parametrize("scores", [["el2n"], ["grand"]])
def test_features_come_from_the_first_snapshot(scores):
    model = factories.make_resnet()
    callback = CoresetCallback(scores, score_epoch=[1, 2])
    train_model([callback, reference := make_reference(model)], model, arguments={"num_train_epochs": 2})
    model.load_state_dict(reference.weights[1])
    expected = model.eval().resnet(PIXELS).pooler_output.flatten(1).detach()
    features = feature_file.load_features(callback.dynamics.directory / feature_file.FEATURES_FILE)
    assert features.dtype == np.float16
    np.testing.assert_allclose(features, expected, rtol=2e-3, atol=1e-5)


def test_label_errors_are_flagged_and_dropped_first(callback, raw):
    scored = callback.attach(raw)
    assert scored.column_names[-4:] == FEATURE_COLUMNS
    flagged = scored.filter(lambda flag: flag == "wrong_label", input_columns="audit_flag")
    assert list_ids(flagged) == ERROR_ROWS
    assert list(flagged["suggested_label"]) == [factories.CLASS_NAMES[row % 3] for row in ERROR_ROWS]
    for options in ({"keep": "clean"}, {"keep_rows": 94}):
        assert sorted({*range(96)} - {*list_ids(callback.coreset(**options))}) == ERROR_ROWS


def test_coreset_attach_and_save_agree_until_an_audit_replaces_the_features(callback, raw, model, monkeypatch):
    scored = callback.attach(raw)
    monkeypatch.setattr(callback_results, "compute_priority_column", None)  # It is computed only once.
    run = callback.save("run", raw)
    for keep in (0.25, "clean"):
        expected_ids = list_ids(callback.coreset(keep))
        assert list_ids(select(scored, keep=keep)) == list_ids(select(run, keep=keep)["train"]) == expected_ids
    saved = load_run(run)["train"]
    assert saved.select_columns(FEATURE_COLUMNS).to_dict() == scored.select_columns(FEATURE_COLUMNS).to_dict()
    assert np.argmax(saved["soft_label"][1]) == sorted(factories.CLASS_NAMES).index(raw[1]["color"])
    assert report(run).exists()
    assert (
        factories.read_manifest(run)["reliability"]
        == callback.reliability
        == estimate_reliability([callback.dynamics], 3)
    )
    audited = audit(run, feature_model=model)["train"]
    assert list(audited["label_quality"]) != list(saved["label_quality"]) and list(audited["du"]) == list(saved["du"])
    assert list(audited["auto_priority"]) != list(saved["auto_priority"])


def test_holdout_run_of_a_saved_run_uses_features_of_its_own_training(callback, raw, quick):
    run = load_run_state(callback.save("run", raw))
    holdout = score_without_rows(run, np.arange(60, 96), TrainingOptions(**quick))
    assert holdout.dataset.load_features("train").row_indices.tolist() == list(range(60))
    for values in (holdout.table.scores["auto_priority"], holdout.table.label_quality):
        assert np.flatnonzero(np.isfinite(values)).tolist() == list(range(60))


def test_findings_of_an_earlier_audit_are_kept(callback, raw):
    audited = raw.add_column("audit_flag", ["copy", *[None] * 95])
    scored = callback.attach(audited)
    assert list(scored["audit_flag"]) == list(audited["audit_flag"]) and "suggested_label" not in scored.column_names
    assert callback.attach(audited, column_prefix="new_")["new_audit_flag"][0] == "wrong_label"


def test_soft_labels_follow_the_model_outputs_and_keep_the_transform(callback):
    coreset = callback.coreset(0.5, soft_labels=True)
    assert list_ids(coreset) == list_ids(callback.coreset(0.5))
    batch = coreset[:]
    vectors = np.array(batch["soft_label"])
    np.testing.assert_allclose(vectors.sum(axis=1), 1, rtol=1e-5)
    assert vectors.argmax(axis=1).tolist() == batch["labels"] and vectors.max(axis=1).min() < 1


@pytest.mark.parametrize("dataset", [DATASET, TORCH_DATASET])
def test_soft_labels_have_one_entry_per_model_output(dataset):
    callback = CoresetCallback(["el2n"])
    train_model([callback], factories.make_resnet(num_labels=5), dataset, arguments={"num_train_epochs": 2})
    item = callback.coreset(0.5, soft_labels=True)[3]
    assert item["soft_label"].shape == (5,) and item["soft_label"][3:].sum() == 0
    assert item["soft_label"][item["label"]] > 0
    assert torch.equal(item["pixel_values"], callback.coreset(0.5)[3]["pixel_values"])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("MAX_FEATURE_DIMENSION", 4, "has 16 inputs"), ("get_free_bytes", lambda path: 100, "too little free space")],
)
def test_without_features_the_scores_select_and_a_message_says_so(name, value, message, monkeypatch, capsys):
    monkeypatch.setattr(feature_file, name, value)
    callback = CoresetCallback(["el2n"])
    train_model([callback], dataset=DATASET, arguments={"num_train_epochs": 2})
    assert capsys.readouterr().out.count(message) == 1
    assert callback.attach(DATASET).column_names == ["pixel_values", "label", "el2n"]
    assert isinstance(callback.coreset(0.5), datasets.Dataset)
    with pytest.raises(CoresetError, match="needs the model's features"):
        callback.coreset(0.5, soft_labels=True)
