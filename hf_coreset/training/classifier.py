"""The module that the Trainer trains. It augments only in training mode, so eval mode gives the clean view."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from hf_coreset import private_api
from hf_coreset.gradients.objectives import compute_mean_loss
from hf_coreset.images.augmentation import augment_batch

MIN_BATCH_SIZE = 8


class Augmentation(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, pixels: Tensor) -> Tensor:
        return augment_batch(pixels, self.name if self.training else "none")


class Classifier(nn.Module):
    """Adds the loss to `body`, which maps inputs to logits. `use_graphs` enables a CUDA graph for full batches."""

    def __init__(self, body: nn.Module, batch_size: int, use_graphs: bool = False) -> None:
        super().__init__()
        self.body = body  # The attribute name is part of the checkpoint keys.
        self.batch_size = batch_size
        self._should_capture = use_graphs
        self._graphed_body: Callable[[Tensor], Tensor] | None = None

    def forward(
        self, inputs: Tensor, labels: Tensor | None = None, soft_labels: Tensor | None = None
    ) -> dict[str, Tensor]:
        if labels is None or not self.training:
            return {"logits": self.body(inputs)}
        # A short last batch is recorded, but its loss is zeroed: its gradient can undo an epoch's progress.
        is_short = len(inputs) < min(MIN_BATCH_SIZE, self.batch_size)
        if is_short or len(inputs) == 1:  # Batch statistics would be noisy or undefined.
            for batch_norm in filter(private_api.is_batch_norm, self.modules()):
                batch_norm.eval()  # The Trainer restores training mode before the next step.
        is_graphable = len(inputs) == self.batch_size > 1 and inputs.is_cuda
        if is_graphable and self._should_capture:
            self._graphed_body = capture_graph(self.body, inputs)
            self._should_capture = False
        logits = self._graphed_body(inputs) if is_graphable and self._graphed_body else self.body(inputs)
        if soft_labels is None:
            loss = compute_mean_loss(logits.float(), labels)
        else:
            loss = cross_entropy(logits.float(), soft_labels)
        return {"loss": (0 if is_short else 1) * loss, "logits": logits}

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Return contiguous tensors, because safetensors rejects channels-last weights when it saves a checkpoint."""
        return {name: tensor.contiguous() for name, tensor in super().state_dict(*args, **kwargs).items()}


def capture_graph(module: nn.Module, sample: Tensor) -> Callable[[Tensor], Tensor] | None:
    """Return the graphed forward and backward pass of `module` for inputs like `sample`, or None if capture fails.

    Kernel launches dominate the step of a small model, and a CUDA graph replays them with one call.
    """
    saved_buffers = [buffer.clone() for buffer in module.buffers()]
    autocast = torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False)
    graphed: Any = None
    with torch.random.fork_rng([sample.device]), autocast, warnings.catch_warnings(), suppress(RuntimeError):
        warnings.simplefilter("ignore")
        _reject_synchronization(module, sample)
        # torch replaces the `forward` of the Sequential, so `module` itself stays usable for other shapes.
        graphed = torch.cuda.make_graphed_callables(nn.Sequential(module), (sample.clone(),), allow_unused_input=True)
    for buffer, value in zip(module.buffers(), saved_buffers, strict=True):  # Warm-up has updated BatchNorm statistics.
        buffer.data.copy_(value)
    return graphed and graphed.forward


def _reject_synchronization(module: nn.Module, sample: Tensor) -> None:
    """Raise RuntimeError if `module` synchronizes with the device. A failure during capture can leave CUDA unusable."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.no_grad():
            module(sample)
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
