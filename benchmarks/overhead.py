"""Measure the time that recording DU adds to a stock Trainer, and the speed of our Trainer relative to a bare loop.

Every round times all variants, in alternating order. Each figure is the median of the rounds' ratios, with quartiles.
"""

import statistics
from argparse import ArgumentParser
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch.nn import functional
from transformers import PrinterCallback, Trainer, TrainingArguments

from benchmarks.fine_tuning import resolve_config
from benchmarks.peers import PredictionCallback
from benchmarks.scoring_speed import load_model
from benchmarks.tables import print_header, print_row
from benchmarks.timing import DEVICE, ON_GPU, measure_seconds, print_hardware
from hf_coreset import CoresetCallback
from hf_coreset.console import silence_libraries
from hf_coreset.images.networks import build_network
from hf_coreset.options import TrainingOptions
from hf_coreset.training.dataset import ArrayDataset
from hf_coreset.training.trainer import add_augmentation, build_trainer

EPOCHS = 3
BATCH_SIZE = 64
IMAGE_SIZE = 64
CLASS_COUNT = 10
SMALL_ROW_COUNT = 1024 if ON_GPU else 256
# The comparison with the bare loop needs more rows, because starting a Trainer takes a constant 0.2 s.
LARGE_ROW_COUNT = 6 * SMALL_ROW_COUNT
# Each function receives the seconds of one round, by variant.
RATIOS = {
    "Overhead of recording DU, end to end": lambda seconds: seconds["callback"] / seconds["stock"] - 1,
    "Overhead of recording DU, timed on a minimal model": lambda seconds: (
        (seconds["minimal callback"] - seconds["minimal"]) / seconds["stock"]
    ),
    "Overhead of a prediction pass per epoch": lambda seconds: seconds["prediction"] / seconds["stock"] - 1,
    "Speed of our Trainer, recording DU, relative to a bare loop": lambda seconds: seconds["bare"] / seconds["package"],
}


@dataclass(frozen=True)
class Images:
    pixels: np.ndarray
    labels: np.ndarray


class MinimalModel(torch.nn.Linear):
    """Does almost no arithmetic, so that the callback's cost exceeds the timing noise."""

    def forward(self, pixel_values, labels):
        logits = super().forward(pixel_values[:, :, 0, 0])
        return {"loss": functional.cross_entropy(logits, labels), "logits": logits}


def create_random_images(row_count, rng):
    pixels = rng.integers(0, 256, (row_count, IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
    return Images(pixels, rng.integers(0, CLASS_COUNT, row_count))


def time_stock_trainer(config, images, directory, *, record=False, predict=False, minimal=False):
    model = MinimalModel(3, CLASS_COUNT) if minimal else load_model(config.network.model)
    dataset = torch.utils.data.StackDataset(
        pixel_values=torch.tensor(images.pixels).permute(0, 3, 1, 2) / 255, labels=images.labels.tolist()
    )
    training_arguments = TrainingArguments(
        directory,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH_SIZE,
        per_device_eval_batch_size=BATCH_SIZE,
        bf16=ON_GPU,
        save_strategy="no",
        disable_tqdm=True,
    )
    callbacks = [CoresetCallback(["du"])] if record else []
    trainer = Trainer(model, training_arguments, train_dataset=dataset, callbacks=callbacks)
    trainer.remove_callback(PrinterCallback)
    if predict:
        trainer.add_callback(PredictionCallback(trainer, dataset))
    return measure_seconds(trainer.train)


def time_package_trainer(config, images, directory):
    model = add_augmentation(build_network(config.network, CLASS_COUNT, seed=0), config.network)
    dataset = ArrayDataset(images.pixels, np.arange(len(images.labels)), images.labels)
    return measure_seconds(build_trainer(model, dataset, config, 0, Path(directory), [CoresetCallback(["du"])]).train)


def time_bare_loop(config, images, directory):
    """Train on device tensors without augmentation, with the memory format, precision and optimizer of our Trainer."""
    model = build_network(config.network, CLASS_COUNT, seed=0).model.to(DEVICE).train()
    pixels = torch.tensor(images.pixels, device=DEVICE).permute(0, 3, 1, 2) / 255
    labels = torch.tensor(images.labels, device=DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def train_model():
        for _ in range(EPOCHS):
            for row_indices in torch.randperm(len(labels), device=DEVICE).split(BATCH_SIZE):
                with torch.autocast(DEVICE.type, torch.bfloat16, enabled=config.bf16):
                    loss = functional.cross_entropy(model(pixels[row_indices]).logits, labels[row_indices])
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()

    return measure_seconds(train_model)


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="timm/resnet18.a1_in1k")
    parser.add_argument("--rounds", type=int, default=3 if ON_GPU else 7)
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)
    small = create_random_images(SMALL_ROW_COUNT, rng)
    large = create_random_images(LARGE_ROW_COUNT, rng)
    warmup_images = Images(small.pixels[: 2 * BATCH_SIZE], small.labels[: 2 * BATCH_SIZE])
    variants = [
        ("stock", time_stock_trainer, small),
        ("callback", partial(time_stock_trainer, record=True), small),
        ("prediction", partial(time_stock_trainer, predict=True), small),
        ("minimal", partial(time_stock_trainer, minimal=True), small),
        ("minimal callback", partial(time_stock_trainer, record=True, minimal=True), small),
        ("bare", time_bare_loop, large),
        ("package", time_package_trainer, large),
    ]
    rounds = []
    with TemporaryDirectory() as directory, silence_libraries():
        options = TrainingOptions(model=arguments.model, epochs=EPOCHS, batch_size=BATCH_SIZE, image_size=IMAGE_SIZE)
        config = resolve_config(options, build_network(options, CLASS_COUNT, seed=0))
        for _, time_variant, _ in variants:
            time_variant(config, warmup_images, directory)
        for _ in range(arguments.rounds):
            variants.reverse()
            rounds.append({name: time_variant(config, images, directory) for name, time_variant, images in variants})
    print_hardware()
    print_header("Measurement", "Median", "Quartiles")
    for title, compute_ratio in RATIOS.items():
        low, median, high = statistics.quantiles(map(compute_ratio, rounds), method="inclusive")
        print_row(title, f"{median:.1%}", f"{low:.1%} to {high:.1%}")


if __name__ == "__main__":
    main()
