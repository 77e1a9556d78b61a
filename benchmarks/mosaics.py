"""Compare `auto` with stratified random subsets on synthetic multi-label data: mosaics of four CIFAR-100 images.

The labels of a mosaic are the classes of its tiles. Twelve classes are labels, with a long-tailed distribution. The
other classes are background, so some mosaics have no label.
"""

import json
from argparse import ArgumentParser
from pathlib import Path

import numpy as np
import PIL.Image
from datasets import ClassLabel, Dataset, DatasetDict, Features, Image, List, load_dataset

from benchmarks import image_datasets
from benchmarks.selection_methods import DEFAULT_METHODS, SubsetSelector
from benchmarks.tables import format_mean, print_header, print_row
from benchmarks.targets import FineTuningTarget, ensure_scored_run

ROW_COUNTS = {"train": 2000, "test": 1000}
LABEL_COUNT = 12
CLASS_COUNT = 100
LABELLED_TILE_FRACTION = 0.25


def create_mosaics(cifar100, row_count, seed):
    """Return `row_count` mosaics. An image of `cifar100` repeats only after all images of its class were used."""
    rng = np.random.default_rng(seed)
    image_classes = image_datasets.read_labels(cifar100, "fine_label")
    label_weights = 1 / np.arange(1, LABEL_COUNT + 1)
    probabilities = np.full(CLASS_COUNT, (1 - LABELLED_TILE_FRACTION) / (CLASS_COUNT - LABEL_COUNT))
    probabilities[:LABEL_COUNT] = LABELLED_TILE_FRACTION * label_weights / label_weights.sum()
    tile_classes = rng.choice(CLASS_COUNT, (row_count, 4), p=probabilities)
    image_indices = np.empty_like(tile_classes)
    for class_index in range(CLASS_COUNT):
        members = rng.permutation(np.flatnonzero(image_classes == class_index))
        tile_mask = tile_classes == class_index
        image_indices[tile_mask] = np.resize(members, tile_mask.sum())
    tiles = np.stack(cifar100[image_indices.ravel().tolist()]["img"]).reshape(row_count, 2, 2, 32, 32, 3)
    columns = {
        "image": [PIL.Image.fromarray(pixels) for pixels in tiles.swapaxes(2, 3).reshape(row_count, 64, 64, 3)],
        "label": [np.unique(classes[classes < LABEL_COUNT]).tolist() for classes in tile_classes],
    }
    return Dataset.from_dict(columns, Features(image=Image(), label=List(ClassLabel(num_classes=LABEL_COUNT))))


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("cifar100", help="a dataset with the columns img and fine_label")
    parser.add_argument("--keep", nargs="+", type=float, default=[0.5, 0.2])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--score-options", type=json.loads, default={}, help="JSON")
    arguments = parser.parse_args()
    path = image_datasets.get_path("mosaics")
    if not path.exists():
        cifar100 = load_dataset(arguments.cifar100)
        splits = {split: create_mosaics(cifar100[split], count, seed=count) for split, count in ROW_COUNTS.items()}
        DatasetDict(splits).save_to_disk(path)
    run = ensure_scored_run(path, Path("runs", "mosaics"), **arguments.score_options)
    selector = SubsetSelector(run)
    target = FineTuningTarget(run)

    def evaluate_method(method, keep):
        seeds = range(arguments.seeds)
        return format_mean([target.evaluate_subset(selector.select_rows(method, keep, seed), seed) for seed in seeds])

    results = {keep: [evaluate_method(method, keep) for method in DEFAULT_METHODS] for keep in arguments.keep}
    counts = run.table.targets.count_rows_per_class()
    print(f"\nSynthetic mosaics, with {counts.max():,} to {counts.min():,} rows per label. Mean average precision:")
    print_header("Keep", *DEFAULT_METHODS)
    for keep, cells in results.items():
        print_row(f"{keep:.0%}", *cells)


if __name__ == "__main__":
    main()
