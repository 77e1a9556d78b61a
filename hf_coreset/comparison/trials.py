"""Connect the training executor to `compare.json`: evaluate each finished training, and store its result."""

import base64
import zlib

import numpy as np

from hf_coreset.comparison.experiment import Experiment
from hf_coreset.comparison.formatting import format_seconds, get_metric_label
from hf_coreset.comparison.metrics import compute_ood_metrics
from hf_coreset.comparison.records import SEARCH_SET, Measurement, TrialResult, load_records, update_records
from hf_coreset.console import logger
from hf_coreset.training.dataset import ArrayDataset
from hf_coreset.training.executor import TrainingExecutor
from hf_coreset.training.jobs import TrainingData, TrainingJob, TrainingOutput

OOD_KEY = None  # In `TrainingData.prediction_sets`, whose other keys are split names.


def create_executor(experiment: Experiment, logged_set: str | None) -> TrainingExecutor[TrialResult]:
    """Return an executor that skips stored trainings, and logs a new one's metric on the set `logged_set`."""
    run = experiment.run
    data = _build_training_data(experiment)

    def save_output(job: TrainingJob, output: TrainingOutput) -> dict[str, TrialResult]:
        tests = {key: _measure_set(experiment, key, data, output) for key in experiment.evaluation.sets}
        steps = job.step_count if output.iteration_count is None else output.iteration_count
        trial = TrialResult(seed=job.seed, steps=steps, seconds=output.loop_seconds, tests=tests)
        # If a concurrent command has stored the same training, its result stays.
        stored = update_records(run, lambda old: {"trials": old.trials | {job.key: old.trials.get(job.key, trial)}})
        if logged_set:
            metrics = tests[logged_set].metrics
            score = f"{get_metric_label(metrics)} {next(iter(metrics.values())):.1%}"
            logger.info(f"  {job.description}: {score} in {format_seconds(trial.seconds)}")
        return stored.trials

    return TrainingExecutor(data, lambda: load_records(run).trials, save_output)


def encode_outcomes(outcomes: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(outcomes.astype("<f4").tobytes())).decode()


def decode_outcomes(trials: list[TrialResult], set_key: str) -> np.ndarray:
    """Return the outcomes of `trials` on the evaluation set `set_key`, with the shape (trials, test rows)."""
    buffers = (zlib.decompress(base64.b64decode(trial.tests[set_key].outcomes)) for trial in trials)
    return np.array([np.frombuffer(buffer, "<f4") for buffer in buffers], np.float64)


def _build_training_data(experiment: Experiment) -> TrainingData:
    """Return the data with one prediction set per split, so that a row in two evaluation sets is predicted once."""
    field = "features" if experiment.options.probe else None
    prediction_sets: dict[str | None, ArrayDataset] = {}
    for split, inputs in experiment.inputs.items():
        if arrays := [rows.row_indices for rows in experiment.evaluation.sets.values() if rows.split == split]:
            prediction_sets[split] = ArrayDataset.from_inputs(inputs.open_array(field), np.unique(np.hstack(arrays)))
    if ood_inputs := experiment.ood_inputs:
        prediction_sets[OOD_KEY] = ArrayDataset.from_inputs(ood_inputs.open_array(field), ood_inputs.readable_indices)
    training_inputs = experiment.inputs[experiment.run.split].open_array(field)
    return TrainingData(training_inputs, experiment.run.table.targets, prediction_sets=prediction_sets)


def _measure_set(experiment: Experiment, set_key: str, data: TrainingData, output: TrainingOutput) -> Measurement:
    task = experiment.task
    evaluation_set = experiment.evaluation.sets[set_key]
    positions = np.searchsorted(data.prediction_sets[evaluation_set.split].row_indices, evaluation_set.row_indices)
    all_predictions = output.predictions[evaluation_set.split][positions]
    all_labels = evaluation_set.targets.to_training_labels(evaluation_set.row_indices)
    predictions = all_predictions[evaluation_set.is_novel]
    labels = all_labels[evaluation_set.is_novel]
    metrics = task.compute_metrics(predictions, labels)
    if not evaluation_set.is_novel.all():  # Insert the primary metric on all rows as the second entry.
        name, plain_value = next(iter(task.compute_metrics(all_predictions, all_labels).items()))
        metrics = {name: metrics[name], f"plain_{name}": plain_value} | metrics
    if OOD_KEY in output.predictions:
        ood_confidence = task.compute_confidence(output.predictions[OOD_KEY])
        metrics |= compute_ood_metrics(task.compute_confidence(predictions), ood_confidence)
    compute_outcomes = task.compute_smoothed_outcomes if set_key == SEARCH_SET else task.compute_outcomes
    return Measurement(metrics=metrics, outcomes=encode_outcomes(compute_outcomes(predictions, labels)))
