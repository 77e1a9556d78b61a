"""The only training loop: `transformers.Trainer`, configured from a `TrainingConfig`."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from hf_coreset import private_api
from hf_coreset.config import NetworkConfig, TrainingConfig
from hf_coreset.devices import should_use_cpu
from hf_coreset.images.allocator import retain_freed_memory
from hf_coreset.options import TrainingOptions
from hf_coreset.training.classifier import Augmentation, Classifier
from hf_coreset.training.dataset import ArrayDataset, collate_batch

# The fields of `TrainingConfig` that have the same name and meaning in `TrainingArguments`.
SHARED_FIELDS = ("learning_rate", "weight_decay", "lr_scheduler_type", "warmup_steps", "bf16", "torch_compile")


def add_augmentation(network: nn.Module, config: NetworkConfig | TrainingOptions) -> nn.Module:
    return nn.Sequential(Augmentation(config.augmentation), network)


def build_trainer(
    body: nn.Module,
    dataset: ArrayDataset,
    config: TrainingConfig,
    seed: int,
    output_directory: Path,
    callbacks: list[TrainerCallback] | None = None,
    max_steps: int | None = None,
) -> Trainer:
    """Build a Trainer for `body`, which maps a batch of inputs to logits. `max_steps` overrides `config.epochs`."""
    use_cpu = should_use_cpu(config)
    # Only CUDA pins memory. On a Mac, a non-blocking transfer can read a batch that has already been freed.
    use_cuda = not use_cpu and torch.cuda.is_available()
    arguments = TrainingArguments(
        output_dir=str(output_directory),
        num_train_epochs=config.epochs,
        max_steps=max_steps or -1,
        per_device_train_batch_size=config.batch_size,
        per_device_eval_batch_size=2 * config.batch_size,
        max_grad_norm=0,
        seed=seed,
        data_seed=seed * 10_000 % 2**32,  # The sampler adds the epoch, so adjacent seeds would repeat row orders.
        use_cpu=use_cpu,
        dataloader_num_workers=config.dataloader_num_workers,
        dataloader_pin_memory=use_cuda,
        accelerator_config={"non_blocking": use_cuda},
        eval_accumulation_steps=64,
        remove_unused_columns=False,
        label_names=[],  # Otherwise `Trainer.predict` requires a loss.
        logging_nan_inf_filter=False,  # The filter synchronizes with the device in every step, and hides NaN.
        logging_strategy="no",
        save_strategy="no",
        save_total_limit=2,
        disable_tqdm=True,
        report_to="none",
        **{name: getattr(config, name) for name in SHARED_FIELDS},
    )
    private_api.use_one_gpu(arguments)  # Multiple GPUs require `accelerate launch`; DataParallel is slower.
    if use_cpu:
        retain_freed_memory()
    # A CUDA graph cannot be captured while other threads or processes use the device.
    use_graphs = arguments.world_size == 1 and not config.dataloader_num_workers and not config.torch_compile
    model = Classifier(body, min(config.batch_size, math.ceil(len(dataset) / arguments.world_size)), use_graphs)
    sgd = torch.optim.SGD, {"lr": arguments.learning_rate, "momentum": 0.9, "nesterov": True, "fused": True}
    optimizer = sgd if config.optim == "sgd" else None
    trainer = Trainer(model, arguments, collate_batch, dataset, callbacks=callbacks, optimizer_cls_and_kwargs=optimizer)
    trainer.remove_callback(PrinterCallback)
    private_api.skip_gradient_norm(trainer)
    return trainer


def predict_logits(
    trainer: Trainer, dataset: ArrayDataset, reduce_logits: Callable[[Tensor], Tensor] | None = None
) -> np.ndarray:
    """Return the eval-mode logits of `dataset`. `reduce_logits` is applied to every batch, to save memory."""
    trainer.preprocess_logits_for_metrics = (lambda logits, _: reduce_logits(logits)) if reduce_logits else None
    return np.asarray(trainer.predict(dataset).predictions)  # type: ignore[arg-type]
