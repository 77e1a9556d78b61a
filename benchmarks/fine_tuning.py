"""Fine-tune on pixels in memory, for the benchmarks that determine the training defaults."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from datasets import Image

from benchmarks.image_datasets import read_labels
from hf_coreset.config import TrainingConfig
from hf_coreset.console import silence_libraries
from hf_coreset.devices import should_use_cpu
from hf_coreset.images.decoding import decode_images
from hf_coreset.images.networks import build_network, resolve_network_defaults
from hf_coreset.options import DEFAULT_EPOCHS, TrainingOptions
from hf_coreset.training.dataset import ArrayDataset
from hf_coreset.training.trainer import add_augmentation, build_trainer, predict_logits

SEEDS = (0, 1, 2)


def decode_dataset(dataset, shape):
    files = [cell["bytes"] for cell in dataset.cast_column("image", Image(decode=False))["image"]]
    return ArrayDataset(decode_images(files, [shape], None).pixels[0], np.arange(len(dataset)), read_labels(dataset))


def resolve_config(options, network):
    """Return the `TrainingConfig` of `options`, with the defaults for `network` on this hardware."""
    values = resolve_network_defaults(options, network, should_use_cpu(options))
    return TrainingConfig.from_options(options.model_copy(update=values | {"epochs": options.epochs or DEFAULT_EPOCHS}))


@silence_libraries()
def measure_accuracies(train, evaluation_sets, seed, **training_options):
    """Fine-tune on `train`, and return the accuracy in percent on each of `evaluation_sets`."""
    options = TrainingOptions(**training_options)
    network = build_network(options, int(train.labels.max()) + 1, seed)
    config = resolve_config(options, network)
    with TemporaryDirectory() as directory:
        trainer = build_trainer(add_augmentation(network, config.network), train, config, seed, Path(directory))
        trainer.train()
        return [
            100 * float(np.mean(predict_logits(trainer, dataset).argmax(1) == dataset.labels))
            for dataset in evaluation_sets
        ]
