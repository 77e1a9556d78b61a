"""Compare duplicate and leak detection with semhash and cleanlab. DATA is as for `benchmarks.image_datasets`.

`cifar10` is timed, with an empty cache. `planted` adds transformed duplicates to clothing. `distinct` runs on digits
and Fashion-MNIST, which have almost no duplicates. `similar` runs on the datasets of `benchmarks.similar_datasets`.
"""

import io
import time
from argparse import ArgumentParser
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pandas as pd
import PIL.Image
import timm
import torch
from cleanlab import Datalab
from datasets import Dataset, DatasetDict, Features, Image, concatenate_datasets, load_dataset
from PIL import ImageEnhance, ImageOps
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from semhash import SemHash
from sklearn.datasets import load_digits
from timm.data import create_transform, resolve_model_data_config

from benchmarks import image_datasets, similar_datasets
from benchmarks.similar_datasets import encode_image
from benchmarks.tables import print_header, print_row
from hf_coreset import audit
from hf_coreset.images.backbone import FAST_BACKBONE
from hf_coreset.runs.store import load_run_state

SEMHASH_MODEL = "hf-hub:timm/mobilenetv3_small_100.lamb_in1k"  # The encoder in semhash's README.
DUPLICATES_PER_TRANSFORM = 60
FASHION_ROW_COUNT = 5000


class Result(NamedTuple):
    """The output of one method. The arrays cover the concatenated rows of all splits."""

    method: str
    groups: np.ndarray  # The duplicate group of every row, or -1.
    is_dropped: np.ndarray
    seconds: float | None = None  # None if the method reused our features.


class DropMetrics(NamedTuple):
    precision: float
    recall: float
    false_positive_count: int


class SemhashEncoder:
    def __init__(self):
        self.model = timm.create_model(SEMHASH_MODEL, pretrained=True, num_classes=0).eval()
        self.transform = create_transform(**resolve_model_data_config(self.model))

    @torch.inference_mode()
    def encode(self, images, batch_size=128):
        batches = (images[start : start + batch_size] for start in range(0, len(images), batch_size))
        tensors = (torch.stack([self.transform(image.convert("RGB")) for image in batch]) for batch in batches)
        return np.vstack([self.model(pixels).numpy() for pixels in tensors])


def group_pairs(pairs, row_count):
    """Return each row's connected component in `pairs`, or -1. Chaining pairs can only increase a peer's recall."""
    first, second = np.array(pairs, int).reshape(-1, 2).T
    _, groups = connected_components(sparse.coo_array((np.ones(len(first)), (first, second)), (row_count, row_count)))
    return np.where(np.bincount(groups)[groups] > 1, groups, -1)


def find_semhash_groups(index, row_count):
    duplicates = index.self_deduplicate().filtered
    return group_pairs([(duplicate.record["id"], duplicate.duplicate_of["id"]) for duplicate in duplicates], row_count)


def run_semhash_on_images(splits):
    images = concatenate_datasets(list(splits.values()))["image"]
    records = [{"image": image, "id": row_index} for row_index, image in enumerate(images)]
    return find_semhash_groups(SemHash.from_records(records, columns=["image"], model=SemhashEncoder()), len(records))


def run_semhash_on_features(features):
    records = [{"name": str(row_index), "id": row_index} for row_index in range(len(features))]
    return find_semhash_groups(SemHash.from_embeddings(features, records, model=None, columns=["name"]), len(features))


def run_cleanlab_on_features(features):
    datalab = Datalab({"id": np.arange(len(features))}, verbosity=0)
    with redirect_stdout(io.StringIO()):
        datalab.find_issues(features=features, issue_types={"near_duplicate": {}})
    duplicate_sets = datalab.get_issues("near_duplicate")["near_duplicate_sets"]
    pairs = [(first, second) for first, duplicates in enumerate(duplicate_sets) for second in duplicates]
    return group_pairs(pairs, len(features))


def create_peer_result(method, groups, seconds=None):
    """Return the `Result` of a peer, which keeps the first row of every group."""
    return Result(method, groups, (groups >= 0) & pd.Series(groups).duplicated().to_numpy(), seconds)


