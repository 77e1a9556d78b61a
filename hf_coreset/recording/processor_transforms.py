"""Transforms that replace a randomly augmenting training transform with an image processor."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import datasets
import torch
from PIL import Image
from torch import Tensor

from hf_coreset.gradients.isolation import fork_random_state

GRAY_LEVELS = (16, 112)  # Dark, because AutoAugment often inverts bright pixels.
GRAY_TRIAL_COUNT = 32  # Per level, so that the median cancels random brightness changes.
GRAY_IMAGE_SIZE = (512, 512)  # Large enough for a RandomCrop.


@dataclass
class BatchTransform:
    """For a `datasets.Dataset`. It runs `training_transform`, which may create the labels, and replaces its pixels."""

    processor: Any
    training_transform: Callable[[Any], Any]
    image_column: str
    first_row: dict[str, list[Any]]

    def __call__(self, batch: Any) -> Any:
        pixels = _process_images(self.processor, batch[self.image_column])  # The transform may delete this column.
        augmented = self.training_transform(batch)
        return {**augmented, _find_pixels_key(augmented): pixels}

    def augment_image(self, image: Image.Image) -> Any:
        batch = self.training_transform(self.first_row | {self.image_column: [image]})
        return batch[_find_pixels_key(batch)][0]


@dataclass
class ImageTransform:
    """For a torchvision-style dataset, whose `transform` takes one image."""

    processor: Any
    augment_image: Callable[[Image.Image], Any]

    def __call__(self, image: Image.Image) -> Tensor:
        return _process_images(self.processor, [image])[0]


def build_processor_transforms(processor: Any, dataset: Any, training_transform: Any) -> Iterator[Callable[[Any], Any]]:
    """Yield replacements for `training_transform` of `dataset`, unless `processor` normalizes differently."""
    transforms: Sequence[BatchTransform | ImageTransform] = [ImageTransform(processor, training_transform)]
    if isinstance(dataset, datasets.Dataset):
        first_row = dataset.with_format(None, dataset.format["columns"])[:1]
        columns = [name for name, feature in dataset.features.items() if isinstance(feature, datasets.Image)]
        transforms = [BatchTransform(processor, training_transform, column, first_row) for column in columns]
    return filter(_has_same_normalization, transforms)


def _has_same_normalization(transform: BatchTransform | ImageTransform) -> bool:
    """Compare the processor with the training transform on uniform gray images, which crops and flips do not change."""
    with suppress(Exception), fork_random_state(seed=0):  # For example, a tokenizer raises on images.
        images = [Image.new("RGB", GRAY_IMAGE_SIZE, (level,) * 3) for level in GRAY_LEVELS]
        processed = _process_images(transform.processor, images).flatten(1).median(dim=1).values
        outputs = (transform.augment_image(image) for image in images for _ in range(GRAY_TRIAL_COUNT))
        levels = torch.tensor([torch.as_tensor(pixels).median() for pixels in outputs]).view(len(images), -1)
        return bool((processed - levels.median(dim=1).values).abs().max() <= (processed[1] - processed[0]) / 3)
    return False


def _process_images(processor: Any, images: Sequence[Image.Image]) -> Tensor:
    return processor([image.convert("RGB") for image in images], return_tensors="pt")["pixel_values"]


def _find_pixels_key(batch: Any) -> str:
    (key,) = (name for name, values in batch.items() if getattr(values[0], "ndim", 0) == 3)
    return key
