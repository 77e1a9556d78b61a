"""Adds row indices to batches, and checks that the collator keeps the rows separate and in order.

Data loader workers unpickle these classes, so this module imports nothing heavier than torch.
"""

import copy
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_coreset.errors import CoresetError
from hf_coreset.gradients.isolation import fork_random_state
from hf_coreset.gradients.objectives import explain_unsupported_labels, is_classification, is_multi_label

MIXING_TRIAL_COUNT = 16  # Mixup is often applied to only some batches.
MIXING_ADVICE = "pass CoresetCallback(clean_view=True, clean_collator=...) with a collator that does neither"


class IndexedDataset:
    """A view of `dataset` whose items are `(row_index, item)`."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, row_index: int) -> tuple[int, Any]:
        return row_index, self.dataset[row_index]

    def __getitems__(self, row_indices: Sequence[int]) -> list[tuple[int, Any]]:
        if get_items := getattr(self.dataset, "__getitems__", None):
            return list(zip(row_indices, get_items(row_indices), strict=True))
        return [self[row_index] for row_index in row_indices]

    def __getattr__(self, name: str) -> Any:
        if name == "dataset" or name.startswith("__"):  # Unpickling looks these up before `dataset` is set.
            raise AttributeError(name)
        return getattr(self.dataset, name)


@dataclass(eq=False)
class IndexingCollator:
    """Collates the items of an `IndexedDataset` with the user's `collate`, and adds their indices under `index_key`."""

    collate: Callable[[list[Any]], Any]
    index_key: str
    label_keys: Sequence[str]
    should_validate: bool  # Whether to reject a `collate` that mixes, reorders or drops rows.
    is_probed: bool = False  # Whether `_detect_mixing` has had its one batch.

    def __call__(self, indexed_items: list[tuple[int, Any]]) -> Any:
        items = [item for _, item in indexed_items]
        item_labels = [_find_value(item, self.label_keys) for item in items]  # `collate` may modify the items.
        probe_items = copy.deepcopy(items[:8]) if self.should_validate and not self.is_probed else []
        batch = self.collate(items)
        if not isinstance(batch, MutableMapping):
            raise CoresetError(f"Expected the collator to return a dict, found {type(batch).__name__}.")
        if self.should_validate:
            _check_label_order(item_labels, extract_labels(batch, self.label_keys))
        if len(probe_items) > 1:
            self.is_probed = True
            if not _is_plain_stack(probe_items, batch) and self._detect_mixing(probe_items):
                raise CoresetError(f"The collator mixes or reorders rows, as Mixup and CutMix do; {MIXING_ADVICE}.")
        batch[self.index_key] = torch.tensor([int(row_index) for row_index, _ in indexed_items])
        return batch

    def _detect_mixing(self, items: list[Any]) -> bool:
        """Return whether replacing one of `items` changes another row of the batch, under a fixed seed."""
        for seed in range(MIXING_TRIAL_COUNT):
            items = [*items[1:], items[0]]
            batch = self._collate_isolated(items, seed)
            # Replace the last item: another image may consume more random numbers, which changes the rows after it.
            changed = self._collate_isolated([*items[:-1], items[0]], seed)
            for name, values in filter_row_tensors(batch, len(items)).items():
                differs = values.shape == changed[name].shape and not has_equal_values(values[:-1], changed[name][:-1])
                if differs and has_equal_values(values, self._collate_isolated(items, seed)[name]):
                    return True
        return False

    def _collate_isolated(self, items: list[Any], seed: int) -> Mapping[str, Any]:
        """Collate `items` under `seed`, without modifying them or advancing a random generator."""
        collate = self.collate
        with suppress(Exception):  # Not every collator can be copied.
            collate = copy.deepcopy(collate)
        with fork_random_state(seed=seed):
            return collate(copy.deepcopy(items))


def extract_labels(batch: Mapping[str, Any], label_keys: Sequence[str]) -> Tensor:
    """Return one class or one multi-hot vector per row, from the first of `label_keys` that is in `batch`."""
    labels = _find_value(batch, label_keys)
    if isinstance(labels, list | tuple):
        raise CoresetError(
            f"Expected a tensor of labels, found a {type(labels).__name__}. Targets of varying size, as in object "
            "detection, cannot be scored. If these are classes, stack them in the collator."
        )
    if not isinstance(labels, Tensor):
        raise CoresetError(
            f"Expected a tensor of labels under one of {list(label_keys)}, but the batch has {list(batch)}. "
            "Name the key in TrainingArguments(label_names=[...])."
        )
    # On a GPU this check would synchronize with the device, and the collator has already run it.
    if labels.is_cpu and not is_classification(labels):
        may_be_mixed = labels.is_floating_point() and labels.ndim == 2
        raise CoresetError(
            f"Expected one integer class or one vector of 0 and 1 per row, found {labels.dtype} labels of shape "
            f"{tuple(labels.shape)}. {explain_unsupported_labels(labels)}"
            + (f" If these come from Mixup or CutMix, {MIXING_ADVICE}." if may_be_mixed else "")
        )
    return labels.bool() if is_multi_label(labels) else labels.reshape(-1).long()


def sample_evenly(row_count: int, max_count: int) -> list[int]:
    """Return up to `max_count` evenly spaced row indices below `row_count`."""
    return np.linspace(0, row_count - 1, min(max_count, row_count)).astype(int).tolist()


def filter_row_tensors(batch: Mapping[str, Any], row_count: int) -> dict[str, Tensor]:
    """Return the tensors of `batch` whose first axis has length `row_count`."""
    return {key: value for key, value in batch.items() if isinstance(value, Tensor) and value.shape[:1] == (row_count,)}


def has_equal_values(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second.to(first), rtol=0, atol=0, equal_nan=True)


def _find_value(item: Any, keys: Sequence[str]) -> Any:
    return next((item[key] for key in keys if key in item), None) if isinstance(item, Mapping) else None


def _check_label_order(item_labels: list[Any], batch_labels: Tensor) -> None:
    if len(item_labels) != len(batch_labels):
        raise CoresetError(f"The collator turned {len(item_labels)} rows into {len(batch_labels)}; {MIXING_ADVICE}.")
    try:
        expected = [torch.as_tensor(label).long().flatten().tolist() for label in item_labels]
    except (TypeError, ValueError, RuntimeError):  # The collator creates the labels, for example from class names.
        return
    actual = batch_labels.long().reshape(len(item_labels), -1).tolist()
    if expected != actual and sorted(expected) == sorted(actual):
        raise CoresetError(f"The collator mixes or reorders rows: the batch's labels are permuted; {MIXING_ADVICE}.")


def _is_plain_stack(items: list[Any], batch: Mapping[str, Any]) -> bool:
    """Return whether every input in `batch` starts with the unchanged values of `items`, in order."""
    try:
        return all(
            has_equal_values(torch.as_tensor(item[name]), values[index].cpu())
            for name, values in batch.items()
            if isinstance(values, Tensor) and values.ndim > 1
            for index, item in enumerate(items)
        )
    except (KeyError, TypeError, ValueError, RuntimeError):
        return False
