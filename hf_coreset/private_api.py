"""Every use of another library's private API. tests/test_private_api.py checks the behavior that each one relies on."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from types import MethodType
from typing import Any


def get_row_indices(dataset: Any) -> Any:
    """Return the indices mapping of a shuffled or filtered `dataset`, or None if it has none."""
    return None if dataset._indices is None else dataset._indices.column(0)


def get_fingerprint(dataset: Any) -> str:
    return dataset._fingerprint


def remove_unused_columns(trainer: Any, dataset: Any) -> Any:
    return trainer._remove_unused_columns(dataset, "clean")


def iterate_train_calls() -> Iterator[tuple[Any, Any]]:
    """Yield `self` and `resume_from_checkpoint` of each `train` method on the call stack, innermost first."""
    frame = inspect.currentframe()
    while frame := frame.f_back if frame else None:
        if frame.f_code.co_name == "train":
            yield frame.f_locals.get("self"), frame.f_locals.get("resume_from_checkpoint")


def get_checkpoint_directory(output_dir: Any = None, _internal_call: bool = False, **kwargs: Any) -> Path | None:
    """Return the checkpoint that `Trainer.save_model` writes with these arguments, or None if it writes none."""
    return Path(output_dir) if _internal_call and output_dir else None


def use_one_gpu(arguments: Any) -> None:
    arguments._n_gpu = min(1, arguments.n_gpu)


def skip_gradient_norm(trainer: Any) -> None:
    """Stop `trainer` from reading every gradient twice per step only to log the norm."""
    trainer._get_grad_norm = lambda model, grad_norm=None: grad_norm


def unwrap_compiled_model(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)


def get_original_forward(module: Any) -> Any:
    """Return the `forward` of `module` that accelerate wrapped in autocast, or None if it is not wrapped."""
    return vars(module).get("_original_forward")


def get_kernel_overrides(module: Any) -> list[tuple[Any, str, Any]]:
    """Return the `(owner, attribute, value)` assignments that make `module` use torch's operators, not Hub kernels.

    The public `reset_kernels` cannot be undone without loading kernels, which may need a download.
    """
    # While `_use_kernels` is true, every `train()` and `eval()` loads the kernels of that mode.
    overrides: list[tuple[Any, str, Any]] = [(module, "_use_kernels", False)] if "_use_kernels" in vars(module) else []
    for layer in (module, *vars(module).get("_kernel_funcs", {}).values()):
        attribute = "_old_forward" if "_hf_hook" in vars(layer) else "forward"  # accelerate's hook wraps `forward`.
        if hasattr(type(layer), "kernel_layer_name") and attribute in vars(layer):
            overrides.append((layer, attribute, MethodType(type(layer).forward, layer)))
    return overrides


def get_tensor_version(tensor: Any) -> int:
    """Return the number of in-place operations applied to `tensor`."""
    return tensor._version


def is_under_vmap(tensor: Any) -> bool:
    import torch

    return torch._C._functorch.is_batchedtensor(tensor)


def reshape_without_view(tensor: Any, shape: tuple[int, ...]) -> Any:
    """Reshape `tensor` so that autograd sees no view: an in-place operation then neither copies nor skips its hooks."""
    import torch

    return torch.ops.aten._unsafe_view(tensor, shape)


def is_batch_norm(module: Any) -> bool:
    import torch

    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm)


def has_cpu_bf16_support() -> bool:
    import torch

    return torch.cpu._is_avx512_bf16_supported()
