"""The trainings that produce a run's scores. They are recorded by the public `CoresetCallback`."""

from functools import partial

import numpy as np

from hf_coreset.algorithms.dynamics import Dynamics
from hf_coreset.algorithms.scores import get_history_scores, get_snapshot_fields
from hf_coreset.config import ScoringConfig
from hf_coreset.console import logger
from hf_coreset.data.targets import Targets
from hf_coreset.devices import start_processes
from hf_coreset.preprocessing.results import PreprocessedSplit
from hf_coreset.recording.feature_file import FEATURES_FILE
from hf_coreset.runs.dynamics import count_complete_trainings
from hf_coreset.runs.layout import CHECKPOINTS_DIRECTORY, DYNAMICS_DIRECTORY
from hf_coreset.runs.manifest import Backbone
from hf_coreset.runs.store import RunStore
from hf_coreset.scoring.callback import CoresetCallback
from hf_coreset.scoring.preprocessing import RunInputs
from hf_coreset.training.executor import TrainingExecutor
from hf_coreset.training.jobs import Recording, TrainingData, TrainingJob, TrainingOutput

GRAND_COST_EPOCHS = 1.5  # The approximate cost of one GraNd pass, for the time estimate.


def run_scoring_trainings(store: RunStore, targets: Targets, inputs: RunInputs, keep_features: bool) -> None:
    """Run the trainings whose records are missing, and save the records of each as it finishes.

    With `keep_features`, the trained model's features are saved as those of the training split.
    """
    manifest = store.load_manifest()
    revision = manifest.model.revision if manifest.model else None
    config = ScoringConfig.from_options(manifest.options, revision, manifest.get_score_epochs())
    split_inputs = inputs.pixels or inputs.features[manifest.source.split]
    row_indices = split_inputs.readable_indices[targets.labelled_mask[split_inputs.readable_indices]]
    array = split_inputs.open_array(None if inputs.pixels else "features")
    data = TrainingData(array, manifest.apply_scoring_labels(targets), manifest.source.digest)
    jobs = _build_jobs(config, row_indices, keep_features)

    def save_output(job: TrainingJob, output: TrainingOutput) -> dict[str, None]:
        index = jobs.index(job)
        saved_dynamics = Dynamics(store.directory / DYNAMICS_DIRECTORY, index)
        output.recorder.dynamics.copy_to(saved_dynamics, row_indices, manifest.source.rows)
        if (features_path := output.recorder.dynamics.directory / FEATURES_FILE).exists():
            features = PreprocessedSplit(row_indices, [features_path], {}, None)
            store.artifacts.save_preprocessed(manifest.source.split, "features", features)
        seconds = output.total_seconds
        store.update_manifest(lambda current: current.replace_timings(runs=[*current.timings.runs[:index], seconds]))
        return {job.key: None}

    pending_jobs = jobs[store.execute(lambda: count_complete_trainings(store.directory, manifest)) :]
    if pending_jobs:
        _log_plan(config, manifest.backbone, len(pending_jobs))
    TrainingExecutor(data, dict, save_output, store.directory / CHECKPOINTS_DIRECTORY).run_jobs(pending_jobs)


def _build_jobs(config: ScoringConfig, row_indices: np.ndarray, keep_features: bool) -> list[TrainingJob]:
    # Without a history score, such as DU, training can end after the last snapshot.
    stop_epoch = None if get_history_scores(config.scores) else config.score_epochs[-1]
    snapshot_cost = GRAND_COST_EPOCHS if "grand" in get_snapshot_fields(config.scores) else 0
    recording = Recording(
        create_callback=partial(
            CoresetCallback,
            config.scores,
            window=config.window,
            score_epoch=config.score_epochs or None,
            clean_view=config.clean_view,
            keep_features=keep_features,
        ),
        last_epoch=config.training.epochs if stop_epoch is None else stop_epoch,
        overhead_epochs=snapshot_cost * len(config.score_epochs),
    )
    create_job = partial(TrainingJob, config=config.training, row_indices=row_indices, recording=recording)
    return [
        create_job(f"run-{index}", f"Run {index + 1} of {config.training_count}", seed=config.seed + index)
        for index in range(config.training_count)
    ]


def _log_plan(config: ScoringConfig, backbone: Backbone | None, pending_count: int) -> None:
    training = config.training
    if training.network:
        action = f"Training {training.network.model} at {training.network.image_size} px"
    else:
        action = f"Probing {backbone.name} at {backbone.size} px" if backbone else "Probing"
    repeats = f", {config.training_count} times" if config.training_count > 1 else ""
    if pending_count < config.training_count:
        repeats += f" ({config.training_count - pending_count} finished)"
    device = start_processes(training).device.type + (" in bf16" if training.bf16 else "")
    logger.info(f"{action} for {training.epochs} epochs{repeats} on {device}.")
