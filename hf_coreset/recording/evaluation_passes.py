"""Eval-mode passes over training rows: for EL2N and GraNd, the DU paper's clean view, and rows that an epoch missed."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from accelerate.utils import broadcast, send_to_device
from torch import Tensor, nn
from transformers import TrainingArguments

from hf_coreset.console import create_progress_bar
from hf_coreset.gradients.head_inputs import FeatureReader, capture_head_inputs, read_no_features
from hf_coreset.gradients.isolation import fork_random_state, use_exact_evaluation
from hf_coreset.gradients.norms import compute_grand_and_el2n
from hf_coreset.gradients.objectives import compute_error_vectors, extract_logits, reduce_logits
from hf_coreset.private_api import unwrap_compiled_model
from hf_coreset.recording import batches
from hf_coreset.recording.feature_file import FeatureWriter
from hf_coreset.recording.recorder import Recorder
from hf_coreset.recording.trainer_hooks import ModelCall

PROBE_ROW_COUNT = 64
MAX_PROBE_FETCH_COUNT = 512  # Rows fetched over all trials, to detect an augmentation that rarely applies.
GRAND_BATCH_BYTES = 2**27
MAX_GRAND_BATCH_SIZE = 2048


@dataclass
class DatasetView:
    """The training rows under one transform and collator, outside the training loop."""

    dataset: Any
    collator: batches.IndexingCollator
    args: TrainingArguments
    is_inferred: bool = False  # Whether the transform comes from `eval_dataset` or the processor, not from the user.

    @property
    def probe_indices(self) -> list[int]:
        return batches.sample_evenly(len(self.dataset), PROBE_ROW_COUNT)

    def fetch_batch(self, row_indices: Sequence[int]) -> Any:
        with fork_random_state():
            return self.collator(batches.IndexedDataset(self.dataset).__getitems__(row_indices))

    def extract_labels(self, batch: Any) -> Tensor:
        return batches.extract_labels(batch, self.collator.label_keys)

    def find_random_component(self) -> Literal["dataset", "collator"] | None:
        """Fetch the probe rows repeatedly, and return the component that makes them differ, if any."""
        row_indices = self.probe_indices

        def fetch_tensors(dataset_context: Any, collator_context: Any) -> dict[str, Tensor]:
            with dataset_context:
                items = batches.IndexedDataset(self.dataset).__getitems__(row_indices)
            with collator_context:
                return batches.filter_row_tensors(self.collator(items), len(row_indices))

        max_trials = MAX_PROBE_FETCH_COUNT // len(row_indices)
        if _is_random(lambda: fetch_tensors(nullcontext(), fork_random_state(seed=0)), max_trials):
            return "dataset"
        if _is_random(lambda: fetch_tensors(fork_random_state(seed=0), nullcontext()), max_trials):
            return "collator"
        return None

    def predict_rows(self, model: nn.Module, call: ModelCall, row_indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits and labels of `row_indices`, as one batch."""
        with use_exact_evaluation(model) as device, torch.no_grad():
            batch = send_to_device(self.fetch_batch(row_indices.tolist()), device)
            return extract_logits(model(**call.build_inputs(batch))), self.extract_labels(batch)

    def record_rows(
        self,
        model: nn.Module,
        call: ModelCall,
        recorder: Recorder,
        row_indices: np.ndarray,
        feature_writer: FeatureWriter | None = None,
    ) -> np.ndarray:
        """Return the records of `recorder` after evaluating `row_indices`, which are divided among the processes.

        `feature_writer` receives the pooled features of the same forward passes.
        """
        model = unwrap_compiled_model(model)  # A compiled graph would skip the hooks that read the features.
        capture_features = capture_head_inputs(model) if feature_writer else nullcontext(read_no_features)
        needs_gradients = "grand" in recorder.fields
        local_indices = row_indices[self.args.process_index :: self.args.world_size].tolist()
        description = "GraNd" if needs_gradients else "EL2N" if "el2n" in recorder.fields else "Unsampled rows"
        with use_exact_evaluation(model) as device, _use_main_process_buffers(model, self.args):
            loader: Any = torch.utils.data.DataLoader(
                batches.IndexedDataset(self.dataset),  # type: ignore[arg-type]
                batch_size=self._get_grand_batch_size() if needs_gradients else self.args.per_device_train_batch_size,
                sampler=local_indices,
                collate_fn=self.collator,
                num_workers=self.args.dataloader_num_workers,
                multiprocessing_context=getattr(self.args, "dataloader_multiprocessing_context", None),
            )
            progress_bar = create_progress_bar(description, total=len(local_indices), unit="row")
            with progress_bar, capture_features as read_features:
                for batch in loader:
                    batch = send_to_device(batch, device)
                    labels = self.extract_labels(batch)
                    values, features = _compute_fields(
                        model, call.build_inputs(batch), labels, recorder.fields, read_features
                    )
                    recorder.add_batch(batch[self.collator.index_key], labels, values)
                    if feature_writer:
                        feature_writer.add_batch(batch[self.collator.index_key], features)
                    progress_bar.update(len(labels))
        return recorder.take_records()

    def _get_grand_batch_size(self) -> int:
        """Return a large batch size: `compute_grand_and_el2n` bounds its memory itself, and plans once per call."""
        row_bytes = sum(tensor.nbytes for tensor in batches.filter_row_tensors(self.fetch_batch([0]), 1).values())
        return min(MAX_GRAND_BATCH_SIZE, max(1, GRAND_BATCH_BYTES // row_bytes))


def _compute_fields(
    model: nn.Module, inputs: Any, labels: Tensor, fields: tuple[str, ...], read_features: FeatureReader
) -> tuple[dict[str, Tensor], Tensor]:
    """Return the values of `fields`, and the result of `read_features`."""
    if "grand" in fields:
        grand, el2n, features = compute_grand_and_el2n(model, inputs, labels, read_features)
        values = {"grand": grand, "el2n": el2n}
    else:
        with torch.no_grad():
            logits = extract_logits(model(**inputs))
        features = read_features(logits)
        values = reduce_logits(logits, labels) | {"el2n": compute_error_vectors(logits, labels).norm(dim=1)}
    return {name: values[name] for name in fields}, features


def _is_random(fetch: Callable[[], dict[str, Tensor]], max_trials: int) -> bool:
    """Return whether `fetch` returns other values under another seed.

    If it consumes random numbers it gets `max_trials` instead of one, because its augmentation may apply to few rows.
    """

    def run_seeded(function: Callable[[], dict[str, Tensor]], seed: int) -> tuple[dict[str, Tensor], tuple[float, ...]]:
        with fork_random_state(seed=seed):
            return function(), (random.random(), np.random.random(), torch.rand(1).item())

    reference, next_random_numbers = run_seeded(fetch, 0)
    _, first_random_numbers = run_seeded(dict, 0)
    trial_count = 1 if next_random_numbers == first_random_numbers else max_trials
    for seed in range(1, 1 + trial_count):
        tensors, _ = run_seeded(fetch, seed)
        if not all(batches.has_equal_values(reference[name], tensor) for name, tensor in tensors.items()):
            return True
    return False


@contextmanager
def _use_main_process_buffers(model: nn.Module, args: TrainingArguments) -> Iterator[None]:
    """Use the main process's BatchNorm statistics, which a checkpoint stores. Between steps, each process's differ."""
    buffers = [buffer.data for buffer in model.buffers() if buffer.is_floating_point()] if args.world_size > 1 else []
    local_values = [buffer.clone() for buffer in buffers]
    try:
        broadcast(buffers)
        yield
    finally:
        for buffer, value in zip(buffers, local_values, strict=True):
            buffer.copy_(value)
