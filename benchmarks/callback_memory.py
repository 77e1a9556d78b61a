"""Measure the peak memory of a many-class stock Trainer, with and without the callback, in separate processes."""

import multiprocessing
import resource
import sys
from argparse import ArgumentParser
from concurrent.futures import ProcessPoolExecutor
from tempfile import TemporaryDirectory

from benchmarks.tables import print_header, print_row

SCORES_BY_VARIANT = {"No callback": None, "DU": ["du"], "DU, EL2N and GraNd": ["du", "el2n", "grand"]}


def measure_peak_megabytes(scores, row_count, class_count):
    import torch
    from transformers import PrinterCallback, ResNetConfig, ResNetForImageClassification, Trainer, TrainingArguments

    from hf_coreset import CoresetCallback

    torch.manual_seed(0)
    config = ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], layer_type="basic")
    config.num_labels = class_count
    dataset = torch.utils.data.StackDataset(
        pixel_values=torch.randn(row_count, 3, 8, 8), labels=torch.randint(class_count, (row_count,)).tolist()
    )
    with TemporaryDirectory() as directory:
        training_arguments = TrainingArguments(
            directory,
            num_train_epochs=3,
            per_device_train_batch_size=256,
            use_cpu=True,
            save_strategy="no",
            disable_tqdm=True,
        )
        callbacks = [CoresetCallback(scores)] if scores else []
        trainer = Trainer(
            ResNetForImageClassification(config), training_arguments, train_dataset=dataset, callbacks=callbacks
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=30_000)
    parser.add_argument("--classes", type=int, default=10_000)
    arguments = parser.parse_args()
    print_header("Scores", "Peak memory")
    for name, scores in SCORES_BY_VARIANT.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            megabytes = executor.submit(measure_peak_megabytes, scores, arguments.rows, arguments.classes).result()
        print_row(name, f"{megabytes:,.0f} MB")


if __name__ == "__main__":
    main()
