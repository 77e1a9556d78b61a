"""Faster CPU training of convolutions on small feature maps, such as those of a MobileNet at 64 px.

oneDNN has no optimized kernel for the weight gradient of a 5x5 depthwise convolution, and its 1x1 convolution has
a high overhead on a few pixels. In both cases, a matrix product computes the same values faster.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.grad import conv2d_input

MAX_POINTWISE_PIXEL_COUNT = 16
MAX_DEPTHWISE_PIXEL_COUNT = 64  # The cost of the matrix product is quadratic in the pixels of a feature map.
MIN_KERNEL_SIZE = 5


def patch_small_convolutions(model: nn.Module) -> None:
    """Replace the class of each eligible convolution in `model`, which preserves its parameters and their names."""
    for layer in model.modules():
        if type(layer) is nn.Conv2d and (_is_pointwise(layer) or _is_wide_depthwise(layer)):
            layer.__class__ = SmallConv2d


class SmallConv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        pixel_count = input.shape[-2] * input.shape[-1]
        if self.training and input.is_cpu and not torch.is_autocast_enabled("cpu"):
            if self.groups == 1 and pixel_count <= MAX_POINTWISE_PIXEL_COUNT:
                return nn.functional.linear(input.movedim(1, -1), self.weight.flatten(1), self.bias).movedim(-1, 1)
            if self.groups > 1 and pixel_count <= MAX_DEPTHWISE_PIXEL_COUNT:
                return _DepthwiseConvolution.apply(input, self.weight, self.stride, self.padding)
        return super().forward(input)


class _DepthwiseConvolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, stride: Any, padding: Any) -> Tensor:
        context.save_for_backward(inputs, weight)
        context.geometry = {"stride": stride, "padding": padding}
        return nn.functional.conv2d(inputs, weight, groups=len(weight), **context.geometry)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        (output_gradient,) = gradients
        inputs, weight = context.saved_tensors
        input_gradient = conv2d_input(inputs.shape, weight, output_gradient, groups=len(weight), **context.geometry)
        # For each channel, the product of each output pixel's gradient with each input pixel, summed over the batch.
        products = torch.bmm(
            output_gradient.flatten(2).permute(1, 2, 0).contiguous(), inputs.flatten(2).transpose(0, 1).contiguous()
        )
        incidence = _build_incidence_matrix(inputs.shape[2:], weight.shape[2:], **context.geometry)
        weight_gradient = products.flatten(1) @ incidence.to(products.dtype)
        return input_gradient, weight_gradient.view_as(weight), None, None


def _build_incidence_matrix(input_size: torch.Size, kernel_size: torch.Size, stride: Any, padding: Any) -> Tensor:
    """Return a 0/1 matrix that maps each (output pixel, input pixel) pair to the weight that connects them."""
    one_hot_images = torch.eye(input_size.numel()).view(-1, 1, *input_size)
    patches = nn.functional.unfold(one_hot_images, tuple(kernel_size), stride=stride, padding=padding)
    return patches.permute(2, 0, 1).flatten(0, 1)


def _is_pointwise(layer: nn.Conv2d) -> bool:
    return layer.kernel_size == layer.stride == (1, 1) and layer.padding == (0, 0) and layer.groups == 1


def _is_wide_depthwise(layer: nn.Conv2d) -> bool:
    is_depthwise = layer.groups == layer.in_channels == layer.out_channels > 1
    is_plain = layer.dilation == (1, 1) and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    return is_depthwise and is_plain and layer.bias is None and min(layer.kernel_size) >= MIN_KERNEL_SIZE
