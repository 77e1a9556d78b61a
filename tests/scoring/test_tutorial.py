"""A default callback in the Trainer of transformers' image classification tutorial, which augments at random."""

import re

import numpy as np
import pytest
import torch
from torch.utils.data import Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder
from transformers import DefaultDataCollator, Trainer, ViTImageProcessor

from hf_coreset import CoresetCallback, CoresetError, select
from tests.support import factories, oracle
from tests.support.callback_training import OutOfPlaceMixingTrainer, assert_same_weights, train_model

RAW_DATASET = factories.make_dataset(30, image="image")
PROCESSOR = ViTImageProcessor(size={"height": 8, "width": 8})
ARGUMENTS = {"num_train_epochs": 3, "remove_unused_columns": False}
HISTORY_SCORES = ["du", "confidence", "variability", "forgetting", "aum", "dual"]


def compose_with_normalization(*steps):
    return transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])


def make_batch_transform(image_transform, column="image"):
    """Return a transform that modifies its batch in place, as the tutorial's does."""

    def transform_batch(batch):
        batch["pixel_values"] = [image_transform(image.convert("RGB")) for image in batch[column]]
        del batch[column]
        return batch

    return transform_batch


def make_eval_dataset(image_transform, column="image"):
    return factories.make_dataset(6, seed=1, image=column).with_transform(make_batch_transform(image_transform, column))


def process_image(image):
    return PROCESSOR(image, return_tensors="pt")["pixel_values"][0]


RANDOM_CROP = compose_with_normalization(transforms.RandomResizedCrop(8), transforms.RandomHorizontalFlip())
CENTER_CROP = compose_with_normalization(transforms.Resize(10), transforms.CenterCrop(8))
TRAIN = RAW_DATASET.with_transform(make_batch_transform(RANDOM_CROP))


def train_vit(*callbacks, dataset=TRAIN, **options):
    options.setdefault("data_collator", DefaultDataCollator())
    return train_model(list(callbacks), factories.make_vit(), dataset, ARGUMENTS, **options)


def make_snapshot_reference(clean_transform, images=RAW_DATASET["image"], labels=RAW_DATASET["label"]):
    """Return a reference that only saves weights. It cannot identify augmented rows, so it hooks an unused model."""
    return oracle.ReferenceRecorder(factories.make_vit(), [clean_transform(image) for image in images], labels)


def assert_clean_scores(reference, origin, capsys, dataset=TRAIN, **options):
    """Check that the callback logs `origin` as its clean view, and that its EL2N and GraNd match `reference`."""
    callback = CoresetCallback()
    model = train_vit(callback, reference, dataset=dataset, **options)
    assert_same_weights(model, train_vit(dataset=dataset, **options))
    (line,) = re.findall("CoresetCallback.*", capsys.readouterr().out)
    assert origin in line
    oracle.assert_scores(callback.attach(dataset), reference.compute_snapshot_scores(factories.make_vit(), 1, 2, 3))


@pytest.mark.parametrize(
    "options",
    [
        {"eval_dataset": make_eval_dataset(CENTER_CROP), "processing_class": PROCESSOR},
        {"eval_dataset": {"augmented": make_eval_dataset(RANDOM_CROP), "plain": make_eval_dataset(CENTER_CROP)}},
    ],
)
def test_clean_view_uses_eval_transform(options, capsys):
    assert_clean_scores(make_snapshot_reference(CENTER_CROP), "eval_dataset's transform", capsys, **options)


UNUSABLE_EVAL_DATASETS = {
    "none": None,
    "augmented, as in the tutorial": make_eval_dataset(RANDOM_CROP),
    "other column": make_eval_dataset(CENTER_CROP, "photo"),
    "other size": make_eval_dataset(compose_with_normalization(transforms.Resize(12))),
    "not normalized": make_eval_dataset(transforms.Compose([transforms.Resize(8), transforms.PILToTensor()])),
}


@pytest.mark.parametrize("case", UNUSABLE_EVAL_DATASETS)
def test_clean_view_falls_back_to_image_processor(case, capsys):
    options = {"eval_dataset": UNUSABLE_EVAL_DATASETS[case], "processing_class": PROCESSOR}
    assert_clean_scores(make_snapshot_reference(process_image), "image processor", capsys, **options)


def test_transform_may_overwrite_image_column_and_create_labels(capsys):
    augment = compose_with_normalization(transforms.RandomResizedCrop(8), transforms.ColorJitter(0.4, 0.4, 0.4))

    def transform_batch(batch):
        return {"image": list(map(augment, batch["image"])), "class": [2 - label for label in batch["label"]]}

    def collate_items(items):
        labels = torch.tensor([item["class"] for item in items])
        return {"pixel_values": torch.stack([item["image"] for item in items]), "labels": labels}

    reference = make_snapshot_reference(process_image, labels=[2 - label for label in RAW_DATASET["label"]])
    dataset = RAW_DATASET.with_transform(transform_batch)
    options = {"data_collator": collate_items, "processing_class": PROCESSOR}
    assert_clean_scores(reference, "image processor", capsys, dataset, **options)


