"""The squared norm of each row's weight gradient in a linear layer or a convolution, by the cheapest formula.

For inputs A of shape (tokens, fan_in) and output gradients G of shape (tokens, fan_out), the direct formula is
|G^T A|^2. The Gram formula is sum(A A^T * G G^T), which is cheaper when there are few tokens.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

CPU_SLICE_VALUES = 2**21
GPU_SLICE_VALUES = 2**28
ADDITION_COST = 16  # The cost of one strided addition, in multiplications of a matrix product.


def map_row_slices(function: Callable[..., Tensor], *tensors: Tensor, values_per_row: int = 0) -> Tensor:
    """Apply `function` to a few rows of `tensors` at a time, so that temporaries stay in cache and reuse memory.

    `values_per_row` is the size of a row's largest temporary, if that exceeds a row of `tensors`.
    """
    max_values = CPU_SLICE_VALUES if tensors[0].is_cpu else GPU_SLICE_VALUES
    step = max(1, max_values // max(1, values_per_row, *(tensor[0].numel() for tensor in tensors)))
    return torch.cat([function(*slices) for slices in zip(*(tensor.split(step) for tensor in tensors), strict=True)])


def sum_squares(values: Tensor) -> Tensor:
    """Return the squared L2 norm of each row of `values`."""
    return values[..., None].square().sum(tuple(range(1, values.ndim + 1)))


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `functional.linear` of the matrix `x`, as a convolution where that is faster."""
    if len(x) > 128 and _should_use_onednn(x, len(x) * weight.numel()):
        return functional.conv2d(_to_images(x[None]), weight[:, :, None, None], bias).permute(0, 2, 3, 1).flatten(0, 2)
    return functional.linear(x, weight, bias)


def compute_linear_norm(x: Tensor, gradient: Tensor) -> Tensor:
    """Return the squared norms for `x` of (rows, tokens, fan_in) and `gradient` of (rows, tokens, fan_out)."""
    _, token_count, fan_in = x.shape
    fan_out = gradient.shape[2]
    weight_size = fan_in * fan_out
    if token_count * (fan_in + fan_out) < weight_size:
        return _compute_gram(x).mul_(_compute_gram(gradient)).sum((1, 2))
    if _should_use_onednn(x[0], token_count * weight_size):
        images, image_gradients = (_to_images(tensor)[:, None] for tensor in (x, gradient))
        return _compute_norm_per_row(images, (fan_out, fan_in, 1, 1), image_gradients, (1, 1), (0, 0), (1, 1), 1)
    return map_row_slices(lambda a, g: (g.mT @ a).square_().sum((1, 2)), x, gradient, values_per_row=weight_size)


