"""Intercepts the layer calls of a model, and runs them outside `vmap`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from hf_coreset import private_api
from hf_coreset.gradients.layer_rules import LAYER_RULES, LayerCall

MAX_GRID_SIZE = 64  # Of position embeddings. A larger tensor is an image, too costly to resize by matrix products.


class LayerInterceptor(TorchFunctionMode):
    """Passes `handle_call` every call that has a layer rule and whose weight and bias are `nn.Parameter`s.

    If `handle_call` returns a tensor, that is the call's result. If it returns None, the call runs unchanged.
    """

    def __init__(self, handle_call: Callable[[LayerCall], Tensor | None]) -> None:
        super().__init__()
        self.handle_call = handle_call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            return _compute_attention(*args, **kwargs)
        if func is functional.interpolate and kwargs["mode"] == "bicubic" and max(args[0].shape[2:]) <= MAX_GRID_SIZE:
            return _resize_grid(*args, **kwargs)
        call = LAYER_RULES[func](*args, **kwargs) if func in LAYER_RULES else None
        is_handled = call and all(isinstance(tensor, nn.Parameter | None) for tensor in (call.weight, call.bias))
        output = self.handle_call(call) if call and is_handled else None
        return func(*args, **kwargs) if output is None else output


class OutsideVmap(torch.autograd.Function):
    """Leaves `vmap` to run `operation` once, on tensors whose first axis is the row."""

    @staticmethod
    def forward(operation: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        raise NotImplementedError("OutsideVmap is only defined under vmap.")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Save nothing: ordinary autograd records the operations of `vmap` below."""

    @staticmethod
    def vmap(info: Any, in_dims: Any, operation: Callable[..., Tensor], *tensors: Tensor) -> tuple[Tensor, int]:
        batched_tensors = (
            tensor.expand(info.batch_size, *tensor.shape) if row_axis is None else tensor.movedim(row_axis, 0)
            for tensor, row_axis in zip(tensors, in_dims[1:], strict=True)
        )
        return operation(*batched_tensors), 0


def _compute_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    """Run fused attention outside `vmap`, which has no fast batching rule for it, and none with a learned mask."""

    def run_fused(*tensors: Tensor) -> Tensor:
        queries, keys, values = (tensor.flatten(0, 1) for tensor in tensors)
        output = functional.scaled_dot_product_attention(queries, keys, values, None, *args, **kwargs)
        return output.unflatten(0, tensors[0].shape[:2])

    if attn_mask is None and query.ndim == 4 and private_api.is_under_vmap(query):
        return OutsideVmap.apply(run_fused, query, key, value)
    with sdpa_kernel(SDPBackend.MATH):
        return functional.scaled_dot_product_attention(query, key, value, attn_mask, *args, **kwargs)


def _resize_grid(grid: Tensor, **options: Any) -> Tensor:
    """Resize `grid` by two matrix products. Position embeddings are expanded per row, and bicubic loops over rows."""
    height, width = grid.shape[2:]
    row_basis, column_basis = (torch.eye(size, dtype=grid.dtype, device=grid.device) for size in (height, width))
    vertical = functional.interpolate(row_basis[None, :, :, None].expand(-1, -1, -1, width), **options)[0, :, :, 0]
    horizontal = functional.interpolate(column_basis[None, :, None].expand(-1, -1, height, -1), **options)[0, :, 0]
    resized_vertically = vertical.T @ grid.movedim(1, -1).flatten(2)
    return (horizontal.T @ resized_vertically.unflatten(2, (width, -1))).movedim(-1, 1)
