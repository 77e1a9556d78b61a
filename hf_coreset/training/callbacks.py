"""Trainer callbacks for progress, early termination and checkpoints."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accelerate import PartialState
from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_coreset.console import create_progress_bar, logger
from hf_coreset.distributed import run_on_main_process
from hf_coreset.formatting import format_duration

UNTIMED_STEPS = 3  # The first steps are slower than the rest.
ESTIMATE_AFTER_SECONDS = 3
COMPLETION_MARKER = "whole"  # A stored name: the file that is written last into a checkpoint directory.


class TrainingProgress(TrainerCallback):
    """Shows a progress bar for training and prediction, and times the training loop.

    `extra_ratio` is the length of all other pending work, divided by the length of this training. Unless it is None,
    the remaining time is logged once, as soon as the step rate has been measured.
    """

    def __init__(self, description: str, extra_ratio: float | None = None) -> None:
        self.description = description
        self.extra_ratio = extra_ratio
        self.bar: Any = None

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **kwargs: Any) -> None:
        self.first_step = state.global_step
        self.bar = create_progress_bar(
            self.description, total=state.max_steps, initial=self.first_step, unit="step", delay=0
        )
        self.loop_start = self.timing_start = time.perf_counter()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, *_: Any, **kwargs: Any) -> None:
        self.bar.update()
        timed_steps = state.global_step - self.first_step - UNTIMED_STEPS
        seconds = time.perf_counter() - self.timing_start
        if timed_steps <= 0:
            self.timing_start += seconds
        elif self.extra_ratio is not None and (seconds > ESTIMATE_AFTER_SECONDS or timed_steps > state.max_steps / 10):
            remaining_steps = state.max_steps * (1 + self.extra_ratio) - state.global_step
            logger.info(f"About {format_duration(remaining_steps * seconds / timed_steps)} to go.")
            self.extra_ratio = None

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self.loop_seconds = time.perf_counter() - self.loop_start
        self.bar.close()
        self.bar = None

    def on_prediction_step(self, *args: Any, **kwargs: Any) -> None:
        if self.bar is None:
            self.bar = create_progress_bar(self.description, total=len(kwargs["eval_dataloader"]), unit="batch")
        self.bar.update()

    def on_predict(self, *args: Any, **kwargs: Any) -> None:
        self.bar.close()
        self.bar = None


@dataclass
class EpochLimit(TrainerCallback):
    """Ends training after `epochs`, without shortening the learning rate schedule."""

    epochs: int

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **kwargs: Any) -> None:
        state.max_steps = max(1, self.epochs * len(kwargs["train_dataloader"]))


class CheckpointScheduler(TrainerCallback):
    """Saves after an epoch if saving stays near 1% of the training time, and every five minutes within an epoch."""

    def __init__(self, model: nn.Module) -> None:
        self.interval_seconds = 100 * estimate_checkpoint_bytes(model) / 1e9  # Assumes a write speed of 1 GB/s.
        self.last_save_time = time.perf_counter()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        is_epoch_end = float(state.epoch or 0).is_integer()
        if (is_epoch_end or state.global_step % 50 == 0) and state.global_step < state.max_steps:
            deadline = self.last_save_time + max(self.interval_seconds, 0 if is_epoch_end else 300)
            control.should_save = run_on_main_process(lambda: time.perf_counter() > deadline)

    def on_save(self, args: TrainingArguments, state: TrainerState, *_: Any, **kwargs: Any) -> None:
        PartialState().wait_for_everyone()  # Every process saves its random state.
        if args.should_save:
            Path(str(args.output_dir), f"checkpoint-{state.global_step}", COMPLETION_MARKER).touch()
        self.last_save_time = time.perf_counter()


def estimate_checkpoint_bytes(model: nn.Module) -> int:
    return 3 * sum(parameter.nbytes for parameter in model.parameters())  # The weights and AdamW's two moments.


def find_latest_checkpoint(directory: Path) -> Path | None:
    """Return the complete checkpoint in `directory` with the highest step, or None if there is none."""
    checkpoints = (marker.parent for marker in directory.glob(f"checkpoint-*/{COMPLETION_MARKER}"))
    return max(checkpoints, key=lambda path: int(path.name.rpartition("-")[2]), default=None)