def run_audit(splits, **options):
    """Return the `Result` of `audit` with an empty cache, and the features that it computed."""
    with TemporaryDirectory() as directory:
        start_time = time.perf_counter()
        with redirect_stdout(io.StringIO()):
            audited = audit(splits, output_dir=f"{directory}/run", cache_dir=f"{directory}/cache", **options)
        seconds = time.perf_counter() - start_time
        table = pd.concat(split.select_columns(["copy_group", "audit_flag"]).to_pandas() for split in audited.values())
        run = load_run_state(f"{directory}/run")
        outputs = [run.dataset.load_features(name) for name in splits]
        features = np.vstack([output.open_array("features")[output.row_indices] for output in outputs])
    groups = table["copy_group"].fillna(-1).to_numpy(int)
    is_dropped = (table["audit_flag"].fillna("outlier") != "outlier").to_numpy(bool)
    return Result("hf-coreset", groups, is_dropped, seconds), features.astype(np.float32)


def run_methods(splits, with_peers, with_cleanlab=True, **audit_options):
    result, features = run_audit(splits, **audit_options)
    yield result
    if not with_peers:
        return
    start_time = time.perf_counter()
    groups = run_semhash_on_images(splits)
    yield create_peer_result("semhash", groups, time.perf_counter() - start_time)
    yield create_peer_result("semhash, our features", run_semhash_on_features(features))
    if with_cleanlab:
        yield create_peer_result("cleanlab, our features", run_cleanlab_on_features(features))


def compute_drop_metrics(is_dropped, source_indices):
    """Count a dropped row as a true positive if a row with the same entry in `source_indices` is kept."""
    redundant_counts = (np.bincount(source_indices) - 1).clip(0)
    true_positive_count = np.minimum(np.bincount(source_indices, is_dropped), redundant_counts).sum()
    return DropMetrics(
        precision=true_positive_count / max(is_dropped.sum(), 1),
        recall=true_positive_count / redundant_counts.sum(),
        false_positive_count=int(is_dropped.sum() - true_positive_count),
    )


def is_same_group(groups, first_indices, second_indices):
    return (groups[first_indices] == groups[second_indices]) & (groups[first_indices] >= 0)


def measure_cifar10(arguments):
    cifar10 = load_dataset(str(arguments.data / "cifar10")).select_columns("img").rename_column("img", "image")
    row_counts = {name: int(arguments.fraction * len(cifar10[name])) for name in ("train", "test")}
    splits = DatasetDict({name: cifar10[name].take(row_count) for name, row_count in row_counts.items()})
    train_count = row_counts["train"]
    pairs = pd.read_csv(arguments.data / "cifar10-truth" / "copies.csv").query("kind == 'same shot'")
    pairs = pairs[(pairs.train_row < train_count) & (pairs.test_row < row_counts["test"])]
    print_header(
        "Method", f"Of {len(pairs)} pairs, grouped", "Their test rows flagged", "All test rows flagged", "Seconds"
    )
    for result in run_methods(splits, arguments.peers, arguments.cleanlab):
        train_groups, test_groups = np.split(result.groups, [train_count])
        is_leak = (test_groups >= 0) & np.isin(test_groups, train_groups)
        grouped_count = is_same_group(result.groups, pairs.train_row, train_count + pairs.test_row).sum()
        seconds = f"{result.seconds:.0f}" if result.seconds else ""
        print_row(result.method, grouped_count, is_leak[pairs.test_row].sum(), f"{is_leak.sum():,}", seconds)


def shift_hue(image, rng):
    pixels = np.array(image.convert("HSV"))
    pixels[..., 0] += np.uint8(rng.integers(15, 64))
    return PIL.Image.frombytes("HSV", image.size, pixels.tobytes()).convert("RGB")


def crop_margins(image, rng):
    left, top, right, bottom = rng.uniform(0, 0.1, 4) * (image.size * 2)
    return image.crop((left, top, image.width - right, image.height - bottom))


