"""Stores the recorded dynamics inside the Trainer's checkpoints, so that any one checkpoint suffices to resume."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from hf_coreset import private_api
from hf_coreset.algorithms.dynamics import Dynamics
from hf_coreset.algorithms.schedule import get_recorded_epochs, to_score_epochs
from hf_coreset.errors import CoresetError, warn
from hf_coreset.recording.data_digest import hash_chunks
from hf_coreset.recording.feature_file import FEATURES_FILE, load_features
from hf_coreset.recording.recorder import ObservedLabels, Recorder
from hf_coreset.storage import link_or_copy, read_json, replace_atomically, wrap_read_errors, write_json

# Version 1 lacks the keys `data` and `label_sets`. Up to version 2, `score_epoch` is one epoch or null, and not a list,
# and there are no features.
FORMAT_VERSION = 3
DIRECTORY_NAME = "coreset"
STATE_FILE = "state.json"
OPEN_EPOCH_FILE = "open-epoch.npz"
RESUME_ADVICE = "Resume from another checkpoint, or delete this one and train from the start."


@dataclass
class RestoredState:
    records: np.ndarray  # Of the epoch that was in progress.
    labels: ObservedLabels
    score_epochs: tuple[int, ...]
    weights_digest: str
    completed_epochs: int
    has_features: bool
    output_count: int


def save_checkpoint(
    checkpoint: Path, metadata: dict[str, Any], dynamics: Dynamics, recorder: Recorder, model: nn.Module
) -> None:
    """Add the files in the directory of `dynamics`, the open epoch of `recorder` and `metadata` to `checkpoint`."""
    with replace_atomically(checkpoint / DIRECTORY_NAME) as directory:
        directory.mkdir()
        for path in _list_files(dynamics, metadata["has_features"]):
            link_or_copy(path, directory / path.name)
        np.savez(directory / OPEN_EPOCH_FILE, records=recorder.records, labels=recorder.labels.ids)
        state = {"format_version": FORMAT_VERSION, **metadata, "weights": _compute_weights_digest(model)}
        write_json(directory / STATE_FILE, state | {"label_sets": list(recorder.labels.set_ids)})


def restore_checkpoint(
    checkpoint: Path, settings: dict[str, Any], data_digest: str | None, completed_epochs: int, dynamics: Dynamics
) -> RestoredState:
    """Link the completed epochs of `checkpoint` into `dynamics`, and return the remaining state.

    `settings` and `data_digest` must match the stored ones. `completed_epochs` applies only to a checkpoint that does
    not store its epoch count.
    """
    directory = checkpoint / DIRECTORY_NAME
    if not (directory / STATE_FILE).exists():
        raise CoresetError(
            f"Expected recorded dynamics in {directory}, found none, so the earlier epochs would be missing. "
            "Resume from a checkpoint saved with CoresetCallback, or train from the start."
        )
    with wrap_read_errors(directory / STATE_FILE, RESUME_ADVICE):
        state = read_json(directory / STATE_FILE)
    if state["format_version"] > FORMAT_VERSION:
        raise CoresetError(f"{directory} was written by a newer hf_coreset. Upgrade to resume from it.")
    stored_settings = state["settings"].items()
    changes = [f"{name}={value}, now {settings[name]}" for name, value in stored_settings if value != settings[name]]
    if changes:
        raise CoresetError(f"{checkpoint} was recorded with other settings ({'; '.join(changes)}). Pass the same ones.")
    if data_digest and state.get("data") not in (None, data_digest):
        raise CoresetError(
            f"{checkpoint} was recorded on other data: the training set's rows differ, or their order does. "
            "Pass the same training set, or train from the start."
        )
    completed_epochs = state.get("epochs_done", completed_epochs)
    score_epochs = to_score_epochs(state["score_epoch"])
    stored = Dynamics(directory)
    stored.check_epochs(get_recorded_epochs(completed_epochs, settings["scores"], score_epochs), RESUME_ADVICE)
    has_features = state.get("has_features", False)
    if has_features:
        with wrap_read_errors(directory / FEATURES_FILE, RESUME_ADVICE):
            load_features(directory / FEATURES_FILE)
    for path in _list_files(stored, has_features):
        link_or_copy(path, dynamics.directory / path.name)
    with wrap_read_errors(directory / OPEN_EPOCH_FILE, RESUME_ADVICE), np.load(directory / OPEN_EPOCH_FILE) as arrays:
        set_ids = {tuple(label_set): set_id for set_id, label_set in enumerate(state.get("label_sets", []))}
        labels = ObservedLabels(arrays["labels"], set_ids)
        records = arrays["records"]
    output_count = state.get("output_count", 0)
    return RestoredState(records, labels, score_epochs, state["weights"], completed_epochs, has_features, output_count)


def ensure_weights_restored(model: nn.Module, checkpoint: Path, weights_digest: str) -> None:
    """Reload `model` unless it matches `weights_digest`. Trainer restores some only in part (transformers #48805)."""
    if _compute_weights_digest(model) == weights_digest:
        return
    model = private_api.unwrap_compiled_model(model)
    if isinstance(model, PreTrainedModel) and (checkpoint / "config.json").exists():
        warn(f"Trainer restored only part of {checkpoint}; CoresetCallback loaded the rest.")
        with torch.random.fork_rng([]):
            model.load_state_dict(type(model).from_pretrained(checkpoint, use_kernels=False).state_dict())
    if _compute_weights_digest(model) != weights_digest:
        raise CoresetError(
            f"Expected the weights and buffers that were saved in {checkpoint}, but Trainer restored only part, "
            "so further scores would be wrong. Build the model with from_pretrained(checkpoint) and resume again."
        )


def _list_files(dynamics: Dynamics, has_features: bool) -> list[Path]:
    return [*dynamics.list_files().values(), *([dynamics.directory / FEATURES_FILE] if has_features else [])]


def _compute_weights_digest(model: nn.Module) -> str:
    tensors = (value for value in model.state_dict().values() if isinstance(value, torch.Tensor))
    return hash_chunks(tensor.reshape(-1).cpu().contiguous().view(torch.uint8).numpy().data for tensor in tensors)
