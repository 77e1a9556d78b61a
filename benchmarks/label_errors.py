"""Compare label error detection with cleanlab's on CIFAR-10N, and count the flagged rows of clothing.

DATA is as for `benchmarks.image_datasets`. The rows are the second 10,000 of that module's permutation, because the
method was tuned on the first 10,000.
"""

import io
from argparse import ArgumentParser
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow.parquet as pq
from cleanlab.filter import find_label_issues
from datasets import load_dataset
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict

from benchmarks import image_datasets
from benchmarks.image_datasets import TRAIN_ROW_COUNT
from benchmarks.tables import print_header, print_row
from hf_coreset import audit, score
from hf_coreset.algorithms.features import NormalizedFeatures
from hf_coreset.runs.store import load_run_state


def compute_flags_and_features(command, dataset):
    """Run `command`, which is `audit` or `score`, and return the `audit_flag` column and the normalized features."""
    with TemporaryDirectory() as directory, redirect_stdout(io.StringIO()):
        flags = np.array(command(dataset, output_dir=f"{directory}/run")["audit_flag"][:])
        run = load_run_state(f"{directory}/run")
        features = run.dataset.load_features(run.split).open_array("features")
        return flags, NormalizedFeatures(features, np.arange(len(dataset)))[:]


def run_cleanlab(features, labels):
    """Return the mask of cleanlab's default filter, on five-fold predictions of its default classifier."""
    probabilities = cross_val_predict(LogisticRegression(max_iter=200), features, labels, method="predict_proba")
    return find_label_issues(labels, probabilities, n_jobs=1)


def format_detection_metrics(is_flagged, is_label_error):
    true_positive_count = (is_flagged & is_label_error).sum()
    precision = true_positive_count / max(is_flagged.sum(), 1)
    recall = true_positive_count / is_label_error.sum()
    f1 = 2 * true_positive_count / (is_flagged.sum() + is_label_error.sum())
    return [f"{value:.2f}" for value in (precision, recall, f1)]


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--score", nargs="*", default=["single"], help="the label sets on which `score` runs too")
    arguments = parser.parse_args()
    cifar10 = load_dataset(str(arguments.data / "cifar10"))["train"]
    row_indices = np.random.default_rng(0).permutation(len(cifar10))[TRAIN_ROW_COUNT : 2 * TRAIN_ROW_COUNT]
    cifar10 = cifar10.select(row_indices).flatten_indices(keep_in_memory=True)
    human_labels = pq.read_table(arguments.data / "cifar10-truth" / "human-labels.parquet")

    print_header("Labels", "Method", "Precision", "Recall", "F1")
    for name in ("single", "aggregate", "worst"):
        labels = human_labels[name].to_numpy()[row_indices]
        is_label_error = labels != image_datasets.read_labels(cifar10)
        dataset = cifar10.remove_columns("label").add_column("label", labels, feature=cifar10.features["label"])
        title = f"`{name}`, {is_label_error.mean():.0%} label errors"
        for command in (audit, score) if name in arguments.score else (audit,):
            flags, features = compute_flags_and_features(command, dataset)
            print_row(title, f"`{command.__name__}`", *format_detection_metrics(flags == "wrong_label", is_label_error))
        is_flagged = run_cleanlab(features, labels)
        print_row(title, "cleanlab, our features", *format_detection_metrics(is_flagged, is_label_error))

    clothing = image_datasets.load_splits("clothing")["train"]
    flags, features = compute_flags_and_features(score, clothing)
    print_header(f"Clothing, {len(clothing):,} rows", "Flagged")
    for flag in sorted(set(flags) - {None}):
        print_row(f"`score`: {flag}", (flags == flag).sum())
    print_row("cleanlab, our features: label error", run_cleanlab(features, image_datasets.read_labels(clothing)).sum())


if __name__ == "__main__":
    main()
