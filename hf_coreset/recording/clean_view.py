"""Finds the clean view: the training rows without random augmentation, which EL2N and GraNd need."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import datasets
from torch import Tensor
from torch.utils.data import Subset
from transformers import Trainer

from hf_coreset import private_api
from hf_coreset.console import logger
from hf_coreset.errors import CoresetError
from hf_coreset.recording.batches import IndexingCollator
from hf_coreset.recording.evaluation_passes import DatasetView
from hf_coreset.recording.processor_transforms import build_processor_transforms
from hf_coreset.recording.request import RecordingRequest


def find_clean_view(
    request: RecordingRequest, trainer: Trainer, dataset: Any, collator: IndexingCollator
) -> DatasetView | None:
    """Return a view of `request.clean_dataset`, or else of `dataset`, if necessary under another transform.

    If no view is deterministic, raise an error for a strict `request`, and otherwise return None.
    """
    if request.clean_dataset is not None:
        dataset = _prepare_clean_dataset(request.clean_dataset, len(dataset), trainer)
    view = DatasetView(dataset, collator, trainer.args)
    if not (component := view.find_random_component()):
        return view
    for transform, origin in _iterate_transforms(trainer, dataset) if request.clean_dataset is None else ():
        candidate = DatasetView(_replace_transform(dataset, transform), collator, trainer.args, is_inferred=True)
        with suppress(Exception):  # A transform that was written for another dataset can raise any exception.
            if _is_compatible(candidate, view) and not candidate.find_random_component():
                logger.info(f"CoresetCallback: training augments at random, so unaugmented images come from {origin}.")
                return candidate
    advice = f"CoresetCallback(clean_{component}=...) with the same {component} minus its random augmentation"
    if request.is_strict:
        raise CoresetError(
            f"EL2N, GraNd and clean_view need unaugmented rows, but the {component} returned different values for "
            f'the same row twice. Use {advice}, or CoresetCallback(scores=["du"]).'
        )
    logger.info(f"CoresetCallback: the {component} is random, so EL2N and GraNd are omitted. For them, use {advice}.")
    return None


def has_similar_scale(clean_pixels: Tensor, training_pixels: Tensor) -> bool:
    """Compare shape, mean and standard deviation. Augmentation and mixing change these less than normalization does."""
    if clean_pixels.shape != training_pixels.shape:
        return False
    clean, training = (pixels.float().cpu() for pixels in (clean_pixels, training_pixels))
    min_std, max_std = sorted([float(clean.std()), float(training.std())])
    return max_std <= 3 * min_std and abs(float(clean.mean() - training.mean())) <= 0.75 * max_std


def _prepare_clean_dataset(dataset: Any, row_count: int, trainer: Trainer) -> Any:
    if len(dataset) != row_count:
        raise CoresetError(
            f"Expected clean_dataset to have train_dataset's {row_count:,} rows, found {len(dataset):,}."
        )
    if isinstance(dataset, datasets.Dataset) and not _get_transform(dataset):
        return private_api.remove_unused_columns(trainer, dataset)
    return dataset


def _iterate_transforms(trainer: Trainer, dataset: Any) -> Iterator[tuple[Any, str]]:
    """Yield each transform of `trainer` that could replace that of `dataset`, with a description of its origin."""
    if not (training_transform := _get_transform(dataset)):
        return
    eval_datasets = trainer.eval_dataset.values() if isinstance(trainer.eval_dataset, dict) else [trainer.eval_dataset]
    for transform in filter(None, map(_get_transform, eval_datasets)):
        yield transform, "eval_dataset's transform"
    if trainer.processing_class:
        processor = getattr(trainer.processing_class, "image_processor", trainer.processing_class)
        for transform in build_processor_transforms(processor, _unwrap_subsets(dataset), training_transform):
            yield transform, "the Trainer's image processor"


def _is_compatible(candidate: DatasetView, training_view: DatasetView) -> bool:
    """Return whether `candidate` has the labels of `training_view`, and images of the same shape and scale."""
    batch, training_batch = (view.fetch_batch(candidate.probe_indices) for view in (candidate, training_view))
    image_keys = [key for key, value in training_batch.items() if isinstance(value, Tensor) and value.ndim > 2]
    has_same_labels = candidate.extract_labels(batch).equal(training_view.extract_labels(training_batch))
    return has_same_labels and all(has_similar_scale(batch[key], training_batch[key]) for key in image_keys)


def _unwrap_subsets(dataset: Any) -> Any:
    return _unwrap_subsets(dataset.dataset) if isinstance(dataset, Subset) else dataset


def _get_transform(dataset: Any) -> Any:
    dataset = _unwrap_subsets(dataset)
    if isinstance(dataset, datasets.Dataset):
        return dataset.format["format_kwargs"].get("transform")
    return getattr(dataset, "transform", None)  # The convention of torchvision's datasets.


def _replace_transform(dataset: Any, transform: Any) -> Any:
    """Return a shallow copy of `dataset` that uses `transform`."""
    if isinstance(dataset, datasets.Dataset):
        return dataset.with_transform(transform, dataset.format["columns"], dataset.format["output_all_columns"])
    view = copy.copy(dataset)
    if isinstance(dataset, Subset):
        view.dataset = _replace_transform(dataset.dataset, transform)
    else:
        view.transform = transform
    return view
