"""Compare the probabilities that DU could record for a multi-label row, on synthetic rows with a linear probe.

A row is the sum of the frozen features of one to four CIFAR-100 images, whose classes are long-tailed. A row with a
label error has one label missing or one extra. Each reduction's `du` and `confidence` are passed to the `auto`
strategy, and a new probe is trained on the coreset for as many steps as on all rows.
"""

import math
from argparse import ArgumentParser
from collections import defaultdict

import numpy as np
import torch
from sklearn.metrics import average_precision_score
from torch.nn import functional

from benchmarks import image_datasets
from benchmarks.tables import print_header, print_row
from hf_coreset.algorithms.scores import score_history
from hf_coreset.algorithms.strategies import STRATEGIES, CandidateSet

ROW_COUNT = 4000
EPOCHS = 10
BATCH_SIZE = 64
COMPONENT_COUNT = 256
KEEP_FRACTIONS = (0.5, 0.2)
ERROR_RATES = (0, 0.2)
# Both arguments have the shape (rows, classes): the probability of the correct binary target, and the multi-hot labels.
REDUCTIONS = {
    "The worst class": lambda probability, labels: probability.min(1),
    "The mean over classes": lambda probability, labels: probability.mean(1),
    "The product over classes": lambda probability, labels: probability.prod(1),
    "The mean over the row's labels": lambda probability, labels: (probability * labels).sum(1) / labels.sum(1),
    "Half the worst label, half the worst other class": lambda probability, labels: (
        (np.where(labels, probability, 1).min(1) + np.where(labels, 1, probability).min(1)) / 2
    ),
}


def load_whitened_features():
    features = image_datasets.load_features("cifar100", "ResNet-50")
    mean = features["train"].mean(0)
    _, singular_values, axes = torch.pca_lowrank(torch.tensor(features["train"]), COMPONENT_COUNT)
    deviations = (singular_values / len(features["train"]) ** 0.5).numpy()
    scale = np.sqrt(deviations * deviations.mean())
    return {split: (values - mean) @ axes.numpy() / scale for split, values in features.items()}


def create_mixtures(features, image_classes, rng):
    """Return the inputs and the multi-hot labels of `ROW_COUNT` synthetic rows."""
    weights = 0.05 ** (image_classes / image_classes.max())  # The most frequent class is 20 times the rarest.
    image_indices = rng.choice(len(image_classes), (ROW_COUNT, 4), p=weights / weights.sum())
    is_present = np.arange(4) < rng.integers(1, 5, (ROW_COUNT, 1))
    labels = np.zeros((ROW_COUNT, image_classes.max() + 1), bool)
    labels[np.nonzero(is_present)[0], image_classes[image_indices[is_present]]] = True
    inputs = (features[image_indices] * is_present[..., None]).sum(1) / np.sqrt(is_present.sum(1, keepdims=True))
    return torch.tensor(inputs, dtype=torch.float32), labels


def add_label_errors(labels, error_rate, rng):
    """Return `labels` with one entry flipped in a fraction `error_rate` of the rows, and the mask of those rows."""
    labels = labels.copy()
    is_label_error = rng.random(len(labels)) < error_rate
    for row_index in np.flatnonzero(is_label_error):
        row_labels = labels[row_index]
        should_remove = row_labels.sum() > 1 and rng.random() < 0.5
        row_labels[rng.choice(np.flatnonzero(row_labels == should_remove))] = not should_remove
    return labels, is_label_error


def train_probe(inputs, labels, seed):
    """Return the probe, and the logits of its training forward passes with the shape (epochs, rows, classes)."""
    torch.manual_seed(seed)
    model = torch.nn.Linear(inputs.shape[1], labels.shape[1])
    torch.nn.init.constant_(model.bias, -4)
    targets = torch.tensor(labels, dtype=torch.float32)
    epoch_count = round(EPOCHS * ROW_COUNT / len(inputs))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1, fused=True)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, epoch_count * math.ceil(len(inputs) / BATCH_SIZE))
    history = torch.empty(epoch_count, *labels.shape)
    for epoch in range(epoch_count):
        for row_indices in torch.randperm(len(inputs)).split(BATCH_SIZE):
            logits = model(inputs[row_indices])
            history[epoch, row_indices] = logits.detach()
            optimizer.zero_grad()
            functional.binary_cross_entropy_with_logits(logits, targets[row_indices]).backward()
            optimizer.step()
            scheduler.step()
    return model, history


def measure_reductions(features, image_classes, error_rate, seed, split):
    """Yield each reduction's name and its gains over a random subset at `KEEP_FRACTIONS`.

    If `error_rate` is positive, the average precision with which it detects the label errors follows the gains.
    """
    rng = np.random.default_rng(seed)
    inputs, true_labels = create_mixtures(features["train"], image_classes["train"], rng)
    evaluation_inputs, evaluation_labels = create_mixtures(features[split], image_classes[split], rng)
    labels, is_label_error = add_label_errors(true_labels, error_rate, rng)
    rarest_labels = np.where(labels, labels.sum(0), ROW_COUNT + 1).argmin(1)
    random_keys = rng.random(ROW_COUNT)

    def evaluate_strategy(strategy, columns, keep):
        keep_count = round(keep * ROW_COUNT)
        candidates = CandidateSet(columns, rarest_labels, keep_count, random_keys, seed)
        row_indices = STRATEGIES[strategy].rank_rows(candidates)[:keep_count]
        model, _ = train_probe(inputs[row_indices], labels[row_indices], seed)
        return 100 * average_precision_score(evaluation_labels, model(evaluation_inputs).detach())

    _, logits = train_probe(inputs, labels, seed)
    class_probabilities = torch.where(torch.tensor(labels), logits, -logits).sigmoid().numpy()
    random_precisions = {keep: evaluate_strategy("random", {}, keep) for keep in KEEP_FRACTIONS}
    for name, reduce_classes in REDUCTIONS.items():
        probability = np.stack([reduce_classes(epoch_values, labels) for epoch_values in class_probabilities])
        columns = score_history(probability, probability, EPOCHS // 2, ("du", "confidence"))
        values = [evaluate_strategy("auto", columns, keep) - random_precisions[keep] for keep in KEEP_FRACTIONS]
        if error_rate:
            values.append(100 * average_precision_score(is_label_error, -columns["confidence"]))
        yield name, values


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--split", default="test", help="the package's reduction was chosen on `validation`")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    features = load_whitened_features()
    image_classes = image_datasets.load_labels("cifar100")
    results = defaultdict(lambda: [[] for _ in range(arguments.seeds)])
    for seed in range(arguments.seeds):
        for error_rate in ERROR_RATES:
            for name, values in measure_reductions(features, image_classes, error_rate, seed, arguments.split):
                results[name][seed] += values
    titles = [f"Keep {keep:.0%}, {rate:.0%} label errors" for rate in ERROR_RATES for keep in KEEP_FRACTIONS]
    print_header("Recorded probability", *titles, "Average precision on label errors")
    for name, values_by_seed in results.items():
        *gains, error_precision = np.mean(values_by_seed, axis=0)
        print_row(name, *(f"{gain:+.1f}" for gain in gains), f"{error_precision:.0f}")
    gain_deviations = np.std(list(results.values()), axis=1)[:, :-1]
    print(f"\nLargest standard deviation of a gain between seeds: {gain_deviations.max():.1f}")


if __name__ == "__main__":
    main()
