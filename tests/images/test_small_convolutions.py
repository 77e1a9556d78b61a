import copy

import pytest
import torch
from torch import nn

from hf_coreset.images.small_convolutions import SmallConv2d, patch_small_convolutions


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("image_size", "arguments"),
    [
        ((1, 1), {"kernel_size": 1}),
        ((2, 3), {"kernel_size": 1}),
        ((5, 5), {"kernel_size": 1}),
        ((1, 1), {"kernel_size": 5, "padding": 2, "groups": 6, "bias": False}),
        ((4, 4), {"kernel_size": 5, "padding": 2, "groups": 6, "bias": False}),
        ((8, 5), {"kernel_size": (5, 7), "padding": (1, 3), "stride": (2, 1), "groups": 6, "bias": False}),
        ((9, 9), {"kernel_size": 5, "padding": 2, "stride": 2, "groups": 6, "bias": False}),
    ],
)
def test_outputs_and_gradients_match_conv2d(image_size, arguments, memory_format):
    torch.manual_seed(0)
    reference = nn.Conv2d(6, 6, **arguments).to(memory_format=memory_format)
    patched = copy.deepcopy(reference)
    patch_small_convolutions(patched)
    inputs = torch.randn(3, 6, *image_size).to(memory_format=memory_format).requires_grad_()

    def compute_values(layer):
        outputs = layer(inputs)
        return outputs, *torch.autograd.grad(outputs.sin().sum(), [inputs, *layer.parameters()])

    assert type(patched) is SmallConv2d
    torch.testing.assert_close(compute_values(patched), compute_values(reference))


@pytest.mark.parametrize(
    "arguments", [{"bias": True}, {"dilation": 2}, {"padding": "same"}, {"padding_mode": "reflect"}, {"groups": 3}]
)
def test_unsupported_convolutions_are_not_patched(arguments):
    layer = nn.Conv2d(6, 6, 5, **{"padding": 2, "groups": 6, "bias": False} | arguments)
    patch_small_convolutions(layer)
    assert type(layer) is nn.Conv2d