@dataclass(frozen=True)
class ConvolutionAxis:
    """A convolution along one spatial axis. On a small input, the outer kernel entries cover only padding."""

    input_size: int
    kernel_size: int
    stride: int
    padding: int
    dilation: int

    @property
    def dilated_kernel_size(self) -> int:
        return self.dilation * (self.kernel_size - 1) + 1

    @property
    def output_size(self) -> int:
        return (self.input_size + 2 * self.padding - self.dilated_kernel_size) // self.stride + 1

    def find_overlaps(self) -> dict[int, tuple[slice, slice]]:
        """Map each kernel index that overlaps the input to the outputs that it adds to and the inputs that it reads."""
        overlaps = {}
        for kernel_index in range(self.kernel_size):
            offset = kernel_index * self.dilation - self.padding
            start = max(0, -(offset // self.stride))
            stop = min(self.output_size, -((offset - self.input_size) // self.stride))
            if start < stop:
                inputs = slice(start * self.stride + offset, (stop - 1) * self.stride + offset + 1, self.stride)
                overlaps[kernel_index] = slice(start, stop), inputs
        return overlaps

    def trim_kernel(self) -> tuple[slice, "ConvolutionAxis"]:
        """Return the kernel indices that overlap the input, and an axis that gives the same outputs with only those."""
        indices = list(self.find_overlaps()) or [0]
        padding = self.padding - indices[0] * self.dilation
        trimmed = replace(self, kernel_size=indices[-1] + 1 - indices[0], padding=padding)
        if padding < 0 or trimmed.output_size != self.output_size:
            return slice(None), self
        return slice(indices[0], indices[-1] + 1), trimmed


def build_axes(inputs: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any) -> list[ConvolutionAxis]:
    """Return the vertical and the horizontal axis of `conv2d` with these arguments."""
    pairs = ((value,) * 2 if isinstance(value, int) else (value[0], value[-1]) for value in (stride, padding, dilation))
    return [ConvolutionAxis(*values) for values in zip(inputs.shape[-2:], weight.shape[-2:], *pairs, strict=True)]


@dataclass
class Convolution:
    """A 2D convolution. Its private methods take tensors of (rows, batch, height, width, channels)."""

    vertical: ConvolutionAxis
    horizontal: ConvolutionAxis
    groups: int

    @property
    def arguments(self) -> tuple[Any, ...]:
        """The `stride`, `padding`, `dilation` and `groups` arguments of `conv2d`."""
        per_axis = ((axis.stride, axis.padding, axis.dilation) for axis in (self.vertical, self.horizontal))
        return *zip(*per_axis, strict=True), self.groups

    def compute_weight_norm(self, x: Tensor, gradient: Tensor) -> Tensor:
        """Return the squared norms for `x` and `gradient` of (rows, batch, channels, height, width)."""
        channel_count = x.shape[2]
        fan_out = gradient.shape[2]
        shape = fan_out, channel_count // self.groups, self.vertical.kernel_size, self.horizontal.kernel_size
        fan_in = shape[1] * shape[2] * shape[3]
        pixel_count, patch_count = (tensor[0, :, 0].numel() for tensor in (x, gradient))
        direct_cost = patch_count * fan_in * fan_out
        patch_gram_cost = patch_count**2 * (fan_in + fan_out)
        pixel_gram_cost = pixel_count**2 * (channel_count + ADDITION_COST * sum(shape[2:])) + patch_count**2 * fan_out
        channels_last = x.movedim(2, -1), gradient.movedim(2, -1)  # Copies and sums then access contiguous memory.
        if self.groups == channel_count == fan_out:
            return self._compute_depthwise(*channels_last)
        if self.groups == 1 and pixel_gram_cost < min(direct_cost, patch_gram_cost):
            return map_row_slices(self._compute_from_pixels, *channels_last, values_per_row=pixel_count**2)
        if direct_cost < patch_gram_cost and _should_use_onednn(x[0], direct_cost):
            return _compute_norm_per_row(x, shape, gradient, *self.arguments)
        if direct_cost < patch_gram_cost and x.is_cpu and fan_in > shape[1]:
            return map_row_slices(self._compute_as_groups, *channels_last, values_per_row=fan_in * fan_out)
        patch_values = patch_count * fan_in * self.groups
        return map_row_slices(self._compute_from_patches, *channels_last, values_per_row=patch_values)

    def _compute_depthwise(self, x: Tensor, gradient: Tensor) -> Tensor:
        """Compute the weight gradient with one elementwise product per kernel entry."""
        entries = [
            (x[:, :, input_rows, input_columns] * gradient[:, :, output_rows, output_columns]).sum((1, 2, 3))
            for output_rows, input_rows in self.vertical.find_overlaps().values()
            for output_columns, input_columns in self.horizontal.find_overlaps().values()
        ]
        return sum_squares(torch.stack(entries, 1)) if entries else x.new_zeros(len(x))

    def _compute_from_pixels(self, x: Tensor, gradient: Tensor) -> Tensor:
        """Build the Gram matrix of the overlapping patches as a sum of shifted blocks of the pixels' Gram matrix."""
        gram = _compute_gram(x.flatten(1, 3)).view(len(x), *x.shape[1:4], *x.shape[1:4])
        for dims, axis in (((2, 5), self.vertical), ((3, 6), self.horizontal)):
            total = gram.new_zeros([axis.output_size if dim in dims else size for dim, size in enumerate(gram.shape)])
            for outputs, inputs in axis.find_overlaps().values():
                total.movedim(dims, (0, 1))[outputs, outputs].add_(gram.movedim(dims, (0, 1))[inputs, inputs])
            gram = total
        return gram.flatten(1).mul_(_compute_gram(gradient.flatten(1, 3)).flatten(1)).sum(1)

    def _compute_as_groups(self, x: Tensor, gradient: Tensor) -> Tensor:
        """Compute every row's weight gradient in one grouped convolution, which does not copy the patches."""
        row_count = len(x)
        kernel_size = self.vertical.kernel_size, self.horizontal.kernel_size
        shape = row_count * gradient.shape[-1], x.shape[-1] // self.groups, *kernel_size
        x, gradient = (tensor.movedim(0, 3).flatten(3).movedim(3, 1) for tensor in (x, gradient))
        weight_gradient = _compute_weight_gradient(x, shape, gradient, *self.arguments[:3], row_count * self.groups)
        return weight_gradient.square_().unflatten(0, (row_count, -1)).sum((1, 2, 3, 4))

    def _compute_from_patches(self, x: Tensor, gradient: Tensor) -> Tensor:
        """Unfold `x` into patches, which makes each group a linear layer."""
        if self.vertical.padding or self.horizontal.padding:
            x = functional.pad(x, (0, 0, *[self.horizontal.padding] * 2, *[self.vertical.padding] * 2))
        for dim, axis in ((2, self.vertical), (3, self.horizontal)):
            x = x.unfold(dim, axis.dilated_kernel_size, axis.stride)[..., :: axis.dilation]
        norms = compute_linear_norm(self._split_groups(x.movedim(4, -1)), self._split_groups(gradient))
        return norms.view(-1, self.groups).sum(1)

    def _split_groups(self, values: Tensor) -> Tensor:
        """Reshape `values` to (rows * groups, patches, features)."""
        values = values.unflatten(-1, (self.groups, -1)).movedim(-2, 1)
        return values.reshape(len(values) * self.groups, values.shape[2:5].numel(), -1)


def _should_use_onednn(values: Tensor, multiplication_count: int) -> bool:
    """Return whether a convolution, which oneDNN runs, is faster than a matrix product, which MKL runs.

    On AMD processors oneDNN is twice as fast, but a call has more overhead. Up to 20,480 `values`, torch bypasses it
    for a slow native kernel.
    """
    return multiplication_count > 3e7 and values.numel() > 20_480 and values.is_cpu and values.dtype == torch.float32


def _to_images(tokens: Tensor) -> Tensor:
    """View `tokens` of (rows, tokens, features) as channels-last images that are one pixel wide."""
    return tokens.contiguous()[:, :, None].permute(0, 3, 1, 2)


def _compute_gram(values: Tensor) -> Tensor:
    if _should_use_onednn(values[0], values.shape[1] * values[0].numel()):
        return torch.stack([apply_linear(row, row) for row in values])
    return values @ values.mT


def _compute_norm_per_row(x: Tensor, shape: Sequence[int], gradient: Tensor, *arguments: Any) -> Tensor:
    """Apply the direct formula to one row at a time. `shape` is the weight's, and `arguments` are the convolution's."""
    rows = zip(*(tensor.flatten(0, 1).split(x.shape[1]) for tensor in (x, gradient)), strict=True)
    return torch.stack([_compute_weight_gradient(a, shape, g, *arguments).square_().sum() for a, g in rows])


def _compute_weight_gradient(x: Tensor, shape: Sequence[int], gradient: Tensor, *arguments: Any) -> Tensor:
    """Compute `torch.nn.grad.conv2d_weight` without its copies to channels-first layout."""
    stride, padding, dilation, groups = arguments
    if tuple(shape[2:]) == (1, 1) and max(stride) > 1:  # oneDNN overflows a buffer on these (oneDNN issue 6035).
        x = functional.pad(x, (padding[1], padding[1], padding[0], padding[0]))[..., :: stride[0], :: stride[1]]
        stride = (1, 1)
        padding = (0, 0)
    weight = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
    geometry = stride, padding, dilation, False, (0, 0), groups
    return torch.ops.aten.convolution_backward(gradient, x, weight, None, *geometry, (False, True, False))[1]
