"""Measure validation accuracy on clothing at two learning rates, for models with small and with large weights."""

from benchmarks import image_datasets
from benchmarks.fine_tuning import decode_dataset, measure_accuracies
from benchmarks.tables import format_mean, print_header, print_row
from hf_coreset.images.decoding import Shape
from hf_coreset.images.networks import CONVOLUTIONAL_SIZE
from hf_coreset.options import DEFAULT_MODEL

MODELS = (DEFAULT_MODEL, "timm/resnet18.a1_in1k", "microsoft/resnet-50")
LEARNING_RATES = (1e-3, 3e-3)
ROW_COUNT = 512
SEEDS = (0, 1)


def main():
    splits = image_datasets.load_splits("clothing")
    shape = Shape(CONVOLUTIONAL_SIZE, "whole")
    train = decode_dataset(image_datasets.sample_rows(splits["train"], ROW_COUNT), shape)
    validation = decode_dataset(splits["validation"], shape)
    print_header("Model", *LEARNING_RATES)
    for model in MODELS:
        cells = []
        for learning_rate in LEARNING_RATES:
            options = {"model": model, "learning_rate": learning_rate}
            cells.append(format_mean([measure_accuracies(train, [validation], seed, **options)[0] for seed in SEEDS]))
        print_row(model, *cells)


if __name__ == "__main__":
    main()
