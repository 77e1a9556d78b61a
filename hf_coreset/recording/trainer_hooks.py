"""Hooks into a running Trainer, whose callback events include neither the batch nor the logits."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import Trainer

from hf_coreset import private_api
from hf_coreset.errors import CoresetError
from hf_coreset.recording.batches import IndexedDataset, IndexingCollator, has_equal_values


def find_running_trainer() -> tuple[Trainer, Path | None]:
    """Return the Trainer whose `train` is on the call stack, and the checkpoint that it resumes from."""
    for trainer, checkpoint in private_api.iterate_train_calls():
        if isinstance(trainer, Trainer):
            return trainer, Path(checkpoint) if isinstance(checkpoint, str | Path) else None
    raise CoresetError("CoresetCallback needs a transformers.Trainer: pass it as callbacks=[...] and call train().")


def unwrap_data_loader(trainer: Trainer, train_dataloader: Any) -> Any:
    """Return the torch loader inside accelerate's `train_dataloader`. Reject sharded weights and streamed data."""
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        raise CoresetError(
            "CoresetCallback needs the complete weights in each process, but FSDP and DeepSpeed shard them. "
            "Score with plain data parallelism (accelerate launch --multi_gpu); a smaller model is sufficient."
        )
    loader = getattr(train_dataloader, "base_dataloader", train_dataloader)
    if isinstance(loader.dataset, torch.utils.data.IterableDataset) or loader.batch_sampler is None:
        raise CoresetError(
            "Expected a train_dataset with a length and row indices, found a stream. "
            "Load it without streaming=True, or use Dataset.from_generator."
        )
    return loader


def install_hooks(
    trainer: Trainer,
    loader: Any,
    collator: IndexingCollator,
    observe_step: Callable[..., Any],
    save_records: Callable[[Path], None],
) -> ExitStack:
    """Patch `trainer` and `loader` until the returned stack is closed.

    Each training step runs inside the context manager `observe_step(model, row_indices, batch)`.

    `save_records(directory)` runs while the Trainer writes a checkpoint, after the weights and before the state. The
    `on_save` event is too late: a failure before it would leave a resumable checkpoint without records.
    """
    state = trainer.state
    save_model = trainer.save_model
    training_step = trainer.training_step

    def run_observed_step(model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        if collator.index_key not in inputs:  # An exception left this hook on a Trainer that now has another loader.
            return training_step(model, inputs, *args, **kwargs)
        with observe_step(model, inputs.pop(collator.index_key), dict(inputs)):
            return training_step(model, inputs, *args, **kwargs)

    def save_model_and_records(*args: Any, **kwargs: Any) -> None:
        save_model(*args, **kwargs)
        directory = private_api.get_checkpoint_directory(*args, **kwargs)
        if directory and trainer.state is state:  # A later `train` call has a new state.
            save_records(directory)

    stack = ExitStack()
    for owner, name, value in (
        (loader, "dataset", IndexedDataset(loader.dataset)),
        (loader, "collate_fn", collator),
        (trainer, "training_step", run_observed_step),
        (trainer, "save_model", save_model_and_records),
    ):
        attributes = vars(owner)  # DataLoader forbids plain assignment.
        if name in attributes:
            stack.callback(attributes.__setitem__, name, attributes[name])
        else:
            stack.callback(attributes.pop, name, None)
        attributes[name] = value
    return stack


@contextmanager
def intercept_forward(model: nn.Module, on_call: Callable[..., None], on_return: Callable[..., None]) -> Iterator[None]:
    """Call `on_call(args, kwargs)` and `on_return(output)` around the first forward pass that has gradients enabled.

    The hooks are removed from `model` on exit, also after an exception.
    """
    stage = "waiting"

    def handle_call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nonlocal stage
        if stage == "waiting" and torch.is_grad_enabled():
            stage = "preparing"  # `on_call` may run the model itself.
            on_call(args, kwargs)
            stage = "running"

    def handle_return(module: nn.Module, args: Any, output: Any) -> None:
        nonlocal stage
        if stage == "running":
            stage = "finished"
            on_return(output)

    with model.register_forward_pre_hook(handle_call, with_kwargs=True), model.register_forward_hook(handle_return):
        yield
    if stage != "finished":
        raise CoresetError(
            "A training step ran without calling the model, so nothing was recorded. "
            "In compute_loss, call the `model` argument itself: model(...), not model.forward(...) or its submodules."
        )


@dataclass
class ModelCall:
    """How training calls the model, so that evaluation passes can call it the same way."""

    batch_keys: dict[str, str]  # By argument name. Labels are excluded.
    constants: dict[str, Any]

    @classmethod
    def from_arguments(cls, arguments: dict[str, Any], batch: Mapping[str, Any], label_keys: Sequence[str]) -> Self:
        """Match the `arguments` of one forward pass to the tensors of `batch`, by identity or else by name."""
        batch_keys = {
            name: next((key for key, tensor in batch.items() if tensor is value), name)
            for name, value in arguments.items()
            if isinstance(value, Tensor) and value.ndim > 0 and name not in label_keys
        }
        constants = {name: value for name, value in arguments.items() if isinstance(value, bool | int | float | str)}
        constants.pop("num_items_in_batch", None)
        return cls({name: key for name, key in batch_keys.items() if key not in label_keys}, constants)

    def build_inputs(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        if missing_keys := [key for key in self.batch_keys.values() if key not in batch]:
            raise CoresetError(f"Training passes the model {missing_keys}, but a clean batch has only {list(batch)}.")
        return {name: batch[key] for name, key in self.batch_keys.items()} | self.constants

    def is_batch_unchanged(self, arguments: dict[str, Any], batch: Mapping[str, Any], versions: dict[str, int]) -> bool:
        """Return whether `arguments` have the values that `batch` had at its tensor `versions`.

        This synchronizes with the device only if the tensors were copied.
        """
        return all(
            key in versions
            and private_api.get_tensor_version(batch[key]) == versions[key]
            and (arguments[name] is batch[key] or has_equal_values(arguments[name], batch[key]))
            for name, key in self.batch_keys.items()
            if name in arguments
        )


def get_argument_names(model: Any) -> list[str]:
    """Return the parameter names of `model.forward`, looking through torch.compile and PEFT wrappers."""
    model = private_api.unwrap_compiled_model(model)
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    return list(inspect.signature(model.forward).parameters)
