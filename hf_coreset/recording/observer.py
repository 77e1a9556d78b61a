"""The recording state of one call of `Trainer.train`."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from torch import Tensor, nn
from transformers import Trainer

from hf_coreset.algorithms.diagnostics import diagnose_training
from hf_coreset.algorithms.dynamics import FORWARD_FIELDS, Dynamics
from hf_coreset.algorithms.reliability import estimate_reliability
from hf_coreset.algorithms.schedule import get_default_window, plan_schedule
from hf_coreset.algorithms.scores import compute_scores, get_history_scores, get_snapshot_fields
from hf_coreset.console import logger
from hf_coreset.distributed import run_on_main_process
from hf_coreset.errors import CoresetError, warn
from hf_coreset.gradients.objectives import extract_logits, reduce_logits
from hf_coreset.private_api import get_tensor_version
from hf_coreset.recording import checkpoints, missed_rows, trainer_hooks
from hf_coreset.recording.batches import IndexingCollator, extract_labels
from hf_coreset.recording.clean_view import find_clean_view, has_similar_scale
from hf_coreset.recording.data_digest import compute_data_digest
from hf_coreset.recording.evaluation_passes import DatasetView
from hf_coreset.recording.feature_file import FEATURE_SNAPSHOT_INDEX, FEATURES_FILE, FeatureWriter
from hf_coreset.recording.recorder import Recorder, merge_records
from hf_coreset.recording.request import RecordingRequest
from hf_coreset.recording.trainer_hooks import ModelCall

FLUSH_INTERVAL_STEPS = 100  # How often the host synchronizes with the device, and so how soon NaN logits are detected.


class Observer:
    """Hooks into `trainer`, and writes one file of records per epoch to `dynamics`.

    Each batch carries its row indices under `index_key`. The forward fields (for DU) are recorded in every epoch, and
    the snapshot fields (EL2N and GraNd) after each of `score_epochs`. One snapshot also writes the model's pooled
    features to `features_path`.
    """

    def __init__(self, request: RecordingRequest, trainer: Trainer, train_dataloader: Any, index_key: str) -> None:
        self._start_time = time.perf_counter()
        self.request = request
        self.trainer = trainer
        self.model: Any = trainer.model  # Without the wrappers for torch.compile and distributed training.
        loader = trainer_hooks.unwrap_data_loader(trainer, train_dataloader)
        self.row_count = len(loader.dataset)
        # Prefer `train_dataset`, which has the unused columns too, unless a subclass's loader has other rows.
        dataset: Any = trainer.train_dataset
        self.dataset = dataset if dataset is not None and len(dataset) == self.row_count else loader.dataset
        self.steps_per_epoch = math.ceil(len(train_dataloader) / trainer.args.gradient_accumulation_steps)
        epoch_count = trainer.state.max_steps // max(1, self.steps_per_epoch)
        schedule = plan_schedule(epoch_count, request.scores, request.window, request.score_epochs)
        self.score_epochs = schedule.score_epochs

        self.label_keys = tuple(dict.fromkeys((*(trainer.args.label_names or ()), "labels", "label")))
        self.records_history = bool(get_history_scores(request.scores))
        self.uses_training_logits = self.records_history and not request.clean_view
        collator = IndexingCollator(loader.collate_fn, index_key, self.label_keys, self.uses_training_logits)
        self.training_view = DatasetView(loader.dataset, collator, trainer.args)
        self.clean_view = self._resolve_clean_view(collator)
        # Whether batches of the clean view are known to be valid model inputs, even if training changes its batches.
        self.is_clean_view_trusted = request.clean_dataset is not None or request.clean_collator is not None

        self.recorder = Recorder(self.row_count, FORWARD_FIELDS)
        self.argument_names = trainer_hooks.get_argument_names(self.model)
        self.model_call: ModelCall | None = None  # Set by the first training step.
        self.last_saved_step = -1
        self.completed_epochs = 0
        self.is_epoch_open = False  # Whether a batch has been trained on since the last epoch ended.
        self.training_record_counts = np.zeros(self.row_count, np.int32)
        self.score_columns: dict[str, np.ndarray] | None = None  # Set when training ends.
        self.reliability: dict[str, float] = {}  # Set when training ends.
        self.has_features = False  # The same in every process, although only those that save have `features_path`.
        self.output_count = 0  # The number of logits per row.
        self._needs_features = request.keep_features
        self.should_write_run = trainer.is_world_process_zero()

        output_directory = Path(str(trainer.args.output_dir)).resolve()
        output_directory.mkdir(parents=True, exist_ok=True)
        # Trainer.push_to_hub skips names that start with an underscore.
        self._directory = TemporaryDirectory(prefix="_coreset-", dir=output_directory, ignore_cleanup_errors=True)
        self.dynamics = Dynamics(Path(self._directory.name))
        self.features_path = self.dynamics.directory / FEATURES_FILE
        self.hooks = trainer_hooks.install_hooks(trainer, loader, collator, self._observe_step, self.save_checkpoint)

    @property
    def window(self) -> int:
        return self.request.window or get_default_window(self.completed_epochs)

    def end_step(self) -> None:
        state = self.trainer.state
        if self.model_call is None:
            raise CoresetError(
                "A step ended and nothing was recorded: the batch reached training_step without its row indices. "
                "Pass the data loader's batches on with all their keys."
            )
        # `on_epoch_end` is too late: a checkpoint of an epoch's last step is saved before it, and resumes after it.
        if float(state.epoch or 0).is_integer():
            self._end_epoch()
        elif state.global_step == 1 or state.global_step % FLUSH_INTERVAL_STEPS == 0:
            self.recorder.flush_buffers()

    def end_truncated_epoch(self) -> None:
        """Complete an epoch that the Trainer left before its last batch, unless training stops there."""
        if self.is_epoch_open and not self.trainer.control.should_training_stop:
            self._end_epoch()

    def end_training(self) -> None:
        """Remove the hooks, and set `elapsed_seconds`, `score_columns` and `reliability` in every process."""
        self.take_pending_snapshot()
        self.hooks.close()
        if self.trainer.args.should_save:
            missed_rows.resolve_supplementary_records(self.dynamics, self.training_record_counts)
        self.elapsed_seconds = time.perf_counter() - self._start_time
        self.score_columns = run_on_main_process(
            lambda: compute_scores([self.dynamics], self.row_count, self.window, self.request.scores)
        )
        if not diagnose_training(self.score_columns, self.recorder.labels.to_array()):
            self.reliability = run_on_main_process(
                lambda: estimate_reliability([self.dynamics], self.window, self.request.scores)
            )

    def take_pending_snapshot(self) -> None:
        """If training stops early, replace the default `score_epochs` that it missed with the current weights."""
        epoch = self.completed_epochs
        if not self.model_call or self.request.score_epochs or max(self.score_epochs, default=0) <= epoch:
            return
        if self.score_epochs[0] > epoch:
            warn(f"Training ends before epoch {self.score_epochs[0]}, so EL2N and GraNd score its last weights.")
        has_snapshot = epoch in self.score_epochs
        self.score_epochs = (*(score_epoch for score_epoch in self.score_epochs if score_epoch < epoch), epoch)
        if not has_snapshot:
            path = self.dynamics.list_files().get(epoch)
            self._write_epoch(epoch, [*([np.load(path)] if path else []), self._take_snapshot()])

    def save_checkpoint(self, checkpoint: Path) -> None:
        if self.trainer.control.should_epoch_stop:  # A step checkpoint is saved before `on_epoch_end`.
            self.end_truncated_epoch()
        self.last_saved_step = self.trainer.state.global_step
        self.recorder.flush_buffers()
        metadata = {
            "settings": self._settings,
            "score_epoch": self.score_epochs,
            "data": self._data_digest,
            "epochs_done": self.completed_epochs,
            "has_features": self.has_features,
            "output_count": self.output_count,
        }
        if self.trainer.args.should_save:
            checkpoints.save_checkpoint(checkpoint, metadata, self.dynamics, self.recorder, self.model)

    def restore_checkpoint(self, checkpoint: Path) -> None:
        full_epochs, remaining_steps = divmod(self.trainer.state.global_step, self.steps_per_epoch)
        if self.trainer.args.ignore_data_skip and remaining_steps:
            raise CoresetError("Resuming in mid-epoch would repeat rows under ignore_data_skip=True. Set it to False.")
        arguments = checkpoint, self._settings, self._data_digest, full_epochs, self.dynamics
        restored = run_on_main_process(lambda: checkpoints.restore_checkpoint(*arguments))
        self.completed_epochs = restored.completed_epochs
        self.score_epochs = restored.score_epochs  # The default depends on the epoch count, which may have changed.
        self.has_features = restored.has_features
        self.output_count = restored.output_count
        self.recorder.records = restored.records
        self.recorder.labels = restored.labels
        self.training_record_counts = run_on_main_process(
            lambda: missed_rows.count_training_records(self.dynamics, self.row_count)
        )
        checkpoints.ensure_weights_restored(self.model, checkpoint, restored.weights_digest)

    @cached_property
    def _data_digest(self) -> str | None:
        """The first access is a collective operation of all processes."""
        return run_on_main_process(lambda: compute_data_digest(self.dataset))

    @property
    def _settings(self) -> dict[str, Any]:
        """The values that must not change between saving a checkpoint and resuming from it."""
        epochs = self.request.score_epochs
        return {
            "scores": sorted(self.request.scores),
            "clean_view": self.request.clean_view,
            "score_epoch": list(epochs) if len(epochs) > 1 else max(epochs, default=None),
            "rows": self.row_count,
            "steps_per_epoch": self.steps_per_epoch,
        }

    def _resolve_clean_view(self, collator: IndexingCollator) -> DatasetView | None:
        """Return the clean view if a score needs one. If none exists, drop the snapshot scores from the request."""
        if not self.request.clean_view and not self.score_epochs:
            return None
        collator = replace(collator, collate=self.request.clean_collator or collator.collate, should_validate=True)
        view = find_clean_view(self.request, self.trainer, self.training_view.dataset, collator)
        if view is None:
            self.request = replace(self.request, scores=get_history_scores(self.request.scores))
            self.score_epochs = ()
        return view

    @contextmanager
    def _observe_step(self, model: nn.Module, row_indices: Tensor, batch: dict[str, Any]) -> Iterator[None]:
        self.is_epoch_open = True
        versions = {key: get_tensor_version(value) for key, value in batch.items() if isinstance(value, Tensor)}
        labels = extract_labels(batch, self.label_keys).clone() if self.uses_training_logits else None

        def record_logits(logits: Tensor, row_labels: Tensor) -> None:
            row_labels = row_labels.to(logits.device)
            self.recorder.add_batch(row_indices, row_labels, reduce_logits(logits, row_labels))

        def on_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            arguments = dict(zip(self.argument_names, args, strict=False)) | kwargs
            is_first_step = self.model_call is None
            self.model_call = self.model_call or ModelCall.from_arguments(arguments, batch, self.label_keys)
            if not self.model_call.is_batch_unchanged(arguments, batch, versions):
                self._check_changed_batch(self.model_call, row_indices, arguments)
            if is_first_step and labels is not None and self.request.clean_dataset is not None:
                self._check_clean_labels(row_indices, labels)
            if is_first_step and 0 in self.score_epochs and self.trainer.state.global_step == 0:
                self._write_epoch(0, [self._take_snapshot()])
            if self.clean_view and self.request.clean_view and self.records_history:
                record_logits(*self.clean_view.predict_rows(self.model, self.model_call, row_indices))

        def on_return(output: Any) -> None:
            logits = extract_logits(output)  # This also rejects unsupported outputs when nothing is recorded here.
            self.output_count = logits.shape[1]
            if labels is not None:
                record_logits(logits, labels)

        with trainer_hooks.intercept_forward(model, on_call, on_return):
            yield

    def _end_epoch(self) -> None:
        self.completed_epochs += 1
        self.is_epoch_open = False
        parts = [self._add_missed_rows(self.recorder.take_records())] if self.records_history else []
        if self.completed_epochs in self.score_epochs:
            parts.append(self._take_snapshot())
        self._write_epoch(self.completed_epochs, parts)

    def _add_missed_rows(self, records: np.ndarray) -> np.ndarray:
        is_missed = np.isnan(records["probability"])
        self.training_record_counts += ~is_missed
        needs_record = is_missed & (self.training_record_counts < missed_rows.MIN_TRAINING_RECORDS)
        row_indices = np.flatnonzero(needs_record & ~self.recorder.is_ignored)
        if not len(row_indices):
            return records
        view = self.clean_view if self.request.clean_view else self.training_view
        assert view and self.model_call
        supplementary_records = view.record_rows(self.model, self.model_call, self.recorder, row_indices)
        return missed_rows.add_supplementary_records(records, supplementary_records)

    def _take_snapshot(self) -> np.ndarray:
        assert self.clean_view and self.model_call
        recorder = Recorder(self.row_count, get_snapshot_fields(self.request.scores), self.recorder.labels)
        # Until the chosen snapshot, each one replaces the features, so that an early stop leaves some.
        is_due = self.completed_epochs <= self.score_epochs[min(FEATURE_SNAPSHOT_INDEX, len(self.score_epochs) - 1)]
        writer = None
        if self._needs_features and (is_due or not self.has_features):
            writer = FeatureWriter(self.features_path, self.row_count, self.trainer.args)
        records = self.clean_view.record_rows(self.model, self.model_call, recorder, np.arange(self.row_count), writer)
        if writer:
            self._finish_features(writer)
        return records

    def _finish_features(self, writer: FeatureWriter) -> None:
        writer.finish_file()
        self.has_features |= not writer.problem
        if not self.has_features:
            self._needs_features = False
            logger.info(
                f"CoresetCallback: {writer.problem}, so there are no features. The coreset is selected by the scores "
                "alone, without a label-error check."
            )

    def _write_epoch(self, epoch: int, parts: list[np.ndarray]) -> None:
        if parts and self.trainer.args.should_save:
            self.dynamics.write_epoch(epoch, merge_records(parts))

    def _check_changed_batch(self, call: ModelCall, row_indices: Tensor, arguments: Any) -> None:
        """Reject a Trainer that changes the batch before the forward pass, unless every score uses the clean view."""
        if self.clean_view and self.clean_view.is_inferred and not self.is_clean_view_trusted:
            # An inferred view is valid if the change only mixed the images, but not if it normalized them.
            inputs = call.build_inputs(self.clean_view.fetch_batch(row_indices.tolist()))
            self.is_clean_view_trusted = all(has_similar_scale(inputs[key], arguments[key]) for key in call.batch_keys)
        if self.uses_training_logits or not self.is_clean_view_trusted:
            raise CoresetError(
                "The Trainer changed the batch before calling the model, as Mixup and CutMix do, so the logits may not "
                "belong to their rows. Move that change into the dataset, or pass "
                "CoresetCallback(clean_view=True, clean_dataset=...) with rows that are ready for the model."
            )

    def _check_clean_labels(self, row_indices: Tensor, training_labels: Tensor) -> None:
        view = self.clean_view
        if view and view.extract_labels(view.fetch_batch(row_indices.tolist())).tolist() != training_labels.tolist():
            raise CoresetError("Expected clean_dataset to have train_dataset's rows in order, but its labels differ.")
