"""Measure the speed of the candidate frozen backbones, and the accuracy of a ridge classifier on their features.

All backbones get the same sample of training and validation rows. CIFAR-10 is used with its true labels.
"""

import time
from argparse import ArgumentParser

import numpy as np
from sklearn.linear_model import RidgeClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks import image_datasets
from benchmarks.fine_tuning import decode_dataset
from benchmarks.tables import print_header, print_row
from benchmarks.timing import print_hardware
from hf_coreset.console import silence_libraries
from hf_coreset.images.backbone import FAST_BACKBONE, STRONG_BACKBONE, load_backbone
from hf_coreset.images.decoding import Shape
from hf_coreset.options import DEFAULT_MODEL, MachineOptions

CANDIDATES = [(DEFAULT_MODEL, 128), (FAST_BACKBONE, 128), (STRONG_BACKBONE, 112), (STRONG_BACKBONE, 154)]


def decode_sample(dataset, row_count, image_size):
    if "truth" in dataset.features:
        dataset = dataset.remove_columns("label").rename_column("truth", "label")
    return decode_dataset(image_datasets.sample_rows(dataset, row_count), Shape(image_size, is_for_audit=True))


def measure_backbone(backbone, splits, row_count):
    """Return the classifier's validation accuracy, and the number of images that `backbone` embeds per second."""
    train = decode_sample(splits["train"], row_count, backbone.size)
    validation = decode_sample(splits["validation"], row_count, backbone.size)
    start_time = time.perf_counter()
    train_features = backbone(train.inputs)
    validation_features = backbone(validation.inputs)
    throughput = (len(train) + len(validation)) / (time.perf_counter() - start_time)
    classifier = make_pipeline(StandardScaler(), RidgeClassifierCV(np.logspace(1, 4, 7)))
    classifier.fit(train_features, train.labels)
    return classifier.score(validation_features, validation.labels), throughput


@silence_libraries()
def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=600, help="rows per split")
    row_count = parser.parse_args().rows
    print_hardware()
    print_header("Backbone", "Pixels", "Images per second", *image_datasets.NAMES, "Mean")
    for model, size in CANDIDATES:
        backbone = load_backbone(model, size, MachineOptions())
        results = [
            measure_backbone(backbone, image_datasets.load_splits(name), row_count) for name in image_datasets.NAMES
        ]
        accuracies, throughputs = zip(*results, strict=True)
        percentages = (f"{100 * accuracy:.1f}" for accuracy in (*accuracies, np.mean(accuracies)))
        print_row(model, size, f"{np.median(throughputs):,.0f}", *percentages)


if __name__ == "__main__":
    main()
