"""Measure `--extend` after adding 500 images to clothing: the overlap with the previous coreset, and the accuracy."""

import json
from argparse import ArgumentParser
from collections import defaultdict
from pathlib import Path

import numpy as np
from datasets import DatasetDict

import hf_coreset
from benchmarks import image_datasets
from benchmarks.tables import format_mean, print_header, print_row
from benchmarks.targets import create_target, ensure_scored_run
from hf_coreset.runs.store import load_run_state

ADDED_ROW_COUNT = 500


def score_and_select(dataset, run_directory, keep, **options):
    """Return the row indices of the coreset."""
    ensure_scored_run(dataset, run_directory, **options)
    hf_coreset.select(run_directory, keep=keep, export=False)
    return np.flatnonzero(load_run_state(run_directory).get_coreset_mask(None))


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=float, default=0.5)
    parser.add_argument("--seeds", type=int, default=3, help="every seed scores three runs")
    parser.add_argument(
        "--targets", nargs="+", default=list(image_datasets.ENCODERS), help="as in benchmarks.selection"
    )
    parser.add_argument("--score-options", type=json.loads, default={}, help="JSON")
    arguments = parser.parse_args()
    splits = image_datasets.load_splits("clothing")
    shuffled_indices = np.random.default_rng(0).permutation(len(splits["train"]))
    added_indices, initial_indices = map(np.sort, np.split(shuffled_indices, [ADDED_ROW_COUNT]))
    complete_path = image_datasets.get_path("clothing")
    initial_path = image_datasets.get_path("clothing-initial")
    if not initial_path.exists():
        DatasetDict({**splits, "train": splits["train"].select(initial_indices)}).save_to_disk(initial_path)

    results = defaultdict(list)
    targets = []
    for seed in range(arguments.seeds):
        directory = Path("runs", "extend", f"seed-{seed}")
        options = {"keep": arguments.keep, "seed": seed, **arguments.score_options}
        initial_coreset = initial_indices[score_and_select(initial_path, directory / "initial", **options)]
        coresets = {
            "`--extend`": score_and_select(
                complete_path, directory / "extended", extend=directory / "initial", **options
            ),
            "independent run": score_and_select(complete_path, directory / "independent", **options),
        }
        if not targets:
            run = load_run_state(directory / "independent")
            targets = [create_target(name, run, "clothing") for name in arguments.targets]
        for title, row_indices in coresets.items():
            overlaps = [100 * np.isin(indices, row_indices).mean() for indices in (initial_coreset, added_indices)]
            results[title].append(overlaps + [target.evaluate_subset(row_indices, seed) for target in targets])
    print_header("Coreset", "% of the previous coreset kept", "% of the added images kept", *arguments.targets)
    for title, values_by_seed in results.items():
        print_row(title, *map(format_mean, zip(*values_by_seed, strict=True)))


if __name__ == "__main__":
    main()
