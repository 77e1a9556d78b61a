"""Every training row is scored, regardless of the sampler and of the step at which an epoch ends."""

import numpy as np
import pytest
import torch
from torch.utils.data import SequentialSampler, WeightedRandomSampler
from transformers import Trainer, TrainerCallback

from hf_coreset import CoresetCallback, load_dynamics, select
from tests.support import factories, oracle
from tests.support.callback_training import StopAtStep, assert_same_weights

DATASET = factories.make_tensor_dataset(120)
PIXELS = DATASET[:]["pixel_values"]
LABELS = DATASET[:]["label"]


class WeightedTrainer(Trainer):
    def _get_train_sampler(self, *args, **kwargs):
        return WeightedRandomSampler(1.0 + 4 * (LABELS == 0), len(LABELS))


class SequentialTrainer(Trainer):
    def _get_train_sampler(self, *args, **kwargs):
        return SequentialSampler(DATASET)


class LimitEpochSteps(TrainerCallback):
    def __init__(self, step_count):
        self.step_count = step_count

    def on_step_end(self, args, state, control, **kwargs):
        control.should_epoch_stop = state.global_step % self.step_count == 0


class TruncatedEpochReference(oracle.ReferenceRecorder):
    """Also counts an epoch that ends before its last batch."""

    def on_epoch_end(self, args, state, control, model, **kwargs):
        self.logits.append(self.current_logits)
        self.weights.append({name: tensor.clone() for name, tensor in model.state_dict().items()})
        self.current_logits = {}

    def compute_probabilities(self):
        """Return `(epochs, rows)`. A row sampled in fewer than two epochs is evaluated after those that missed it."""
        probabilities = np.full((len(self.logits), len(LABELS)), np.nan)
        sample_counts = [sum(row in epoch for epoch in self.logits) for row in range(len(LABELS))]
        model = factories.make_resnet().eval()
        for epoch, training_logits in enumerate(self.logits):
            model.load_state_dict(self.weights[epoch + 1])
            evaluation_logits = model(PIXELS).logits.detach()
            for row, label in enumerate(self.labels):
                if row in training_logits or sample_counts[row] < 2:
                    probabilities[epoch, row] = training_logits.get(row, evaluation_logits[row]).softmax(0)[label]
        return probabilities


def create_trainer(callbacks, trainer_class=Trainer, dataset=DATASET, **options):
    arguments = factories.make_training_arguments(**{"num_train_epochs": 3} | options)
    return trainer_class(factories.make_resnet(), arguments, train_dataset=dataset, callbacks=callbacks)


SAMPLING_CASES = {
    "weighted sampler": ([], {"trainer_class": WeightedTrainer}),
    "drop_last": ([], {"dataloader_drop_last": True, "per_device_train_batch_size": 64}),
    "rows never sampled": (
        [],
        {"trainer_class": SequentialTrainer, "dataloader_drop_last": True, "per_device_train_batch_size": 50},
    ),
    "should_epoch_stop": ([LimitEpochSteps(6)], {"num_train_epochs": 4}),
}


@pytest.mark.parametrize("case", SAMPLING_CASES)
def test_keep_is_a_fraction_of_the_training_set(case):
    other_callbacks, options = SAMPLING_CASES[case]
    callback = CoresetCallback(score_epoch=2)
    trainer = create_trainer([callback, *other_callbacks], **options)
    reference = TruncatedEpochReference(trainer.model, PIXELS, LABELS)
    trainer.add_callback(reference)
    trainer.train()
    baseline = create_trainer(other_callbacks, **options)
    baseline.train()
    assert_same_weights(trainer.model, baseline.model)

    assert len(callback.coreset(keep=0.5)) == 60
    assert len(select(callback.attach(DATASET), keep=0.5)) == 60
    assert len(select(callback.save("run", DATASET), keep=0.5)["train"]) == 60
    expected = reference.compute_probabilities()
    np.testing.assert_allclose(load_dynamics("run")[0].read("probability"), expected, rtol=2e-4)
    scores = reference.compute_snapshot_scores(factories.make_resnet(), 2) | {
        "confidence": np.nanmean(expected, axis=0)
    }
    oracle.assert_scores(callback.attach(DATASET), scores)


@pytest.mark.parametrize("clean_view", [False, True])
def test_missed_rows_get_du_without_the_other_scores(clean_view):
    callback = CoresetCallback(["du"], clean_view=clean_view)
    create_trainer([callback], WeightedTrainer).train()
    assert np.isfinite(factories.read_column(callback.attach(DATASET), "du")).all()


def test_rows_with_negative_label_remain_unscored():
    labels = [-100 if row < 20 else label for row, label in enumerate(LABELS.tolist())]
    dataset = torch.utils.data.StackDataset(pixel_values=PIXELS, label=labels)
    callback = CoresetCallback(["du"])
    create_trainer([callback], WeightedTrainer, dataset).train()
    assert np.isnan(factories.read_column(callback.attach(dataset), "du")).tolist() == [row < 20 for row in range(120)]


def test_resumed_weighted_sampling_gives_the_same_scores():
    expected = CoresetCallback()
    create_trainer([expected], WeightedTrainer, output_directory="uninterrupted").train()
    with pytest.raises(KeyboardInterrupt):
        callbacks = [CoresetCallback(), StopAtStep(35, KeyboardInterrupt)]
        create_trainer(callbacks, WeightedTrainer, save_strategy="epoch").train()
    callback = CoresetCallback()
    create_trainer([callback], WeightedTrainer).train(resume_from_checkpoint=True)
    assert callback.attach(DATASET).to_dict() == expected.attach(DATASET).to_dict()


@pytest.mark.parametrize("options", [{"save_strategy": "epoch"}, {"save_strategy": "steps", "save_steps": 6}])
def test_resume_keeps_epochs_truncated_by_should_epoch_stop(options):
    interrupted = CoresetCallback()
    with pytest.raises(KeyboardInterrupt):
        create_trainer([interrupted, LimitEpochSteps(6), StopAtStep(14, KeyboardInterrupt)], **options).train()
    callback = CoresetCallback()
    create_trainer([callback, LimitEpochSteps(6)]).train(resume_from_checkpoint=True)
    before = interrupted.dynamics.read("probability")
    after = callback.dynamics.read("probability")
    assert len(before) == 2 and len(after) == 5  # The Trainer restarts in its first epoch, as 12 steps are below 15.
    is_kept = ~np.isnan(after[:2])
    assert (is_kept.sum(axis=1) >= 48).all() and (after[:2] == before)[is_kept].all()
    assert len(callback.coreset(keep=0.5)) == 60
