"""Repeat the papers' experiments on complete CIFAR-10 and CIFAR-100 with `compare`, at equal steps.

Scoring and training use the default options. Runs and training results are cached under runs/selection, so repeating
the command resumes it. Each run directory gets all results as results.csv and curve.png.
"""

from argparse import ArgumentParser
from pathlib import Path

from benchmarks.targets import SELECTION_RUNS_DIRECTORY, ensure_scored_run
from hf_coreset import compare


def compare_coresets(dataset, label_column, hard_keep, soft_keep, arguments):
    run = ensure_scored_run(dataset, SELECTION_RUNS_DIRECTORY / Path(dataset).name, label_column=label_column)
    options = {"budget": "steps", "seeds": arguments.seeds, "target_model": arguments.target_model}
    compare(run.directory, keep=hard_keep, **options)
    compare(run.directory, keep=soft_keep, soft_labels=True, **options)


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("cifar10", help="a Hub dataset or a directory")
    parser.add_argument("cifar100", help="a Hub dataset or a directory")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--target-model", help="such as timm/resnet18.a1_in1k; by default, the model that scored")
    arguments = parser.parse_args()
    compare_coresets(arguments.cifar10, "label", hard_keep=0.5, soft_keep=0.3, arguments=arguments)
    compare_coresets(arguments.cifar100, "fine_label", hard_keep=0.75, soft_keep=0.5, arguments=arguments)


if __name__ == "__main__":
    main()
