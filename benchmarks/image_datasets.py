"""Build the four datasets that the benchmarks use, and compute their features with the evaluation encoders.

`python -m benchmarks.image_datasets DATA FASHION` writes the datasets under data/. DATA contains `cifar10`,
`cifar100-jpeg`, `clothing-160` and `cifar10-truth`. FASHION contains Fashion-MNIST in MNIST's IDX format.
"""

import gzip
from argparse import ArgumentParser
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL.Image
import pyarrow.parquet as pq
import torch
from datasets import ClassLabel, Dataset, DatasetDict, Features, Image, load_dataset
from transformers import AutoModel


class Encoder(NamedTuple):
    """A frozen checkpoint, and the input normalization that it was trained with."""

    checkpoint: str
    mean: float | tuple[float, ...]
    deviation: float | tuple[float, ...]


NAMES = ("clothing", "cifar10n", "cifar100", "fashion")
TRAIN_ROW_COUNT = 10_000
EVAL_ROW_COUNT = 3000
# These only evaluate coresets. Neither scoring nor selection uses them.
ENCODERS = {
    "ViT-B": Encoder("google/vit-base-patch16-224", 0.5, 0.5),
    "ResNet-50": Encoder("microsoft/resnet-50", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
}
ENCODER_IMAGE_SIZE = 112


def get_path(name):
    return Path("data", name)


def load_splits(name):
    return DatasetDict.load_from_disk(get_path(name))


def read_labels(dataset, column="label"):
    return np.array(dataset.with_format(None)[column][:])


def load_labels(name):
    """Return the labels of the dataset `name`, by split."""
    return {split: read_labels(dataset) for split, dataset in load_splits(name).items()}


def sample_rows(dataset, max_row_count):
    return dataset.shuffle(0, keep_in_memory=True).take(min(max_row_count, len(dataset)))


def create_dataset(pixels, labels):
    images = [PIL.Image.fromarray(array) for array in pixels]
    features = Features(image=Image(), label=ClassLabel(num_classes=int(labels.max()) + 1))
    return Dataset.from_dict({"image": images, "label": labels.tolist()}, features)


def load_fashion_mnist(directory):
    def read_array(name, header_size):
        content = gzip.decompress((directory / f"{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_size)

    def read_split(prefix):
        pixels = read_array(f"{prefix}-images-idx3", 16).reshape(-1, 28, 28)
        return create_dataset(pixels, read_array(f"{prefix}-labels-idx1", 8))

    return DatasetDict(train=read_split("train"), test=read_split("t10k"))


def subsample_splits(splits, human_labels=None):
    """Return train and validation rows that are drawn from `splits["train"]`, and a sample of the test rows.

    `human_labels` is CIFAR-10N's table of noisy labels for `splits["train"]`. With it, the column `label` holds one
    annotator's labels, and the original labels move to the column `truth`.
    """
    order = np.random.default_rng(0).permutation(len(splits["train"]))
    train_indices = order[:TRAIN_ROW_COUNT]
    train = splits["train"].select(train_indices)
    if human_labels is not None:
        train = train.flatten_indices(keep_in_memory=True).rename_column("label", "truth")
        for name in ("aggregate", "single", "worst"):
            labels = human_labels[name].to_numpy()[train_indices]
            train = train.add_column("label" if name == "single" else name, labels, feature=train.features["truth"])
    validation = splits["train"].select(order[-EVAL_ROW_COUNT:])
    return DatasetDict(train=train, validation=validation, test=sample_rows(splits["test"], EVAL_ROW_COUNT))


@torch.inference_mode()
def compute_features(splits, encoder_name):
    """Return the float16 features of `splits`, by split."""
    encoder = ENCODERS[encoder_name]
    model = AutoModel.from_pretrained(encoder.checkpoint, dtype=torch.bfloat16).eval()
    model.to(memory_format=torch.channels_last)

    def embed_images(images):
        size = (ENCODER_IMAGE_SIZE, ENCODER_IMAGE_SIZE)
        resized = [image.convert("RGB").resize(size, PIL.Image.Resampling.BICUBIC) for image in images]
        pixels = (torch.tensor(np.stack(resized)) / 255 - torch.tensor(encoder.mean)) / torch.tensor(encoder.deviation)
        pixels = pixels.permute(0, 3, 1, 2).bfloat16()
        if encoder_name == "ViT-B":
            return model(pixels, interpolate_pos_encoding=True).last_hidden_state[:, 0].half().numpy()
        return model(pixels).pooler_output.flatten(1).half().numpy()

    return {
        split: np.concatenate([embed_images(batch["image"]) for batch in dataset.iter(32)])
        for split, dataset in splits.items()
    }


def load_features(name, encoder_name):
    """Return the features of the dataset `name`, by split. They are cached under runs/features."""
    path = Path("runs", "features", f"{name}-{encoder_name}.npz")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, **compute_features(load_splits(name), encoder_name))
    return {split: values.astype(np.float32) for split, values in np.load(path).items()}


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("fashion", type=Path)
    arguments = parser.parse_args()
    data = arguments.data
    cifar10 = load_dataset(str(data / "cifar10")).rename_column("img", "image")
    cifar100 = load_dataset(str(data / "cifar100-jpeg")).rename_columns({"img": "image", "fine_label": "label"})
    splits_by_name = {
        "clothing": load_dataset(str(data / "clothing-160")),
        "cifar10n": subsample_splits(cifar10, pq.read_table(data / "cifar10-truth" / "human-labels.parquet")),
        "cifar100": subsample_splits(cifar100),
        "fashion": subsample_splits(load_fashion_mnist(arguments.fashion)),
    }
    for name, splits in splits_by_name.items():
        splits.save_to_disk(get_path(name))


if __name__ == "__main__":
    main()
