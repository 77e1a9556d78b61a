"""Compare each scoring default with nearby values, on CIFAR-10 with one annotator's labels.

Every variant scores the same rows. The default model is then fine-tuned on that variant's `auto` coreset, and evaluated
on the validation rows. The AUROC is for detecting label errors.
"""

import contextlib
import io
from argparse import ArgumentParser
from tempfile import TemporaryDirectory

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks import image_datasets
from benchmarks.fine_tuning import SEEDS, decode_dataset, measure_accuracies
from benchmarks.tables import format_mean, print_header, print_row
from hf_coreset import score, select
from hf_coreset.images.decoding import Shape
from hf_coreset.images.networks import CONVOLUTIONAL_SIZE, DEFAULT_FIT

KEEP_FRACTION = 0.2
SHAPE = Shape(CONVOLUTIONAL_SIZE, DEFAULT_FIT)
VARIANTS = [
    {},
    {"score_epoch": 1},
    {"epochs": 5},
    {"image_size": 32},
    {"image_size": 96},
    {"learning_rate": 3e-3},
    {"augmentation": "none"},
    {"augmentation": "shift-flip"},
    {"model": "timm/resnet18.a1_in1k"},
]


def evaluate_subset(subset, validation):
    """Return the formatted accuracy on `validation` of fine-tunings on `subset`."""
    train = decode_dataset(subset, SHAPE)
    return format_mean([measure_accuracies(train, [validation], seed)[0] for seed in SEEDS])


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2000)
    row_count = parser.parse_args().rows
    splits = image_datasets.load_splits("cifar10n")
    train = splits["train"].take(row_count)
    validation = decode_dataset(splits["validation"], SHAPE)
    is_label_error = image_datasets.read_labels(train) != image_datasets.read_labels(train, "truth")
    train = train.select_columns(["image", "label"])
    print_header("Change", f"Accuracy of the {KEEP_FRACTION:.0%} coreset", "AUROC of `aum`", "AUROC of `el2n`")
    for variant in VARIANTS:
        with TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
            scored = score(train, output_dir=f"{directory}/run", **variant)
            coreset = select(scored, keep=KEEP_FRACTION)
        aurocs = [roc_auc_score(is_label_error, values) for values in (-np.array(scored["aum"][:]), scored["el2n"][:])]
        title = " ".join(f"`{name}: {value}`" for name, value in variant.items()) or "none"
        print_row(title, evaluate_subset(coreset, validation), *(f"{auroc:.3f}" for auroc in aurocs))
    random_subset = image_datasets.sample_rows(train, round(KEEP_FRACTION * len(train)))
    print_row("a random subset", evaluate_subset(random_subset, validation), "", "")


if __name__ == "__main__":
    main()
