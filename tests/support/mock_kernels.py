"""Local replacements for the Hub kernels that transformers maps GELU to."""

from contextlib import contextmanager
from unittest import mock

import torch
from kernels import Mode, use_kernel_mapping
from torch import nn
from torch.nn import functional
from transformers import ViTForImageClassification
from transformers.integrations import hub_kernels

from tests.support import factories


class ForwardOnlyGelu(nn.Module):
    """Like a compiled inference kernel, it is invisible to autograd."""

    has_backward = False

    def forward(self, input):
        return functional.gelu(input.detach())


class ApproximateGelu(nn.Module):
    """Differentiable, but measurably different from torch's GELU."""

    def forward(self, input):
        return input * torch.sigmoid(1.5 * input)


class MockRepository:
    """Serves `layer`, or fails like a download without a network if `layer` is None."""

    def __init__(self, layer):
        self.layer = layer

    def load(self):
        if self.layer is None:
            raise ConnectionError("A Hub kernel was requested.")
        return self.layer


@contextmanager
def map_gelu(device_type, training_layer, inference_layer):
    """Replace transformers' default kernel mapping, and restore the global registry on exit."""
    repositories = {Mode.TRAINING: MockRepository(training_layer), Mode.INFERENCE: MockRepository(inference_layer)}
    mapping = {"GeLU": {device_type: repositories}}
    with (
        mock.patch.object(hub_kernels, "get_kernel_mapping_transformers", return_value=mapping),
        use_kernel_mapping(mapping, inherit_mapping=False),
    ):
        yield


def load_vit(**options):
    """Load a ViT with `from_pretrained`, which enables kernels by default. Large weights make GELU matter."""
    factories.make_vit(initializer_range=0.3, hidden_dropout_prob=0.0).save_pretrained("vit")
    return ViTForImageClassification.from_pretrained("vit", **options)
