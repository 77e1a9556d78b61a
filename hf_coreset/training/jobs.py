"""`TrainingJob`, a picklable description of one training, and `run_training`, which executes it."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import TrainerCallback

from hf_coreset.algorithms.probes import TargetReader, fit_probe, split_rows
from hf_coreset.config import TrainingConfig
from hf_coreset.console import create_progress_bar, logger
from hf_coreset.data.targets import Targets
from hf_coreset.distributed import get_process_count, run_on_main_process
from hf_coreset.errors import CoresetError
from hf_coreset.images.networks import build_network
from hf_coreset.storage import compute_digest
from hf_coreset.training.callbacks import CheckpointScheduler, EpochLimit, TrainingProgress, find_latest_checkpoint
from hf_coreset.training.dataset import ArrayDataset, InputArray
from hf_coreset.training.probe import build_probe
from hf_coreset.training.trainer import add_augmentation, build_trainer, predict_logits


@dataclass(frozen=True, eq=False)
class TrainingData:
    """The data that all jobs of one executor have in common."""

    inputs: InputArray
    targets: Targets
    digest: str = ""  # Of the split's images and labels. A checkpoint only resumes on data with the same digest.
    prediction_sets: Mapping[Any, ArrayDataset] = field(default_factory=dict)  # Predicted after every training.


@dataclass(frozen=True)
class Recording:
    """How a job records training dynamics."""

    create_callback: Callable[[], TrainerCallback]
    last_epoch: int  # Training ends here. The learning rate schedule still spans `TrainingConfig.epochs`.
    overhead_epochs: float  # The cost of recording, for time estimates.


@dataclass(frozen=True, eq=False)
class TrainingJob:
    key: str  # Equal only for jobs with equal results. It also names the checkpoint directory.
    description: str
    config: TrainingConfig
    row_indices: np.ndarray
    seed: int
    max_steps: int | None = None  # Overrides `config.epochs`.
    reduce_logits: Callable[[Tensor], Tensor] | None = None  # Applied to every predicted batch, to save memory.
    recording: Recording | None = None
    read_soft_labels: TargetReader | None = None  # If set, the loss is the cross-entropy with these.
    is_solved_exactly: bool = False  # Whether it is a linear probe for `fit_probe`, without a seed or a step limit.

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.row_indices) / (self.config.batch_size * get_process_count()))

    @property
    def step_count(self) -> int:
        epochs = max(1, self.recording.last_epoch) if self.recording else self.config.epochs
        return self.max_steps or epochs * self.steps_per_epoch

    @property
    def workload(self) -> float:
        """The estimated duration in training steps, with the cost of recording."""
        return self.step_count + (self.recording.overhead_epochs * self.steps_per_epoch if self.recording else 0)


@dataclass(frozen=True)
class TrainingOutput:
    predictions: dict[Any, np.ndarray]  # With the keys of `TrainingData.prediction_sets`.
    loop_seconds: float  # Without the setup, which would hide the time that a short training saves.
    total_seconds: float  # With the setup. After a resume, extrapolated to all steps.
    recorder: Any  # The callback of `TrainingJob.recording`, or None.
    iteration_count: int | None = None  # Of the solver, if the job `is_solved_exactly`.


def run_training(
    job: TrainingJob, data: TrainingData, checkpoint_directory: Path | None = None, extra_ratio: float | None = None
) -> TrainingOutput:
    """Train the model of `job` on `data`, then predict `data.prediction_sets`. Every process must call this.

    With `checkpoint_directory`, the training saves checkpoints there and resumes from the latest one.
    `extra_ratio` is passed to `TrainingProgress`.
    """
    if job.is_solved_exactly:
        return run_on_main_process(lambda: _solve_probe(job, data))
    start_time = time.perf_counter()
    labels = data.targets.to_training_labels(job.row_indices)
    data_digest = compute_digest(data.digest, job.row_indices)
    dataset = ArrayDataset(data.inputs, job.row_indices, labels, data_digest, job.read_soft_labels)
    model = _build_model(job, data)
    progress = TrainingProgress(job.description, extra_ratio)
    callbacks = [job.recording.create_callback(), EpochLimit(job.recording.last_epoch)] if job.recording else []
    checkpoint = None
    if checkpoint_directory:
        callbacks.append(CheckpointScheduler(model))
        if checkpoint := run_on_main_process(lambda: find_latest_checkpoint(checkpoint_directory)):
            logger.info(f"Continuing from {checkpoint}.")
    with TemporaryDirectory() as temporary_directory:
        directory = checkpoint_directory or Path(temporary_directory)
        trainer = build_trainer(model, dataset, job.config, job.seed, directory, [*callbacks, progress], job.max_steps)
        trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
        total_seconds = (time.perf_counter() - start_time) / (1 - progress.first_step / trainer.state.max_steps)
        datasets = data.prediction_sets
        predictions = {name: predict_logits(trainer, dataset, job.reduce_logits) for name, dataset in datasets.items()}
    if any(np.isnan(values).any() for values in predictions.values()):
        raise CoresetError(f"Training on {job.description} diverged to NaN. Pass a lower --learning-rate.")
    return TrainingOutput(predictions, progress.loop_seconds, total_seconds, callbacks[0] if job.recording else None)


def _solve_probe(job: TrainingJob, data: TrainingData) -> TrainingOutput:
    start_time = time.perf_counter()
    read_targets = job.read_soft_labels or partial(_read_label_vectors, data.targets)
    with create_progress_bar(job.description, unit="step") as bar:
        probe = fit_probe(data.inputs, job.row_indices, read_targets, data.targets.classes.is_multi_label, bar.update)
    seconds = time.perf_counter() - start_time

    def predict_rows(inputs: InputArray, row_indices: np.ndarray) -> np.ndarray:
        logits = probe.compute_logits(inputs[row_indices])
        return job.reduce_logits(torch.from_numpy(logits)).numpy() if job.reduce_logits else logits

    predictions = {}
    for name, dataset in data.prediction_sets.items():
        chunks = split_rows(dataset.row_indices, max(probe.weights.shape))
        predictions[name] = np.concatenate([predict_rows(dataset.inputs, row_indices) for row_indices in chunks])
    return TrainingOutput(predictions, seconds, seconds, None, probe.iteration_count)


def _read_label_vectors(targets: Targets, row_indices: np.ndarray) -> np.ndarray:
    """Return the one-hot or multi-hot vectors of `row_indices`."""
    labels = targets.to_training_labels(row_indices)
    if targets.classes.is_multi_label:
        return labels
    return np.equal.outer(labels, np.arange(len(targets.classes.names))).astype(np.float32)


def _build_model(job: TrainingJob, data: TrainingData) -> nn.Module:
    class_count = len(data.targets.classes.names)
    network = job.config.network
    if network is None:
        return build_probe(data.inputs, job.row_indices, class_count, job.seed)
    return add_augmentation(build_network(network, class_count, job.seed, network.revision), network)
