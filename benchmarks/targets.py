"""The models that the selection benchmarks train on a subset. Their results are cached in the run directory."""

import json
from functools import cached_property
from pathlib import Path

import hf_coreset
from benchmarks import image_datasets
from benchmarks.linear_probes import LinearProbe
from hf_coreset.comparison.experiment import create_experiment
from hf_coreset.comparison.records import DEFAULT_SET
from hf_coreset.comparison.trials import create_executor
from hf_coreset.options import CompareOptions
from hf_coreset.runs.layout import SCORES_FILE
from hf_coreset.runs.store import load_run_state
from hf_coreset.storage import compute_digest, write_json

SELECTION_RUNS_DIRECTORY = Path("runs", "selection")


def ensure_scored_run(dataset, run_directory, **options):
    """Return the state of the run in `run_directory`. If it is missing or was interrupted, score `dataset` first."""
    if not (run_directory / SCORES_FILE).exists():
        hf_coreset.score(dataset, output_dir=run_directory, **{"label_column": "label", **options})
    return load_run_state(run_directory)


def create_target(name, run, dataset_name, split="test", budget="epochs"):
    """Return a linear probe if `name` is an evaluation encoder, else a fine-tuning of `default` or of that model."""
    if name in image_datasets.ENCODERS:
        return ProbeTarget(run, dataset_name, name, split)
    return FineTuningTarget(run, split, budget=budget, **({} if name == "default" else {"model": name}))


class ProbeTarget:
    """A `LinearProbe` on the features of the encoder `encoder_name`, evaluated on `split`."""

    def __init__(self, run, dataset_name, encoder_name, split="test"):
        self.dataset_name = dataset_name
        self.encoder_name = encoder_name
        self.split = split
        self.cache_path = run.directory / f"probes-{encoder_name}.json"
        self.accuracies = json.loads(self.cache_path.read_text()) if self.cache_path.exists() else {}

    @cached_property
    def probe(self):
        return LinearProbe(self.dataset_name, self.encoder_name)

    def evaluate_subset(self, row_indices, seed):
        """Return the accuracy in percent after training on `row_indices`. The fit is deterministic for any `seed`."""
        key = compute_digest(row_indices)
        if key not in self.accuracies:
            self.accuracies[key] = self.probe.evaluate_subset(row_indices)
            write_json(self.cache_path, self.accuracies)
        return 100 * self.accuracies[key][self.split]


class FineTuningTarget:
    """The training that `compare` runs with `options`, evaluated on `split`."""

    def __init__(self, run, split="test", **options):
        self.experiment = create_experiment(run, CompareOptions(eval_split=split, **options), is_search=False)
        self.executor = create_executor(self.experiment, DEFAULT_SET)

    def evaluate_subset(self, row_indices, seed, soft_labels=False):
        """Return the accuracy, or the mean average precision, in percent after training on `row_indices`."""
        step_count = self.experiment.count_steps(len(row_indices))
        description = f"{len(row_indices):,} rows, seed {seed}"
        job = self.experiment.build_job(description, row_indices, seed, step_count, soft_labels)
        (trial,) = self.executor.run_jobs([job], later_steps=None)
        return 100 * next(iter(trial.tests[DEFAULT_SET].metrics.values()))
