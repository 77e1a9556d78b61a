"""Start or continue a run: check the dataset and the disk, log the plan, and lock the run directory."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hf_coreset.config import TrainingConfig
from hf_coreset.console import logger
from hf_coreset.data.inspection import describe_dataset
from hf_coreset.devices import start_processes
from hf_coreset.formatting import format_duration, format_size
from hf_coreset.preprocessing.pipeline import OutputSpec
from hf_coreset.runs.creation import check_output_directory, choose_run_directory, initialize_run
from hf_coreset.runs.manifest import Manifest
from hf_coreset.runs.saved_source import estimate_copy_bytes
from hf_coreset.runs.source_metadata import describe_source
from hf_coreset.runs.store import RunStore
from hf_coreset.scoring.defaults import ResolvedOptions
from hf_coreset.scoring.preprocessing import RunPreprocessor
from hf_coreset.scoring.validation import check_labels
from hf_coreset.storage import check_disk_space
from hf_coreset.training.callbacks import estimate_checkpoint_bytes

RECORD_BYTES = 12  # For each row and epoch.
FORWARDS_PER_STEP = 4  # The approximate cost of a training step, for the time estimate.
TIMED_ROW_COUNT = 16


@contextmanager
def start_run(
    preprocessor: RunPreprocessor, training: ResolvedOptions | None = None, export_bytes: int = 0
) -> Iterator[RunStore]:
    """Yield the store of a new run, or of the run with the same data and options, whose options then apply."""
    source = preprocessor.source
    options = preprocessor.options
    # This store serves only until the dataset's digest selects the directory.
    store = RunStore(Path(options.output_dir or "runs").expanduser(), collective=True)
    if options.output_dir:
        store.execute(lambda: check_output_directory(store.directory, source.provenance))
    for line in store.execute(lambda: describe_dataset(source, options.eval_split)):
        logger.info(line)
    if not source.train.is_local:
        _check_requirements(store, preprocessor, training, export_bytes)
        if not options.max_rows:
            preprocessor.fill_cache()
    if training:
        check_labels(source)  # Before `describe_source`, which hashes every split.
    manifest = Manifest(options=options, source=describe_source(source, options))
    if training:
        manifest = training.apply_to(manifest)
    extended_directory = preprocessor.previous.directory if preprocessor.previous else None
    directory, stored_manifest = store.execute(lambda: choose_run_directory(manifest, source, extended_directory))
    store = RunStore(directory, source=source, collective=True)
    if source.train.is_local and not (stored_manifest and (stored_manifest.is_finished or stored_manifest.backbone)):
        _check_requirements(store, preprocessor, training, export_bytes)
    with store.lock_scoring():
        preprocessor.options = initialize_run(store, manifest, source).options
        yield store
    source.cache.trim()


def _check_requirements(
    store: RunStore, preprocessor: RunPreprocessor, training: ResolvedOptions | None, export_bytes: int
) -> None:
    """Log the command's disk usage, and its duration if it downloads. Raise if the disk is too small."""
    source = preprocessor.source
    training_row_count = preprocessor.estimate_row_count(source.split)
    embedded_row_count = sum(map(preprocessor.estimate_row_count, preprocessor.embedded_splits))
    run_bytes = export_bytes + (estimate_copy_bytes(source.to_datasets()) if source.provenance.kind == "memory" else 0)
    seconds = 0.0
    if preprocessor.embedded_splits:
        backbone = preprocessor.get_backbone()
        run_bytes += embedded_row_count * OutputSpec.from_embedder(backbone).dtype.itemsize
        seconds += 0 if source.train.is_local else embedded_row_count * _time_row(backbone, backbone.size)
    if training:
        epochs = TrainingConfig.from_options(training.options).epochs
        example_count = training_row_count * epochs * training.options.runs
        run_bytes += RECORD_BYTES * example_count
        run_bytes += 2 * estimate_checkpoint_bytes(training.network) if training.network else 0
        seconds += 0 if source.train.is_local else FORWARDS_PER_STEP * example_count * _time_forward(training)
    advice = "Free some, or pass another --output-dir."
    store.execute(lambda: check_disk_space(store.directory, run_bytes, "The run", advice))

    shape = preprocessor.pixel_shape
    download_bytes = sum(source.splits[name].download_bytes for name in preprocessor.embedded_splits or [source.split])
    disk_bytes = run_bytes + (training_row_count * OutputSpec(shape).dtype.itemsize if shape else 0)
    disk_bytes += 0 if source.provenance.is_streamed else download_bytes
    verb = "streams" if source.provenance.is_streamed else "downloads"
    download = f"{verb} {format_size(download_bytes)}, and " if download_bytes else ""
    duration = f" and {format_duration(seconds)} besides the download" if seconds else ""
    logger.info(f"It {download}needs about {format_size(disk_bytes)} of disk{duration}.")


def _time_forward(training: ResolvedOptions) -> float:
    """Return the seconds that the network's forward pass takes for one row, or 0 for a linear probe."""
    if training.network is None:
        return 0
    device = start_processes(training.options).device
    network = training.network.to(device).eval()

    @torch.inference_mode()
    def run_forward(pixels: np.ndarray) -> None:
        network(torch.tensor(pixels, device=device).permute(0, 3, 1, 2).float()).cpu()

    return _time_row(run_forward, network.size)


def _time_row(function: Callable[[np.ndarray], Any], image_size: int) -> float:
    """Return the seconds that `function` takes for each black image, after one warm-up batch."""
    pixels = np.zeros((TIMED_ROW_COUNT, image_size, image_size, 3), np.uint8)
    function(pixels)
    start_time = time.perf_counter()
    function(pixels)
    return (time.perf_counter() - start_time) / TIMED_ROW_COUNT
