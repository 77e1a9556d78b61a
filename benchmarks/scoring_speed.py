"""Time `score` against a stock Trainer with Pillow transforms, `predict` after every epoch and the faster GraNd peer.

Both read the same rows, and train the same model with the same image size, batch size and epochs. `score` starts with
an empty cache, and runs without the audit, because the peer has none.
"""

import contextlib
import io
from argparse import ArgumentParser
from functools import partial
from tempfile import TemporaryDirectory

import datasets
import torch
from torchvision import transforms
from transformers import AutoModelForImageClassification, PrinterCallback, Trainer, TrainingArguments

from benchmarks import image_datasets
from benchmarks.peers import PredictionCallback, compute_norms_with_loop, compute_norms_with_vmap
from benchmarks.tables import print_header, print_row
from benchmarks.timing import DEVICE, ON_GPU, measure_median_seconds, measure_seconds, print_hardware
from hf_coreset import score
from hf_coreset.console import silence_libraries

WORKER_COUNT = 8 if ON_GPU else 0  # On two cores, dataloader workers only compete with the model.


def add_pillow_transforms(dataset, image_size, augment):
    shift = [transforms.RandomCrop(image_size, image_size // 8, padding_mode="edge")] if augment else []
    transform = transforms.Compose(
        [
            transforms.Resize(image_size),
            transforms.CenterCrop(image_size),
            *shift,
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )

    def transform_batch(batch):
        return {"pixel_values": [transform(image.convert("RGB")) for image in batch["image"]], "labels": batch["label"]}

    return dataset.with_transform(transform_batch)


def load_model(name):
    return AutoModelForImageClassification.from_pretrained(name, num_labels=10, ignore_mismatched_sizes=True)


def find_fastest_norm_function(model_name, image_size):
    """Return the peer's fastest GraNd implementation. This search does not count toward the peer's time."""
    model = load_model(model_name).to(DEVICE).eval()
    row_count = 256 if ON_GPU else 8
    pixels = torch.randn(row_count, 3, image_size, image_size, device=DEVICE)
    labels = torch.zeros(row_count, dtype=torch.long, device=DEVICE)
    chunk_sizes = (64, 256) if ON_GPU else (2, 8)
    functions = [compute_norms_with_loop, *(partial(compute_norms_with_vmap, chunk_size=size) for size in chunk_sizes)]
    return min(functions, key=lambda function: measure_median_seconds(partial(function, model, pixels, labels), 1))


def run_peer(dataset, model_name, image_size, epochs, compute_norms, output_directory):
    model = load_model(model_name)
    unaugmented = add_pillow_transforms(dataset, image_size, augment=False)
    training_arguments = TrainingArguments(
        output_directory,
        num_train_epochs=epochs,
        per_device_train_batch_size=64,
        per_device_eval_batch_size=128,
        learning_rate=1e-3,
        bf16=ON_GPU,
        dataloader_num_workers=WORKER_COUNT,
        remove_unused_columns=False,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = Trainer(model, training_arguments, train_dataset=add_pillow_transforms(dataset, image_size, augment=True))
    callback = PredictionCallback(trainer, unaugmented)
    trainer.add_callback(callback)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    callback.compute_dynamic_uncertainty(max(2, epochs // 2))
    model = trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False).eval()
    for batch in torch.utils.data.DataLoader(unaugmented, 256, num_workers=WORKER_COUNT):
        compute_norms(model, batch["pixel_values"].to(DEVICE), batch["labels"].to(DEVICE))


def score_with_empty_cache(dataset, **options):
    with TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        score(dataset, output_dir=f"{directory}/run", cache_dir=f"{directory}/cache", **options)


def measure_case(dataset, model_name, image_size, epochs):
    """Return the seconds of the peer, of `score`, and of `score` in float32."""
    with TemporaryDirectory() as directory, silence_libraries():
        path = f"{directory}/data"
        dataset.save_to_disk(path)
        dataset = datasets.load_from_disk(path)
        compute_norms = find_fastest_norm_function(model_name, image_size)
        options = {"model": model_name, "image_size": image_size, "epochs": epochs, "audit": False}
        options["score_epoch"] = max(1, epochs // 2)  # One GraNd pass, as in the peer.
        return (
            measure_seconds(lambda: run_peer(dataset, model_name, image_size, epochs, compute_norms, directory)),
            measure_seconds(lambda: score_with_empty_cache(path, **options)),
            measure_seconds(lambda: score_with_empty_cache(path, **options, bf16=False)),
        )


def load_training_sample(name, row_count):
    dataset = image_datasets.load_splits(name)["train"].select_columns(["image", "label"])
    return image_datasets.sample_rows(dataset, row_count)


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5000 if ON_GPU else 512, help="rows at 64 px; an eighth at 224 px")
    parser.add_argument("--model", default="timm/resnet18.a1_in1k")
    arguments = parser.parse_args()
    cases = [("cifar10n", arguments.rows, 64, 10), ("clothing", arguments.rows // 8, 224, 3)]
    score_with_empty_cache(
        load_training_sample("cifar10n", 64), model=arguments.model, epochs=3, audit=False
    )  # Warm-up.
    print_hardware()
    print_header("Dataset", "Rows", "Epochs", "Peer, s", "`score`, s", "Speedup", "`--no-bf16`, s", "Speedup")
    for name, row_count, image_size, epochs in cases:
        dataset = load_training_sample(name, row_count)
        peer_seconds, *score_seconds = measure_case(dataset, arguments.model, image_size, epochs)
        cells = [cell for seconds in score_seconds for cell in (f"{seconds:.1f}", f"{peer_seconds / seconds:.1f}x")]
        print_row(f"{name}, {image_size} px", f"{len(dataset):,}", epochs, f"{peer_seconds:.1f}", *cells)


if __name__ == "__main__":
    main()
