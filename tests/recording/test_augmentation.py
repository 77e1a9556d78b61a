"""Random augmentation and mixing: when they are detected, and how `clean_dataset` and `clean_collator` avoid them."""

import copy
import random

import numpy as np
import pytest
import torch
from torch.nn import functional
from transformers import TrainerCallback, default_data_collator

from hf_coreset import CoresetCallback, CoresetError
from tests.support import oracle
from tests.support.callback_training import (
    DATASET,
    LABELS,
    PIXELS,
    KeywordInputTrainer,
    StopAtStep,
    assert_same_weights,
    train_model,
)


def add_noise(batch):
    scale = random.random() + np.random.random()
    return {"pixel_values": torch.tensor(batch["pixel_values"]) + scale * torch.rand(1), "label": batch["label"]}


def collate_with_mixup(items):
    batch = default_data_collator(items)
    batch["labels"] = functional.one_hot(batch["labels"], 3).float()
    return {name: 0.7 * values + 0.3 * values.roll(1, 0) for name, values in batch.items()}


def collate_with_occasional_cutmix(items):
    batch = default_data_collator(items)
    if random.random() < 0.3:
        batch["pixel_values"][..., :3] = batch["pixel_values"][torch.randperm(len(items))][..., :3]
    return batch | {"pixel_values": batch["pixel_values"] / 2}


class AugmentingCollator:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, items):
        items = [item | {"pixel_values": item["pixel_values"] + self.rng.random()} for item in items]
        return default_data_collator(items)


class EvalProbabilityRecorder(TrainerCallback):
    """Records every row's eval-mode label probability before each step."""

    def __init__(self):
        self.probabilities = []

    def on_step_begin(self, args, state, control, model, **kwargs):
        logits = copy.deepcopy(model).eval()(PIXELS).logits.detach()
        self.probabilities.append(logits.softmax(1)[torch.arange(50), LABELS])


AUGMENTED = DATASET.with_transform(add_noise)


@pytest.mark.parametrize(
    "options", [{"scores": ["du", "el2n"]}, {"score_epoch": 1}, {"clean_view": True}, {"clean_dataset": AUGMENTED}]
)
def test_explicit_request_without_clean_view_is_rejected(options):
    with pytest.raises(CoresetError, match=r'clean_dataset=.*scores=\["du"\]'):
        train_model([CoresetCallback(**options), StopAtStep(1, AssertionError)], dataset=AUGMENTED)


def test_augmented_dataset_works_with_du_alone_or_clean_dataset():
    baseline = train_model([], dataset=AUGMENTED)
    assert_same_weights(train_model([CoresetCallback(["du"])], dataset=AUGMENTED), baseline)
    callback = CoresetCallback(clean_dataset=DATASET, score_epoch=4)
    assert_same_weights(train_model([callback], dataset=AUGMENTED), baseline)
    el2n, grand = oracle.compute_el2n_and_grand(baseline, [{"pixel_values": image[None]} for image in PIXELS], LABELS)
    oracle.assert_scores(callback.attach(AUGMENTED), {"el2n": el2n, "grand": grand})


def test_rare_augmentation_is_detected():
    def flip_rarely(batch):
        pixels = [image.flip(2) if random.random() < 0.01 else image for image in torch.tensor(batch["pixel_values"])]
        return {"pixel_values": pixels, "label": batch["label"]}

    with pytest.raises(CoresetError, match="unaugmented"):
        train_model([CoresetCallback(["el2n"])], dataset=DATASET.take(12).with_transform(flip_rarely))


def test_collator_generator_is_not_advanced():
    model = train_model([CoresetCallback(clean_collator=default_data_collator)], data_collator=AugmentingCollator())
    assert_same_weights(model, train_model([], data_collator=AugmentingCollator()))


def test_clean_view_records_unmixed_probabilities_under_mixup():
    callback = CoresetCallback(clean_view=True, clean_collator=default_data_collator)
    reference = EvalProbabilityRecorder()
    options = {
        "arguments": {"per_device_train_batch_size": 50},
        "data_collator": collate_with_mixup,
        "trainer_class": KeywordInputTrainer,
    }
    assert_same_weights(train_model([callback, reference], **options), train_model([], **options))
    np.testing.assert_allclose(callback.dynamics.read("probability"), torch.stack(reference.probabilities), rtol=1e-4)


@pytest.mark.parametrize(
    ("collator", "message"),
    [
        (collate_with_mixup, "Mixup"),
        (collate_with_occasional_cutmix, "mixes"),
        (lambda items: default_data_collator(items[::-1]), "reorders"),
        (lambda items: default_data_collator(items[1:]), "rows into"),
    ],
    ids=["soft labels", "occasional mixing with hard labels", "reordering", "dropping"],
)
def test_collator_that_changes_rows_is_rejected_at_first_step(collator, message):
    with pytest.raises(CoresetError, match=message):
        train_model([CoresetCallback(["du"]), StopAtStep(1, AssertionError)], data_collator=collator)


@pytest.mark.parametrize("clean_dataset", [DATASET.shuffle(1), DATASET.take(40)])
def test_clean_dataset_with_other_rows_is_rejected(clean_dataset):
    with pytest.raises(CoresetError, match="clean_dataset"):
        train_model([CoresetCallback(clean_dataset=clean_dataset), StopAtStep(1, AssertionError)])
