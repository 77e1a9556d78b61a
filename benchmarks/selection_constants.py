"""Compare each constant of `auto` with nearby values, by the validation accuracy of linear probes.

It uses the runs of `benchmarks.selection`, and recomputes their priorities for every variant.
"""

from contextlib import nullcontext
from unittest.mock import patch

import numpy as np

from benchmarks import image_datasets
from benchmarks.selection_methods import SubsetSelector
from benchmarks.tables import print_header, print_row
from benchmarks.targets import SELECTION_RUNS_DIRECTORY, ProbeTarget, ensure_scored_run
from hf_coreset.algorithms import gradient_matching, strategies, utility

KEEP_FRACTIONS = (0.9, 0.8, 0.5, 0.2, 0.1)
RANDOM_SEEDS = (0, 1, 2)
CONSTANT_VARIANTS = [
    (gradient_matching, "CANDIDATE_FRACTION", 0.3),
    (gradient_matching, "CANDIDATE_FRACTION", 1),
    (gradient_matching, "REPRESENTATIVE_ROW_COUNT", 50),
    (gradient_matching, "REPRESENTATIVE_ROW_COUNT", 800),
    (utility, "NOISE_WEIGHT", 0),
    (utility, "NOISE_WEIGHT", 1),
    (utility, "MEMORIZED_ROW_COUNT", 1),
    (strategies, "SIZE_EXPONENT", 0),
    (strategies, "SIZE_EXPONENT", 1),
    (strategies, "MIN_CLASS_ERROR", 1),
]


class DatasetEvaluator:
    def __init__(self, name):
        run = ensure_scored_run(image_datasets.get_path(name), SELECTION_RUNS_DIRECTORY / name)
        self.selector = SubsetSelector(run)
        self.targets = [ProbeTarget(run, name, encoder_name, "validation") for encoder_name in image_datasets.ENCODERS]
        self.random_accuracies = [
            np.mean([self.evaluate_subset(self.selector.select_rows("random", keep, seed)) for seed in RANDOM_SEEDS])
            for keep in KEEP_FRACTIONS
        ]

    def evaluate_subset(self, row_indices):
        return np.mean([target.evaluate_subset(row_indices, seed=0) for target in self.targets])

    def compute_gains(self):
        """Return the percentage points of `auto` above random subsets, for each of `KEEP_FRACTIONS`."""
        priorities = self.selector.recompute_priorities()
        subsets = [self.selector.select_by_priority(priorities, keep) for keep in KEEP_FRACTIONS]
        return np.subtract([self.evaluate_subset(row_indices) for row_indices in subsets], self.random_accuracies)


def create_patches():
    """Return a context manager for every variant, by title."""
    patches = {f"`{name}` = {value}": patch.object(module, name, value) for module, name, value in CONSTANT_VARIANTS}
    return {"none": nullcontext(), **patches}


def main():
    evaluators = [DatasetEvaluator(name) for name in image_datasets.NAMES]
    print_header("Change", *(f"{keep:.0%}" for keep in KEEP_FRACTIONS), "Mean")
    for title, variant_patch in create_patches().items():
        with variant_patch:
            gains = np.mean([evaluator.compute_gains() for evaluator in evaluators], axis=0)
        print_row(title, *(f"{gain:+.1f}" for gain in gains), f"{gains.mean():+.2f}")


if __name__ == "__main__":
    main()
