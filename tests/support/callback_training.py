"""A small dataset, and helpers that train on it with a stock Trainer."""

import torch
from torch.nn import functional
from transformers import Trainer, TrainerCallback

from tests.support import factories, oracle

DATASET = factories.make_tensor_dataset()
PIXELS = DATASET[:]["pixel_values"]
LABELS = DATASET[:]["label"]
MULTI_HOT = (PIXELS[:, :, :4].mean((2, 3)) > 0.35).float()
TORCH_DATASET = torch.utils.data.StackDataset(pixel_values=PIXELS, label=LABELS.tolist())


class StopAtStep(TrainerCallback):
    """Stops training after `step`, or raises `error` there if it is set."""

    def __init__(self, step, error=None):
        self.step = step
        self.error = error

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            if self.error:
                raise self.error
            control.should_training_stop = True


class KeywordInputTrainer(Trainer):
    """Passes the pixels to the model by keyword, and computes the loss itself."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return functional.cross_entropy(model(pixel_values=inputs["pixel_values"]).logits, inputs["labels"])


class OutOfPlaceMixingTrainer(Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        pixels = inputs["pixel_values"]
        return super().compute_loss(model, inputs | {"pixel_values": pixels + pixels.flip(0)})


def train_model(callbacks, model=None, dataset=TORCH_DATASET, arguments=None, trainer_class=Trainer, **trainer_options):
    """Train and return `model`, by default a new ResNet. `arguments` override the default `TrainingArguments`."""
    model = factories.make_resnet() if model is None else model
    training_arguments = factories.make_training_arguments(**arguments or {})
    trainer_class(model, training_arguments, train_dataset=dataset, callbacks=callbacks, **trainer_options).train()
    return model


def make_reference(model):
    return oracle.ReferenceRecorder(model, PIXELS, LABELS)


def assert_same_weights(first_model, second_model):
    for (name, first), second in zip(first_model.state_dict().items(), second_model.state_dict().values(), strict=True):
        assert torch.equal(first, second), name
