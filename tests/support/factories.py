"""Tiny data and models, made with the real libraries."""

import io
import json
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pyarrow.parquet as pq
import torch
import transformers
from PIL import Image

CLASS_NAMES = ["red", "green", "blue"]
ROOT = Path(__file__).parents[2]
SCRIPTS_DIRECTORY = ROOT / "tests" / "scripts"


def encode_image(image, format="PNG", **settings):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(buffer := io.BytesIO(), format, **settings)
    return buffer.getvalue()


def make_image_bytes(label, seed, size=16):
    """Return a PNG file of noise, tinted by `label`."""
    pixels = np.random.default_rng(seed).integers(0, 200, (size, size, 3), np.uint8)
    pixels[..., label % 3] += 50
    return encode_image(pixels)


def make_dataset(row_count=60, seed=0, names=CLASS_NAMES, image="img", label="label"):
    labels = [row % len(names) for row in range(row_count)]
    files = [{"bytes": make_image_bytes(value, (seed, row)), "path": f"{row}.png"} for row, value in enumerate(labels)]
    features = datasets.Features({image: datasets.Image(), label: datasets.ClassLabel(names=names)})
    return datasets.Dataset.from_dict({image: files, label: labels}, features)


def make_splits(**settings):
    return datasets.DatasetDict(
        train=make_dataset(**settings), test=make_dataset(**settings | {"row_count": 18, "seed": 1})
    )


def replace_column(dataset, name, values):
    return dataset.remove_columns([name] if name in dataset.column_names else []).add_column(name, values)


def get_image_bytes(dataset, column="img"):
    return [image["bytes"] for image in dataset.cast_column(column, datasets.Image(decode=False))[column]]


def encode_parquet(dataset):
    dataset.to_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


def replace_images(dataset, files, column="img"):
    cells = [{"bytes": file, "path": f"{row}.png"} for row, file in enumerate(files)]
    other_columns = dataset.remove_columns(column).to_dict()
    return datasets.Dataset.from_dict({column: cells, **other_columns}, dataset.features)


def write_image(path, label, seed):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(make_image_bytes(label, seed))


def write_images(root, *paths):
    for index, path in enumerate(paths):
        write_image(Path(root, path), index, index)
    return Path(root)


def write_class_directories(root, rows_per_class=12):
    return write_images(root, *(f"{CLASS_NAMES[row % 3]}/{row:02d}.png" for row in range(3 * rows_per_class)))


def make_tensor_dataset(row_count=50, seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (row_count,), generator=generator)
    pixels = torch.randn(row_count, 3, 8, 8, generator=generator) + 0.3 * labels[:, None, None, None]
    return datasets.Dataset.from_dict({"pixel_values": pixels, "label": labels}).with_format("torch")


def make_resnet(seed=0, **settings):
    torch.manual_seed(seed)
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", **{"num_labels": 3} | settings
    )
    return transformers.ResNetForImageClassification(config)


TRANSFORMER_CONFIG = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "num_labels": 3,
}


def make_vit(seed=0, **settings):
    torch.manual_seed(seed)
    config = transformers.ViTConfig(
        **TRANSFORMER_CONFIG | {"image_size": 8, "patch_size": 4, "hidden_dropout_prob": 0.1} | settings
    )
    return transformers.ViTForImageClassification(config)


def make_bert():
    torch.manual_seed(0)
    return transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=20, **TRANSFORMER_CONFIG))


def make_training_arguments(output_directory="out", **settings):
    defaults = {"num_train_epochs": 4, "per_device_train_batch_size": 8, "learning_rate": 0.01, "save_strategy": "no"}
    return transformers.TrainingArguments(
        output_directory, disable_tqdm=True, dataloader_pin_memory=False, **defaults | settings
    )


def format_flags(options):
    return [str(word) for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]


def run_python(*arguments, check=True, **settings):
    process = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=300, **settings
    )
    assert process.returncode == 0 or not check, process.stderr[-3000:]
    return process


def read_manifest(run):
    return json.loads(Path(run, "run.json").read_text())


def read_score_table(run):
    return pq.read_table(Path(run, "scores.parquet")).to_pydict()


def read_column(dataset, name):
    return np.array(list(dataset.with_format(None)[name]), float)
