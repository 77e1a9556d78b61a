"""Per-row squared gradient norms of single layers, computed from their inputs and output gradients.

A rule takes the arguments of the torch function that it replaces, and returns None if they are unsupported. The
functions that torch writes in Python pass all their optional arguments by keyword, including the defaults.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.nn import functional

from hf_coreset.gradients.weight_norms import Convolution, apply_linear, build_axes, compute_linear_norm, sum_squares


@dataclass
class LayerCall:
    """One call of a torch function that has a rule.

    `run_forward(x, weight, bias)` takes `x` with one batch axis. The other functions take tensors shaped
    `(rows, batch, ...)`, where `batch` merges the batch axes within a row, such as its tokens.
    """

    input: Tensor
    weight: Tensor | None
    bias: Tensor | None
    feature_ndim: int  # The number of trailing axes of `input` that the function acts on. The others are batch axes.
    run_forward: Callable[[Tensor, Any, Any], Tensor]
    compute_weight_norm: Callable[[Tensor, Tensor], Tensor]  # Squared, from the input and the output gradient.
    compute_bias_gradient: Callable[[Tensor], Tensor] = lambda gradient: gradient.sum(1)

    @property
    def trainable_parameters(self) -> list[Tensor]:
        return [tensor for tensor in (self.weight, self.bias) if _is_trainable(tensor)]

    def compute_squared_norm(self, x: Tensor, gradient: Tensor) -> Tensor:
        """Return each row's squared gradient norm over the trainable parameters."""
        total = self.compute_weight_norm(x, gradient) if _is_trainable(self.weight) else gradient.new_zeros(len(x))
        return total + sum_squares(self.compute_bias_gradient(gradient)) if _is_trainable(self.bias) else total


def _capture_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> LayerCall | None:
    return LayerCall(input, weight, bias, 1, apply_linear, compute_linear_norm) if weight.ndim == 2 else None


def _capture_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> LayerCall | None:
    if padding == "same":
        return None
    axes = build_axes(input, weight, stride, 0 if padding == "valid" else padding, dilation)
    (kernel_rows, vertical), (kernel_columns, horizontal) = (axis.trim_kernel() for axis in axes)
    convolution = Convolution(vertical, horizontal, groups)

    def run_forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last) if x.is_cpu else x
        return functional.conv2d(x, weight[..., kernel_rows, kernel_columns], bias, *convolution.arguments)

    return LayerCall(input, weight, bias, 3, run_forward, convolution.compute_weight_norm, _sum_per_channel)


def _capture_batch_norm(
    input: Tensor, running_mean: Tensor | None, running_var: Tensor | None, *, weight: Any, bias: Any, **options: Any
) -> LayerCall | None:
    if options["training"] or running_mean is None or running_var is None:
        return None
    shape = (-1, *[1] * (input.ndim - 2))
    mean = running_mean.view(shape)
    inverse_std = (running_var + options["eps"]).rsqrt().view(shape)

    def run_forward(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        # The backward pass of torch's kernel is wrong for a single channels-last row with an unusual batch stride.
        scale = inverse_std if weight is None else inverse_std * weight.view(shape)
        return torch.addcmul((0 if bias is None else bias.view(shape)) - mean * scale, x, scale).to(x.dtype)

    def compute_weight_norm(x: Tensor, gradient: Tensor) -> Tensor:
        return sum_squares(_sum_per_channel((x - mean).mul_(gradient)) * inverse_std.flatten())

    return LayerCall(input, weight, bias, input.ndim - 1, run_forward, compute_weight_norm, _sum_per_channel)


def _capture_layer_norm(input: Tensor, shape: Sequence[int], *, weight: Any, bias: Any, eps: float) -> LayerCall:
    def run_forward(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return functional.layer_norm(x, shape, weight, bias, eps)

    def compute_weight_norm(x: Tensor, gradient: Tensor) -> Tensor:
        return sum_squares(run_forward(x, None, None).mul_(gradient).sum(1))

    return LayerCall(input, weight, bias, len(shape), run_forward, compute_weight_norm)


def _capture_group_norm(input: Tensor, num_groups: int, *, weight: Any, bias: Any, eps: float) -> LayerCall:
    def run_forward(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return functional.group_norm(x.contiguous(), num_groups, weight, bias, eps)

    def compute_weight_norm(x: Tensor, gradient: Tensor) -> Tensor:
        return sum_squares(_sum_per_channel(run_forward(x.flatten(0, 1), None, None).view_as(x).mul_(gradient)))

    return LayerCall(input, weight, bias, input.ndim - 1, run_forward, compute_weight_norm, _sum_per_channel)


def _capture_embedding(input: Tensor, weight: Tensor, *, padding_idx: int | None, **options: Any) -> LayerCall | None:
    if options["max_norm"] is not None or options["scale_grad_by_freq"]:
        return None

    def compute_weight_norm(ids: Tensor, gradient: Tensor) -> Tensor:
        is_same_id = ids[:, :, None] == ids[:, None]
        if padding_idx is not None:
            is_same_id &= (ids != padding_idx % len(weight))[:, None]
        return (gradient @ gradient.mT * is_same_id).sum((1, 2))

    return LayerCall(input, weight, None, 0, lambda x, table, _: functional.embedding(x, table), compute_weight_norm)


LAYER_RULES: dict[Callable[..., Tensor], Callable[..., LayerCall | None]] = {
    functional.linear: _capture_linear,
    functional.conv2d: _capture_conv2d,
    functional.batch_norm: _capture_batch_norm,
    functional.layer_norm: _capture_layer_norm,
    functional.group_norm: _capture_group_norm,
    functional.embedding: _capture_embedding,
}


def _is_trainable(tensor: Tensor | None) -> TypeGuard[Tensor]:
    return tensor is not None and tensor.requires_grad


def _sum_per_channel(values: Tensor) -> Tensor:
    """Reduce `(rows, batch, channels, ...)` to `(rows, channels)`."""
    return values.sum((1, *range(3, values.ndim)))
