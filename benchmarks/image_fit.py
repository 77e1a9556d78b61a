"""Compare resizing the entire image with cropping its central square, for the default fine-tuning on clothing.

The validation accuracy determines the default of --fit.
"""

from benchmarks import image_datasets
from benchmarks.fine_tuning import SEEDS, decode_dataset, measure_accuracies
from benchmarks.tables import format_mean, print_header, print_row
from hf_coreset.images.decoding import Shape
from hf_coreset.images.networks import CONVOLUTIONAL_SIZE


def main():
    splits = image_datasets.load_splits("clothing")
    print_header("--fit", "Validation", "Test")
    for fit in ("whole", "crop"):
        shape = Shape(CONVOLUTIONAL_SIZE, fit)
        train, *evaluation_sets = (decode_dataset(splits[name], shape) for name in ("train", "validation", "test"))
        accuracies_by_seed = [measure_accuracies(train, evaluation_sets, seed) for seed in SEEDS]
        print_row(fit, *map(format_mean, zip(*accuracies_by_seed, strict=True)))


if __name__ == "__main__":
    main()
