"""A training that would produce wrong scores fails by its first step, with an error that names the cause."""

import pickle

import datasets
import numpy as np
import pytest
import torch
from transformers import BertForMaskedLM, BertForTokenClassification, Trainer, TrainerCallback

from hf_coreset import CoresetCallback, CoresetError
from hf_coreset.recording.batches import extract_labels
from tests.support import factories
from tests.support.callback_training import (
    DATASET,
    OutOfPlaceMixingTrainer,
    StopAtStep,
    assert_same_weights,
    train_model,
)


class InPlaceMixingTrainer(Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        inputs["pixel_values"][..., :3] = inputs["pixel_values"].flip(0)[..., :3]
        return super().compute_loss(model, inputs, *args, **kwargs)


class HookBypassingTrainer(Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        return model.forward(**inputs).loss


def replace_labels(labels):
    return factories.replace_column(DATASET.with_format(None), "label", labels)


UNSUPPORTED_CASES = {
    "mixing in place": ("changed the batch", {"trainer_class": InPlaceMixingTrainer}),
    "mixing out of place": ("changed the batch", {"trainer_class": OutOfPlaceMixingTrainer}),
    "no model call": ("nothing was recorded", {"trainer_class": HookBypassingTrainer}),
    "stream": ("stream", {"dataset": DATASET.to_iterable_dataset(), "arguments": {"max_steps": 30}}),
    "regression": ("Regression", {"dataset": replace_labels([0.5] * 50)}),
    "multi-target regression": ("Regression", {"dataset": replace_labels([[0.0, 1.0, 2.5]] * 50)}),
    "NaN": ("finite", {"dataset": DATASET.map(lambda row: {"pixel_values": row["pixel_values"] * np.nan})}),
    "two epochs": ("at least 3", {"arguments": {"num_train_epochs": 2}}),
}


@pytest.mark.parametrize("case", UNSUPPORTED_CASES)
def test_unsupported_training_fails_by_first_step(case):
    message, options = UNSUPPORTED_CASES[case]
    with pytest.raises(CoresetError, match=message):
        train_model([CoresetCallback(["du"]), StopAtStep(1, AssertionError)], **options)


@pytest.mark.parametrize("scores", [None, ["du"], ["el2n"]])
@pytest.mark.parametrize(
    ("model_class", "labels"),
    [
        (BertForMaskedLM, [5, -100, 7, 2]),
        (BertForTokenClassification, [0, 2, 1, 0]),
        (BertForTokenClassification, [0, 1, 1, 0]),
    ],
    ids=["language model", "token classification", "token labels that look multi-hot"],
)
def test_per_token_tasks_are_rejected_with_their_cause(model_class, labels, scores):
    dataset = datasets.Dataset.from_dict({"input_ids": [[5, 6, 7, 2]] * 8, "labels": [labels] * 8})
    with pytest.raises(CoresetError, match=r"per token.*token classification") as error:
        train_model([CoresetCallback(scores)], model_class(factories.make_bert().config), dataset)
    assert "regression" not in str(error.value).lower()


@pytest.mark.parametrize(
    ("labels", "cause"),
    [(torch.randint(3, (4, 8, 8)), "segmentation"), ([{"boxes": torch.zeros(1, 4)}] * 4, "object detection")],
)
def test_dense_vision_labels_are_rejected_with_their_cause(labels, cause):
    with pytest.raises(CoresetError, match=cause):
        extract_labels({"labels": labels}, ["labels"])


@pytest.mark.parametrize("attribute", ["is_fsdp_enabled", "is_deepspeed_enabled"])
def test_sharded_training_is_rejected(attribute):
    class EnableSharding(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            setattr(trainer, attribute, True)

    arguments = factories.make_training_arguments()
    callbacks = [EnableSharding(), CoresetCallback()]
    trainer = Trainer(factories.make_resnet(), arguments, train_dataset=DATASET, callbacks=callbacks)
    with pytest.raises(CoresetError, match="FSDP and DeepSpeed"):
        trainer.train()


def test_exception_in_training_step_leaves_no_hook_on_model():
    class InterruptedTrainer(Trainer):
        def compute_loss(self, *args, **kwargs):
            raise KeyboardInterrupt

    model = factories.make_resnet()
    callback = CoresetCallback()
    with pytest.raises(KeyboardInterrupt):
        train_model([callback], model, trainer_class=InterruptedTrainer)
    assert b"hf_coreset" not in pickle.dumps(model)
    assert_same_weights(train_model([], model), train_model([]))
    with pytest.raises(CoresetError, match="not finished"):
        callback.attach(DATASET)
