"""Compare `--keep auto` with a sweep over all fractions. The targets are `--probe` models on the evaluation encoders.

Both use the validation rows. The accuracy of the fractions that they choose is then measured on the test rows. A
probe's fit is deterministic, so there are no seeds. Trainings are cached under runs/search.
"""

import itertools
import statistics
import time
from argparse import ArgumentParser
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks import image_datasets
from benchmarks.selection_methods import select_row_indices
from benchmarks.tables import print_header, print_row
from benchmarks.targets import SELECTION_RUNS_DIRECTORY, ensure_scored_run
from hf_coreset.algorithms.intervals import estimate_difference
from hf_coreset.algorithms.probes import PENALTY_PER_FEATURE, fit_probe
from hf_coreset.comparison.bisection import CANDIDATE_FRACTIONS, SLACK_POINTS, find_smallest_fraction
from hf_coreset.comparison.metrics import SingleLabelTask
from hf_coreset.console import silence_libraries
from hf_coreset.selection.run_scores import RunScores
from hf_coreset.storage import compute_digest

TOLERANCES = (0.5, 1, 2)
MAX_SIZE_RATIO = 1.25
CACHE_DIRECTORY = Path("runs", "search")
TASK = SingleLabelTask()
DEFAULT_VARIANT = "`--keep auto`"
OUTCOME_FUNCTIONS = {DEFAULT_VARIANT: TASK.compute_smoothed_outcomes, "Without smoothing": TASK.compute_outcomes}


class Choice(NamedTuple):
    """The coreset that a sweep or a search chose."""

    fraction: float
    test_loss: float  # The accuracy on all rows minus that on the coreset, in percentage points.
    seconds: float  # The CPU time of the trainings that the choice needed.


class Comparison(NamedTuple):
    """A search relative to the sweep."""

    is_within_tolerance: bool
    size_ratio: float
    time_ratio: float


class ProbeExperiment:
    """Linear probes on one encoder's features, for the coresets of one dataset.

    A `keep` argument is one of `fractions`, "clean" or "all".
    """

    def __init__(self, dataset_name, encoder_name):
        self.cache_prefix = f"{dataset_name}-{encoder_name}"
        self.features = image_datasets.load_features(dataset_name, encoder_name)
        self.labels = image_datasets.load_labels(dataset_name)
        self.class_count = int(self.labels["train"].max()) + 1
        run = ensure_scored_run(image_datasets.get_path(dataset_name), SELECTION_RUNS_DIRECTORY / dataset_name)
        scores = RunScores(run)
        self.row_count = len(scores)
        self.subsets = {"all": np.arange(self.row_count), "clean": select_row_indices(scores, keep="clean")}
        clean_fraction = len(self.subsets["clean"]) / self.row_count
        self.fractions = [
            keep for keep in CANDIDATE_FRACTIONS if self.class_count <= keep * self.row_count and keep < clean_fraction
        ]
        self.subsets |= {keep: select_row_indices(scores, keep=keep) for keep in self.fractions}
        self.load_training = cache(self._load_training)

    def run_sweep(self, tolerance):
        """Train on every fraction, and return the `Choice` of the smallest one within `tolerance`."""
        losses = {keep: self._estimate_loss(keep, "validation") for keep in self.fractions}
        keep = next((keep for keep, loss in losses.items() if loss.points <= tolerance), "clean")
        return self._create_choice(keep, self.fractions)

    def run_search(self, tolerance, compute_outcomes):
        """Return the `Choice` of the bisection that `--keep auto` runs."""
        trained_fractions = set()

        def measure_loss(keep, _seed_count):
            trained_fractions.add(keep)
            return self._estimate_loss(keep, "validation", compute_outcomes)

        keep = find_smallest_fraction(self.fractions, measure_loss, tolerance, seed_count=1) or "clean"
        return self._create_choice(keep, trained_fractions)

    def _create_choice(self, keep, trained_fractions):
        """Charge the trainings on `trained_fractions` and on all rows."""
        return Choice(
            fraction=len(self.subsets[keep]) / self.row_count,
            test_loss=self._estimate_loss(keep, "test").points,
            seconds=sum(self.load_training(subset)["seconds"] for subset in ("all", *trained_fractions)),
        )

    def _estimate_loss(self, keep, split, compute_outcomes=TASK.compute_outcomes):
        """Return the accuracy on `split` of all rows, minus that of `keep`."""
        labels = self.labels[split]
        outcomes = [compute_outcomes(self.load_training(subset)[split], labels) for subset in ("all", keep)]
        full_outcomes, subset_outcomes = np.array(outcomes, float)[:, None]
        return estimate_difference(full_outcomes, subset_outcomes, np.arange(len(labels)))

    def _load_training(self, keep):
        key = compute_digest(self.subsets[keep], PENALTY_PER_FEATURE)
        path = CACHE_DIRECTORY / f"{self.cache_prefix}-{key}.npz"
        if not path.exists():
            CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
            np.savez(path, **self._train_probe(self.subsets[keep]))
        return dict(np.load(path))

    def _train_probe(self, row_indices):
        """Return the predictions under the keys "validation" and "test", and the CPU time under "seconds"."""
        start_time = time.process_time()
        one_hot = np.eye(self.class_count, dtype=np.float32)
        probe = fit_probe(self.features["train"], row_indices, lambda rows: one_hot[self.labels["train"][rows]])
        logits = {split: probe.compute_logits(self.features[split]) for split in ("validation", "test")}
        predictions = {split: TASK.reduce_logits(torch.from_numpy(values)).numpy() for split, values in logits.items()}
        return predictions | {"seconds": time.process_time() - start_time}


