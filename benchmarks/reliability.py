"""Measure how well each score repeats between seeds of a stock Trainer, beside the callback's own estimate.

`python -m benchmarks.reliability --dataset data/clothing --seeds 3 2` trains three seeds for 3 epochs and two for 10.
The records are cached under runs/reliability. A GPU is used if there is one.
"""

import shutil
from argparse import ArgumentParser
from itertools import combinations, cycle, repeat
from pathlib import Path

import numpy as np
import PIL.ImageOps
import torch
from datasets import Dataset, DatasetDict
from scipy.stats import spearmanr
from transformers import AutoModelForImageClassification, PrinterCallback, Trainer, TrainingArguments, set_seed

from benchmarks.tables import print_header, print_row
from hf_coreset import CoresetCallback, select
from hf_coreset.algorithms.dynamics import Dynamics
from hf_coreset.algorithms.priorities import compute_priority_column
from hf_coreset.algorithms.reliability import estimate_reliability
from hf_coreset.algorithms.schedule import get_default_window
from hf_coreset.algorithms.scores import PRIORITY, compute_scores
from hf_coreset.algorithms.training_label_check import check_training_labels
from hf_coreset.data.score_columns import encode_flags
from hf_coreset.images.small_convolutions import patch_small_convolutions
from hf_coreset.options import DEFAULT_MODEL
from hf_coreset.recording.feature_file import FEATURES_FILE, load_features
from hf_coreset.storage import replace_atomically

IMAGE_SIZE = 64
KEEP_FRACTION = 0.5
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_DEVIATION = (0.229, 0.224, 0.225)


def load_tensors(path):
    """Return the training split as a torch dataset of normalized center crops."""
    train = DatasetDict.load_from_disk(path)["train"]
    images = [PIL.ImageOps.fit(image.convert("RGB"), (IMAGE_SIZE, IMAGE_SIZE)) for image in train["image"]]
    pixels = (torch.tensor(np.stack(images)) / 255 - torch.tensor(IMAGENET_MEAN)) / torch.tensor(IMAGENET_DEVIATION)
    return torch.utils.data.StackDataset(pixel_values=pixels.permute(0, 3, 1, 2), labels=list(train["label"]))


def train_with_callback(dataset, epochs, seed, arguments):
    set_seed(seed)
    class_count = max(dataset.datasets["labels"]) + 1
    model = AutoModelForImageClassification.from_pretrained(
        DEFAULT_MODEL, num_labels=class_count, ignore_mismatched_sizes=True
    )
    patch_small_convolutions(model)
    callback = CoresetCallback()
    training_arguments = TrainingArguments(
        output_dir=str(arguments.cache),
        num_train_epochs=epochs,
        per_device_train_batch_size=arguments.batch_size,
        learning_rate=arguments.learning_rate,
        seed=seed * 10_000,  # The sampler adds the epoch, so adjacent seeds would repeat row orders.
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(model, training_arguments, train_dataset=dataset, callbacks=[callback])
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return callback


def get_cache_directory(epochs, seed, arguments):
    settings = f"epochs-{epochs}-seed-{seed}-lr-{arguments.learning_rate:g}-batch-{arguments.batch_size}"
    return arguments.cache / arguments.dataset.name / settings


def load_records(dataset, epochs, seed, arguments):
    """Return the records of one training, after training it unless they are cached."""
    directory = get_cache_directory(epochs, seed, arguments)
    if not directory.exists():
        callback = train_with_callback(dataset, epochs, seed, arguments)
        with replace_atomically(directory) as temporary_directory:
            shutil.copytree(callback.dynamics.directory, temporary_directory)
    return Dynamics(directory)


def select_rows(dynamics, labels, scores, reliability):
    """Return the rows of `callback.coreset`, which this computes from the cached records in the same way."""
    features = load_features(dynamics.directory / FEATURES_FILE)
    flags = check_training_labels(features, labels, scores).flags
    columns = {name: values for name, values in scores.items() if name != "predicted"}
    columns[PRIORITY] = compute_priority_column(features, labels, flags, columns, reliability, [dynamics])
    scored = Dataset.from_dict(
        {"row": range(len(labels)), "label": labels, "audit_flag": encode_flags(flags), **columns}
    )
    return set(select(scored, keep=KEEP_FRACTION, label_column="label")["row"])


def print_results(dataset, epochs, seed_count, arguments):
    labels = np.array(dataset.datasets["labels"])
    window = get_default_window(epochs)
    runs = [load_records(dataset, epochs, seed, arguments) for seed in range(seed_count)]
    scores_by_run = [compute_scores([run], len(labels), window) for run in runs]
    estimates = [estimate_reliability([run], window) for run in runs]
    coresets = list(map(select_rows, runs, repeat(labels), scores_by_run, estimates))
    print_header(f"Score, {epochs} epochs, {seed_count} seeds", "Measured correlation", "Estimated")
    for name in estimates[0]:
        measured = [spearmanr(first[name], second[name]).statistic for first, second in combinations(scores_by_run, 2)]
        print_row(name, f"{np.mean(measured):.2f}", f"{np.mean([estimate[name] for estimate in estimates]):.2f}")
    overlap = np.mean([len(first & second) / len(first) for first, second in combinations(coresets, 2)])
    print(f"\nOverlap of two seeds' {KEEP_FRACTION:.0%} coresets: {overlap:.0%}")


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", type=Path, default=Path("data/clothing"), help="a saved DatasetDict")
    parser.add_argument("--epochs", type=int, nargs="+", default=[3, 10])
    parser.add_argument("--seeds", type=int, nargs="+", default=[3, 2], help="one count, or one for each of --epochs")
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--cache", type=Path, default=Path("runs/reliability"))
    arguments = parser.parse_args()
    if min(arguments.seeds) < 2 or len(arguments.seeds) not in (1, len(arguments.epochs)):
        parser.error("--seeds needs counts of at least 2: one in all, or one for each of --epochs")
    dataset = load_tensors(arguments.dataset)
    for epochs, seed_count in zip(arguments.epochs, cycle(arguments.seeds)):
        print_results(dataset, epochs, seed_count, arguments)


if __name__ == "__main__":
    main()