TRANSFORMS = {
    "A third of the size": lambda image, rng: encode_image(image.resize((image.width // 3, image.height // 3))),
    "JPEG, quality 25": lambda image, rng: encode_image(image, "JPEG", quality=25),
    "Brighter": lambda image, rng: encode_image(ImageEnhance.Brightness(image).enhance(1.3)),
    "Grayscale": lambda image, rng: encode_image(image.convert("L")),
    "Hue shifted by 20° to 90°": lambda image, rng: encode_image(shift_hue(image, rng)),
    "Cropped by up to 10% per side": lambda image, rng: encode_image(crop_margins(image, rng)),
    "Mirrored": lambda image, rng: encode_image(ImageOps.mirror(image), "JPEG"),
    "Rotated": lambda image, rng: encode_image(image.rotate(90 * rng.integers(1, 4), expand=True), "JPEG"),
}


def measure_planted_duplicates(arguments):
    clothing = image_datasets.load_splits("clothing")["train"].select_columns("image")
    rng = np.random.default_rng(1)
    duplicate_count = len(TRANSFORMS) * DUPLICATES_PER_TRANSFORM
    original_indices = rng.permutation(len(clothing))[:duplicate_count].reshape(len(TRANSFORMS), -1)
    files = [
        transform(clothing[int(row_index)]["image"].convert("RGB"), rng)
        for transform, row_indices in zip(TRANSFORMS.values(), original_indices, strict=True)
        for row_index in row_indices
    ]
    duplicates = Dataset.from_dict({"image": files}, Features(image=Image()))
    duplicate_indices = len(clothing) + np.arange(original_indices.size).reshape(original_indices.shape)
    source_indices = np.append(np.arange(len(clothing)), original_indices)
    columns = {}
    for result in run_methods(DatasetDict(train=concatenate_datasets([clothing, duplicates])), arguments.peers):
        is_detected = is_same_group(result.groups, original_indices, duplicate_indices)
        precision = compute_drop_metrics(result.is_dropped, source_indices).precision
        columns[result.method] = [*is_detected.mean(axis=1), is_detected.mean(), precision]
    print_header("Transform", *columns)
    for title, *fractions in zip([*TRANSFORMS, "Recall, all transforms", "Precision"], *columns.values(), strict=True):
        print_row(title, *(f"{fraction:.1%}" for fraction in fractions))


def measure_distinct_images(arguments):
    digit_arrays = load_digits()
    digits = image_datasets.create_dataset((digit_arrays.images * 255 / 16).astype(np.uint8), digit_arrays.target)
    fashion = image_datasets.load_splits("fashion")["train"].take(FASHION_ROW_COUNT)
    # The complete Fashion-MNIST would default to the fast backbone, so its sample uses that backbone too.
    cases = [("Digits", digits, {}), ("Fashion-MNIST", fashion, {"feature_model": FAST_BACKBONE})]
    print_header("Dataset", "Method", "Rows grouped")
    for title, dataset, options in cases:
        for result in run_methods(DatasetDict(train=dataset), arguments.peers, **options):
            print_row(title, result.method, f"{np.mean(result.groups >= 0):.1%}")


def measure_similar_images(arguments):
    print_header("Dataset", "Method", "Precision", "Recall", "Distinct rows dropped")
    for name in similar_datasets.GENERATORS:
        dataset, source_indices = similar_datasets.create_dataset(name)
        for result in run_methods(DatasetDict(train=dataset), arguments.peers):
            metrics = compute_drop_metrics(result.is_dropped, source_indices)
            precision = f"{metrics.precision:.0%}" if result.is_dropped.any() else ""
            print_row(name, result.method, precision, f"{metrics.recall:.0%}", metrics.false_positive_count)


EXPERIMENTS = {
    "cifar10": measure_cifar10,
    "planted": measure_planted_duplicates,
    "distinct": measure_distinct_images,
    "similar": measure_similar_images,
}


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=EXPERIMENTS)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--fraction", type=float, default=1, help="fraction of CIFAR-10's rows to use")
    parser.add_argument("--cleanlab", action="store_true", help="run cleanlab on CIFAR-10 too; it compares all pairs")
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    arguments = parser.parse_args()
    if arguments.experiment == "cifar10" and not arguments.data:
        parser.error("the cifar10 experiment requires the data argument")
    EXPERIMENTS[arguments.experiment](arguments)


if __name__ == "__main__":
    main()