def print_summary(comparisons_by_variant):
    print_header(
        "Search",
        f"Within the tolerance + {SLACK_POINTS}",
        f"At most {MAX_SIZE_RATIO} times the sweep's fraction",
        "Geometric mean of that ratio",
        "Mean time",
    )
    for variant, comparisons in comparisons_by_variant.items():
        size_ratios = np.array([comparison.size_ratio for comparison in comparisons])
        print_row(
            variant,
            f"{sum(comparison.is_within_tolerance for comparison in comparisons)} of {len(comparisons)}",
            f"{(size_ratios.round(2) <= MAX_SIZE_RATIO).sum()} of {len(comparisons)}",
            f"{statistics.geometric_mean(size_ratios):.2f}",
            f"{statistics.fmean(comparison.time_ratio for comparison in comparisons):.0%}",
        )


@silence_libraries()
def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", nargs="+", default=image_datasets.NAMES, choices=image_datasets.NAMES)
    parser.add_argument("--encoders", nargs="+", default=list(image_datasets.ENCODERS), choices=image_datasets.ENCODERS)
    arguments = parser.parse_args()
    comparisons = {variant: [] for variant in OUTCOME_FUNCTIONS}
    choice_columns = ("Sweep", "Against all rows", DEFAULT_VARIANT, "Against all rows")
    print_header("Dataset", "Linear probe on", "Tolerance", *choice_columns, "Of the sweep's time")
    for dataset_name, encoder_name in itertools.product(arguments.datasets, arguments.encoders):
        experiment = ProbeExperiment(dataset_name, encoder_name)
        for tolerance in TOLERANCES:
            sweep = experiment.run_sweep(tolerance)
            for variant, compute_outcomes in OUTCOME_FUNCTIONS.items():
                search = experiment.run_search(tolerance, compute_outcomes)
                comparison = Comparison(
                    is_within_tolerance=search.test_loss <= tolerance + SLACK_POINTS,
                    size_ratio=search.fraction / sweep.fraction,
                    time_ratio=search.seconds / sweep.seconds,
                )
                comparisons[variant].append(comparison)
                if variant == DEFAULT_VARIANT:
                    cells = [
                        cell
                        for choice in (sweep, search)
                        for cell in (f"{choice.fraction:.0%}", f"{-choice.test_loss:+z.1f}")
                    ]
                    print_row(dataset_name, encoder_name, tolerance, *cells, f"{comparison.time_ratio:.0%}")
    print_summary(comparisons)


if __name__ == "__main__":
    main()
