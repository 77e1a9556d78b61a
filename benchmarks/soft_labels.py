"""Compare temperatures and label weights of the soft labels, by a coreset's validation accuracy at equal steps.

It uses the runs of `benchmarks.selection`, and caches every training.
"""

from argparse import ArgumentParser
from dataclasses import replace
from unittest.mock import patch

from benchmarks import image_datasets
from benchmarks.selection_methods import SubsetSelector
from benchmarks.tables import print_header, print_row
from benchmarks.targets import SELECTION_RUNS_DIRECTORY, FineTuningTarget, ensure_scored_run
from hf_coreset.algorithms import soft_labels
from hf_coreset.runs.soft_labels import fit_soft_labels

VARIANTS = [(2, 0.3), (4, 0.1), (8, 0.02)]  # The temperature and the label's weight.


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", choices=image_datasets.NAMES, default="cifar100")
    parser.add_argument("--keep", type=float, default=0.5)
    parser.add_argument("--probe", action="store_true", help="train a linear probe instead of the default network")
    arguments = parser.parse_args()
    run = ensure_scored_run(image_datasets.get_path(arguments.dataset), SELECTION_RUNS_DIRECTORY / arguments.dataset)
    row_indices = SubsetSelector(run).select_rows("auto", arguments.keep, seed=0)
    target = FineTuningTarget(run, "validation", budget="steps", probe=arguments.probe)
    features = run.dataset.load_features(run.split).open_array("features")
    labels = run.table.targets.single_labels

    print_header("Temperature", "Label weight", "Accuracy")
    print_row("Hard labels", 1, f"{target.evaluate_subset(row_indices, seed=0):.1f}")
    for temperature, label_weight in VARIANTS:
        with patch.multiple(soft_labels, TEMPERATURE=temperature, LABEL_WEIGHT=label_weight):
            table = fit_soft_labels(features, labels, run.table.usable_mask, run.table.flags, len(run.classes.names))
        target.experiment = replace(target.experiment, soft_labels=table)
        print_row(temperature, label_weight, f"{target.evaluate_subset(row_indices, seed=0, soft_labels=True):.1f}")


if __name__ == "__main__":
    main()
