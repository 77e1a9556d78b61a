"""Read a classifier's pooled features, which are the input of its head, from a forward pass that runs anyway."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

# Maps the logits of the latest forward pass to features of shape (rows, dimension). Dimension 0 means no features.
type FeatureReader = Callable[[Tensor], Tensor]


def read_no_features(logits: Tensor) -> Tensor:
    return logits.detach()[:, :0]


@contextmanager
def capture_head_inputs(model: nn.Module) -> Iterator[FeatureReader]:
    """Hook `model` until exit. The reader works under `vmap` too, if it is called inside the mapped function.

    The head is the last linear or convolutional layer to return, provided that it has one output per class. This needs
    no attribute names. A PEFT adapter layer returns after its inner layers, so it counts as one layer.
    """
    last_call: list[tuple[nn.Module, Tensor, Tensor]] = []

    def record_call(layer: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if args and isinstance(args[0], Tensor) and isinstance(output, Tensor):
            last_call[:] = [(layer, args[0], output)]

    def read_features(logits: Tensor) -> Tensor:
        features = _pool_inputs(*last_call.pop(), logits) if last_call else None
        return read_no_features(logits) if features is None else features

    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(_unwrap_adapter(module), nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
                stack.enter_context(module.register_forward_hook(record_call))
        yield read_features


def _unwrap_adapter(module: nn.Module) -> nn.Module:
    return dict(module.named_children()).get("base_layer", module)


def _pool_inputs(layer: nn.Module, inputs: Tensor, output: Tensor, logits: Tensor) -> Tensor | None:
    """Return one vector per row of `logits`, or None if `layer` is not their head."""
    inputs = inputs.detach().float()
    if isinstance(_unwrap_adapter(layer), nn.Linear):
        is_head = output.numel() == logits.numel() and output.shape[-1] == logits.shape[1]
        return inputs.reshape(len(logits), -1) if is_head else None
    return inputs.flatten(2).mean(2) if output.shape[:2] == logits.shape else None
