"""In a stock Trainer, the callback computes the reference scores and leaves the weights bit-identical."""

import datasets
import numpy as np
import peft
import pytest
import torch
from torch.nn import functional
from transformers import Trainer

from hf_coreset import CoresetCallback
from tests.support import factories, oracle
from tests.support.callback_training import (
    DATASET,
    TORCH_DATASET,
    KeywordInputTrainer,
    StopAtStep,
    assert_same_weights,
    make_reference,
    train_model,
)


class PositionalInputTrainer(Trainer):
    """Passes a clone of the pixels to the model by position, and removes the labels from the batch."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return functional.cross_entropy(model(inputs["pixel_values"].clone()).logits, inputs.pop("labels"))


class OutOfMemoryTrainer(Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        if len(inputs["labels"]) > 6:
            raise RuntimeError("CUDA out of memory.")
        return super().compute_loss(model, inputs, *args, **kwargs)


def make_frozen_resnet():
    model = factories.make_resnet()
    model.resnet.embedder.requires_grad_(False)
    return model


def make_lora_vit():
    config = peft.LoraConfig(r=2, target_modules="all-linear", modules_to_save=["classifier"])
    return peft.get_peft_model(factories.make_vit(), config)


def compute_weighted_loss(outputs, labels, num_items_in_batch=None):
    return functional.cross_entropy(outputs.logits, labels, torch.tensor([1.0, 2.0, 3.0]))


def collate_with_padding(items):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(item["input_ids"]) for item in items], batch_first=True)
    labels = torch.tensor([item["label"] for item in items])
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


TRAINING_CASES: dict[str, dict] = {
    "datasets.Dataset": {"dataset": DATASET},
    "dropout": {"make_model": factories.make_vit},
    "defaults": {"arguments": {"num_train_epochs": 3, "learning_rate": 5e-5, "save_strategy": "steps"}},
    "accumulation": {"arguments": {"gradient_accumulation_steps": 3}},
    "drop_last": {"arguments": {"dataloader_drop_last": True, "num_train_epochs": 5}},
    "max_steps": {"arguments": {"max_steps": 31}},
    "early stop": {"arguments": {"num_train_epochs": 12}, "callbacks": [StopAtStep(45)]},
    "forked workers": {"arguments": {"dataloader_num_workers": 1}},
    "spawned persistent workers": {
        "arguments": {
            "dataloader_num_workers": 1,
            "dataloader_persistent_workers": True,
            "dataloader_multiprocessing_context": "spawn",
        }
    },
    "label smoothing": {"arguments": {"label_smoothing_factor": 0.1}},
    "compute_loss_func": {"compute_loss_func": compute_weighted_loss},
    "compute_loss by keyword": {"trainer_class": KeywordInputTrainer},
    "compute_loss by position": {"trainer_class": PositionalInputTrainer},
    "bf16": {"arguments": {"bf16": True, "use_cpu": True}},
    "activation checkpointing": {"make_model": factories.make_vit, "arguments": {"activation_checkpointing": True}},
    "auto_find_batch_size": {"trainer_class": OutOfMemoryTrainer, "arguments": {"auto_find_batch_size": True}},
    "evaluation": {
        "arguments": {"eval_strategy": "steps", "eval_steps": 3},
        "eval_dataset": torch.utils.data.Subset(TORCH_DATASET, range(9)),
    },
    "frozen layers": {"make_model": make_frozen_resnet},
    "lora": {"make_model": make_lora_vit},
}


@pytest.mark.parametrize("case", TRAINING_CASES)
def test_scores_match_reference_and_weights_are_identical(case):
    options = dict(TRAINING_CASES[case])
    make_model = options.pop("make_model", factories.make_resnet)
    other_callbacks = options.pop("callbacks", [])
    model = make_model()
    callback = CoresetCallback(score_epoch=2)
    reference = make_reference(model)
    train_model([*other_callbacks, callback, reference], model, **options)
    assert_same_weights(model, train_model(other_callbacks, make_model(), **options))
    window = max(2, len(reference.logits) // 2)
    expected = reference.compute_history_scores(window) | reference.compute_snapshot_scores(make_model(), 2)
    oracle.assert_scores(callback.attach(options.get("dataset", TORCH_DATASET)), expected)


def test_compiled_model_matches_eager_model():
    compiled = CoresetCallback()
    eager = CoresetCallback()
    arguments = {"torch_compile": True, "torch_compile_backend": "eager", "num_train_epochs": 3}
    model = train_model([compiled], arguments=arguments)
    assert_same_weights(model, train_model([eager], arguments={"num_train_epochs": 3}))
    expected = {name: factories.read_column(eager.attach(DATASET), name) for name in ("du", "grand")}
    oracle.assert_scores(compiled.attach(DATASET), expected)


def test_padded_text_scores_match_reference():
    rng = np.random.default_rng(0)
    texts = [[1 + row, *rng.integers(1, 20, rng.integers(2, 8)).tolist()] for row in range(19)]
    labels = [row % 3 for row in range(19)]
    dataset = datasets.Dataset.from_dict({"input_ids": texts, "label": labels, "note": ["x"] * 19})
    model = factories.make_bert()
    callback = CoresetCallback(score_epoch=1)
    reference = oracle.ReferenceRecorder(model, texts, labels, "input_ids")
    with pytest.warns(UserWarning, match="many times slower"):  # BERT branches on its attention mask.
        train_model([callback, reference], model, dataset, data_collator=collate_with_padding)
    assert_same_weights(model, train_model([], factories.make_bert(), dataset, data_collator=collate_with_padding))
    expected = reference.compute_history_scores(2) | reference.compute_snapshot_scores(factories.make_bert(), 1)
    oracle.assert_scores(callback.attach(dataset), expected)


@pytest.mark.parametrize("epoch", [0, 4])
def test_snapshot_at_initialization_or_after_last_epoch(epoch):
    model = factories.make_resnet()
    callback = CoresetCallback(["el2n", "grand"], score_epoch=epoch)
    reference = make_reference(model)
    assert_same_weights(train_model([callback, reference], model), train_model([]))
    scored = callback.attach(DATASET)
    assert scored.column_names[:5] == ["pixel_values", "label", "el2n", "grand", "auto_priority"]
    oracle.assert_scores(scored, reference.compute_snapshot_scores(factories.make_resnet(), epoch))


@pytest.mark.parametrize(
    ("score_epoch", "epochs", "stop_step", "expected_epochs"),
    [(None, 3, None, (1, 2, 3)), ([3, 0], 3, None, (0, 3)), (None, 8, 21, (2, 3)), (None, 8, 28, (2, 4))],
)
def test_snapshot_scores_are_means_over_score_epochs(score_epoch, epochs, stop_step, expected_epochs):
    """An epoch has 7 steps. An early stop replaces the remaining default epochs with the last weights."""
    model = factories.make_resnet()
    callback = CoresetCallback(score_epoch=score_epoch)
    reference = make_reference(model)
    train_model([callback, reference, StopAtStep(stop_step)], model, arguments={"num_train_epochs": epochs})
    assert (callback.score_epochs, callback.score_epoch) == (expected_epochs, expected_epochs[-1])
    expected = reference.compute_snapshot_scores(factories.make_resnet(), *expected_epochs)
    oracle.assert_scores(callback.attach(DATASET), expected)


def test_stop_before_default_score_epoch_scores_last_weights():
    model = factories.make_resnet()
    callback = CoresetCallback()
    reference = make_reference(model)
    with pytest.warns(UserWarning, match="last weights"):
        train_model([callback, reference, StopAtStep(28)], model, arguments={"num_train_epochs": 20})
    assert callback.score_epoch == 4
    expected = reference.compute_history_scores(2) | reference.compute_snapshot_scores(factories.make_resnet(), 4)
    oracle.assert_scores(callback.attach(DATASET), expected)


def test_stop_before_explicit_score_epoch_leaves_snapshot_columns_null():
    callback = CoresetCallback(score_epoch=10)
    train_model([callback, StopAtStep(28)], arguments={"num_train_epochs": 20})
    with pytest.warns(UserWarning, match="too few for el2n and grand"):
        scored = callback.attach(DATASET)
    assert callback.window == 2
    assert set(scored["el2n"]) == {None}
    assert None not in list(scored["du"])


def test_two_callbacks_record_the_same_scores():
    first = CoresetCallback(["du"])
    second = CoresetCallback()
    train_model([first, second])
    assert list(first.attach(DATASET)["du"]) == list(second.attach(DATASET)["du"])