@pytest.mark.parametrize(("transform", "origin"), [(CENTER_CROP, "eval_dataset"), (process_image, "image processor")])
def test_clean_view_of_torchvision_subset(transform, origin, capsys):
    def collate_items(items):
        pixels, labels = torch.utils.data.default_collate(items)
        return {"pixel_values": pixels, "labels": labels}

    directory = factories.write_class_directories("data")
    row_indices = range(3, 33)
    images, labels = zip(*Subset(ImageFolder(directory), row_indices), strict=True)
    dataset = Subset(ImageFolder(directory, RANDOM_CROP), row_indices)
    eval_dataset = Subset(ImageFolder(directory, CENTER_CROP), [0, 1]) if transform is CENTER_CROP else None
    options = {"data_collator": collate_items, "eval_dataset": eval_dataset, "processing_class": PROCESSOR}
    assert_clean_scores(make_snapshot_reference(transform, images, labels), origin, capsys, dataset, **options)
    assert dataset.dataset.transform is RANDOM_CROP


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"eval_dataset": make_eval_dataset(RANDOM_CROP)},
        {"processing_class": ViTImageProcessor(size={"height": 8, "width": 8}, image_std=[0.23] * 3)},
    ],
)
def test_only_history_scores_are_computed_without_clean_view(options, capsys):
    callback = CoresetCallback()
    assert_same_weights(train_vit(callback, **options), train_vit(**options))
    (line,) = re.findall("CoresetCallback:.*", capsys.readouterr().out)
    assert "EL2N and GraNd are omitted" in line
    assert "clean_dataset=" in line
    assert callback.attach(TRAIN).column_names == ["image", "label", *HISTORY_SCORES]
    assert len(callback.coreset(keep=0.5)) == 15
    with pytest.raises(CoresetError, match="unaugmented"):
        train_vit(CoresetCallback(["du", "grand"]), **options)


def test_inferred_clean_view_is_accepted_if_trainer_mixes_batches():
    callback = CoresetCallback(["el2n", "grand"])
    reference = make_snapshot_reference(process_image)
    train_vit(callback, reference, trainer_class=OutOfPlaceMixingTrainer, processing_class=PROCESSOR)
    oracle.assert_scores(callback.attach(TRAIN), reference.compute_snapshot_scores(factories.make_vit(), 1, 2, 3))


def test_inferred_clean_view_is_rejected_if_trainer_rescales_batches():
    class RescalingTrainer(Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            return super().compute_loss(model, inputs | {"pixel_values": inputs["pixel_values"] * 255})

    with pytest.raises(CoresetError, match="changed the batch"):
        train_vit(CoresetCallback(["el2n"]), trainer_class=RescalingTrainer, processing_class=PROCESSOR)


def test_coreset_trains_with_tutorial_arguments():
    splits = factories.make_dataset(40, image="image").train_test_split(test_size=0.2, seed=0)
    train, test = splits.with_transform(make_batch_transform(RANDOM_CROP)).values()
    arguments = factories.make_training_arguments(
        **ARGUMENTS,
        gradient_accumulation_steps=4,
        warmup_steps=0.1,
        eval_strategy="epoch",
        save_strategy="epoch",
        load_best_model_at_end=True,
    )
    callback = CoresetCallback()
    collator = DefaultDataCollator()
    Trainer(factories.make_vit(), arguments, collator, train, test, PROCESSOR, callbacks=[callback]).train()
    coreset = callback.coreset(keep=0.5)
    scored = callback.attach(train)
    expected_images = factories.get_image_bytes(select(scored, keep=0.5), "image")
    assert factories.get_image_bytes(coreset.with_format(None), "image") == expected_images
    assert np.isfinite(factories.read_column(scored, "el2n")).all()
    assert Trainer(factories.make_vit(), arguments, collator, coreset, test, PROCESSOR).train().global_step == 3


def test_readme_example_trains_on_augmented_coreset():
    blocks = re.findall(r"```python\n(.*?)```", (factories.ROOT / "README.md").read_text(), re.DOTALL)
    (code,) = (block for block in blocks if "callback.coreset" in block)
    namespace = {
        "Trainer": Trainer,
        "args": factories.make_training_arguments(**ARGUMENTS),
        "train": TRAIN,
        "processor": PROCESSOR,
        "model": factories.make_vit(),
        "new_model": factories.make_vit(1),
    }
    exec(code, namespace)
    coreset = namespace["coreset"]
    assert len(coreset) == 15
    all_images = factories.get_image_bytes(RAW_DATASET, "image")
    assert set(factories.get_image_bytes(coreset.with_format(None), "image")) < set(all_images)
    assert not torch.equal(coreset[0]["pixel_values"], coreset[0]["pixel_values"])  # It still augments.
    assert np.isfinite(factories.read_column(namespace["callback"].attach(TRAIN), "grand")).all()
    assert not torch.equal(namespace["new_model"].classifier.weight, factories.make_vit(1).classifier.weight)
