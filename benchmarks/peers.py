"""The usual alternatives to this package: two implementations of GraNd, and a prediction pass after every epoch."""

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import TrainerCallback


def compute_norms_with_loop(model, pixels, labels):
    parameters = list(model.parameters())
    norms = []
    for image, label in zip(pixels, labels, strict=True):
        loss = functional.cross_entropy(model(pixel_values=image[None]).logits, label[None])
        norms.append(torch.nn.utils.get_total_norm(torch.autograd.grad(loss, parameters, materialize_grads=True)))
    return torch.stack(norms)


def compute_norms_with_vmap(model, pixels, labels, chunk_size):
    parameters = {name: parameter.detach() for name, parameter in model.named_parameters()}

    def compute_loss(parameters, image, label):
        logits = torch.func.functional_call(model, parameters, (), {"pixel_values": image[None]}).logits
        return functional.cross_entropy(logits, label[None])

    def compute_norm(image, label):
        gradients = torch.func.grad(compute_loss)(parameters, image, label).values()
        return torch.stack([torch.linalg.vector_norm(gradient) for gradient in gradients]).norm()

    with sdpa_kernel(SDPBackend.MATH):
        return torch.vmap(compute_norm, chunk_size=chunk_size)(pixels, labels)


class PredictionCallback(TrainerCallback):
    """Calls `trainer.predict(dataset)` after every epoch, and records the probability of each row's label."""

    def __init__(self, trainer, dataset):
        self.trainer = trainer
        self.dataset = dataset
        self.probabilities = []

    def on_epoch_end(self, args, state, control, **kwargs):
        output = self.trainer.predict(self.dataset)
        probabilities = torch.tensor(output.predictions).float().softmax(1).numpy()
        self.probabilities.append(probabilities[np.arange(len(probabilities)), output.label_ids])

    def compute_dynamic_uncertainty(self, window):
        windows = np.lib.stride_tricks.sliding_window_view(np.stack(self.probabilities), window, axis=0)
        return windows[:-1].std(axis=-1, ddof=1).mean(axis=0)
