"""Context managers that run a model or fetch data without changing the state of a training."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from hf_coreset import private_api


@contextmanager
def fork_random_state(device: torch.device | None = None, seed: int | None = None) -> Iterator[None]:
    """Restore the global generators of Python, NumPy and torch on exit. If `seed` is set, seed them on entry."""
    device_type = device.type if device else "cpu"
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng([] if device_type == "cpu" else [device], device_type=device_type))
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
        yield


@contextmanager
def use_exact_evaluation(model: torch.nn.Module) -> Iterator[torch.device]:
    """Put `model` in eval mode without autocast, TF32 or Hub kernels, and yield its device."""
    device = next(model.parameters()).device
    with ExitStack() as stack:

        def override_attribute(owner: Any, name: str, value: Any) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            if forward := private_api.get_original_forward(module):
                override_attribute(module, "forward", forward)
            for override in private_api.get_kernel_overrides(module):
                override_attribute(*override)
        model.eval()
        if device.type == "cuda":
            override_attribute(torch.backends.cuda.matmul, "fp32_precision", "ieee")
            override_attribute(torch.backends.cudnn.conv, "fp32_precision", "ieee")  # type: ignore[attr-defined]
        with torch.autocast(device.type, enabled=False), fork_random_state(device):
            yield device
