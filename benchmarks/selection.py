"""Compare `auto` with random subsets and other methods, on runs that `score` writes under runs/selection.

Every training result is cached, so repeating a command resumes it, or prints its tables without training.
"""

import json
from argparse import ArgumentParser
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import image_datasets
from benchmarks.selection_methods import DEFAULT_METHODS, OPTIONAL_METHODS, SubsetSelector
from benchmarks.tables import format_mean, print_header, print_row
from benchmarks.targets import SELECTION_RUNS_DIRECTORY, create_target, ensure_scored_run

BASELINES = ("random", "window", "herding")
ALL_ROWS = "full"  # The key of training on all rows in `Result.metrics`.


@dataclass(frozen=True)
class Result:
    """The results for one dataset, target and keep fraction."""

    title: str
    keep: float
    metrics: dict[str, list[float]]  # By method: the metric in percent for every seed.

    def compute_gain(self, method, baseline="random"):
        """Return the mean metric of `method` minus that of `baseline`, in percentage points."""
        return np.mean(self.metrics[method]) - np.mean(self.metrics[baseline])


def parse_arguments():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument(
        "--datasets",
        nargs="+",
        default=image_datasets.NAMES,
        help="names under data/, or any dataset that `score` reads",
    )
    parser.add_argument(
        "--targets",
        nargs="+",
        default=list(image_datasets.ENCODERS),
        help="an evaluation encoder for a linear probe, or `default` or a model name for fine-tuning",
    )
    parser.add_argument("--keep", nargs="+", type=float, default=[0.95, 0.9, 0.8, 0.5, 0.2, 0.1])
    parser.add_argument("--methods", nargs="+", choices=OPTIONAL_METHODS, default=[], help="besides random and auto")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--budget", choices=["epochs", "steps"], default="epochs", help="as in `compare`")
    parser.add_argument("--split", choices=["test", "validation"], default="test", help="tune on validation rows only")
    parser.add_argument("--score-options", type=json.loads, default={}, help="JSON, for runs that do not exist yet")
    return parser.parse_args()


def measure_dataset(dataset_name, arguments):
    """Yield a `Result` for every target and keep fraction in `arguments`."""
    dataset = image_datasets.get_path(dataset_name) if dataset_name in image_datasets.NAMES else dataset_name
    run = ensure_scored_run(dataset, SELECTION_RUNS_DIRECTORY / Path(dataset_name).name, **arguments.score_options)
    selector = SubsetSelector(run)
    seeds = range(arguments.seeds)
    for target_name in arguments.targets:
        target = create_target(target_name, run, dataset_name, arguments.split, arguments.budget)
        full_metrics = [target.evaluate_subset(np.flatnonzero(run.table.usable_mask), seed) for seed in seeds]
        for keep in arguments.keep:
            metrics = {
                method: [target.evaluate_subset(selector.select_rows(method, keep, seed), seed) for seed in seeds]
                for method in (*DEFAULT_METHODS, *arguments.methods)
            }
            yield Result(f"{dataset_name}, {target_name}", keep, metrics | {ALL_ROWS: full_metrics})


def print_gains(results, methods):
    """Print the mean gain of `methods` over random subsets, and the fraction of the gap to all rows that it closes."""

    def compute_mean_gain(method, keep=None):
        return np.mean([result.compute_gain(method) for result in results if keep in (None, result.keep)])

    print("\nPercentage points above a random subset:")
    print_header("Keep", "All rows", *methods)
    for keep in (*dict.fromkeys(result.keep for result in results), None):
        gains = (compute_mean_gain(method, keep) for method in (ALL_ROWS, *methods))
        print_row(f"{keep:.0%}" if keep else "Mean", *(f"{gain:+.1f}" for gain in gains))
    gap = compute_mean_gain(ALL_ROWS)
    print_row("Fraction of the gap closed", "", *(f"{compute_mean_gain(method) / gap:.0%}" for method in methods))

    # With noisy labels, a coreset can exceed all rows by a multiple of a small gap, which inflates the fraction above.
    with_gap = [result for result in results if result.compute_gain(ALL_ROWS) > 0]
    fractions = np.clip([result.compute_gain("auto") / result.compute_gain(ALL_ROWS) for result in with_gap], -1, 1)
    print(
        f"\nOver the {len(with_gap)} results with a gap, clipped to ±100%, `auto` closes {fractions.mean():.0%} of it."
    )


def print_leading_baselines(result):
    """Print every baseline that leads `auto` in `result` by more than the standard deviation between seeds."""
    if len(result.metrics["auto"]) < 2:
        return
    deviation = max(np.std(result.metrics[method], ddof=1) for method in DEFAULT_METHODS)
    for baseline in (method for method in BASELINES if method in result.metrics):
        lead = result.compute_gain(baseline, "auto")
        if lead > deviation:
            print(
                f"{result.title}, {result.keep:.0%}: {baseline} leads `auto` by {lead:.1f} percentage points "
                f"(standard deviation between seeds: {deviation:.1f})."
            )


def main():
    arguments = parse_arguments()
    results = [result for name in arguments.datasets for result in measure_dataset(name, arguments)]
    print_header("Dataset, target", "Keep", *DEFAULT_METHODS, *arguments.methods, "All rows")
    for result in results:
        print_row(result.title, f"{result.keep:.0%}", *map(format_mean, result.metrics.values()))
    print_gains(results, ["auto", *arguments.methods])
    for result in results:
        print_leading_baselines(result)


if __name__ == "__main__":
    main()
