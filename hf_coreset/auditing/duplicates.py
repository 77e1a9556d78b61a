"""Duplicates among the images of all splits: equal pixels, and candidate pairs that pass verification."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import joblib
import numpy as np
from scipy.sparse.csgraph import connected_components

from hf_coreset.algorithms.duplicate_groups import ComponentGrouper, find_exact_originals, link_similar_images
from hf_coreset.auditing.image_files import FileReader
from hf_coreset.console import create_progress_bar
from hf_coreset.images.decoding import THUMBNAIL_SIDE
from hf_coreset.images.duplicate_verification import ImageFile, is_edited_duplicate, is_same_image
from hf_coreset.preprocessing.results import PreprocessedSplit
from hf_coreset.preprocessing.sharded_array import ShardedArray

MAX_THREADS = 8
CACHED_FILE_COUNT = 16  # Per thread.
MIN_CROSS_CLASS_LINKS = 3
FileOpener = Callable[[Mapping[str, np.ndarray]], AbstractContextManager[FileReader]]


@dataclass
class ConcatenatedArray:
    """A lazy view of one field in all splits. Indexing it with an array of image indices reads only those images."""

    arrays: list[ShardedArray]
    split_indices: np.ndarray
    row_indices: np.ndarray

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        split_indices = self.split_indices[indices]
        row_indices = self.row_indices[indices]
        parts = [self.arrays[split][row_indices[split_indices == split]] for split in np.unique(split_indices)]
        return np.concatenate(parts)[np.argsort(np.argsort(split_indices, kind="stable"))]


class ImageCollection:
    """The readable images of all splits as one sequence, split after split, beginning with `train_split`."""

    def __init__(self, splits: dict[str, PreprocessedSplit], train_split: str, evaluation_splits: list[str]) -> None:
        ordered_splits = {train_split: splits[train_split]} | splits
        self.splits = {name: split for name, split in ordered_splits.items() if len(split.readable_indices)}
        self.readable_rows = {name: split.readable_indices for name, split in self.splits.items()}
        # Each image's split, and its row in that split.
        self.split_indices = np.repeat(np.arange(len(self.splits)), list(map(len, self.readable_rows.values())))
        self.row_indices = np.concatenate(list(self.readable_rows.values()))
        self.is_evaluation = np.array([name in evaluation_splits for name in self.splits])[self.split_indices]

    def gather_rows(self, arrays: Mapping[str, Any]) -> np.ndarray:
        """Return one value per image from `arrays`, which have one value per row of each split."""
        return np.concatenate([arrays[name][row_indices] for name, row_indices in self.readable_rows.items()])

    def scatter_rows(self, values: np.ndarray, arrays: Mapping[str, np.ndarray]) -> None:
        """Write one of `values` per image into `arrays`. This is the inverse of `gather_rows`."""
        for split_index, (name, row_indices) in enumerate(self.readable_rows.items()):
            arrays[name][row_indices] = values[self.split_indices == split_index]

    def read_field(self, field: str) -> np.ndarray:
        return self.gather_rows({name: split.open_array(field) for name, split in self.splits.items()})

    def open_field(self, field: str) -> ConcatenatedArray:
        """Return a lazy view of a `field` that is too large for `read_field`."""
        arrays = [split.open_array(field) for split in self.splits.values()]
        return ConcatenatedArray(arrays, self.split_indices, self.row_indices)


@dataclass
class Duplicates:
    """Arrays with one entry per image of an `ImageCollection`."""

    exact_originals: np.ndarray  # The best image with equal pixels, which may be the image itself.
    originals: np.ndarray  # The best image among exact duplicates and verified near duplicates.
    components: np.ndarray  # Equal for images that a chain of matching thumbnails connects, verified or not.
    resembles_other_class: np.ndarray  # Whether its thumbnail matches that of an image with another label.


def find_duplicates(
    images: ImageCollection, labels: np.ndarray, order: np.ndarray, is_flat: np.ndarray, open_files: FileOpener | None
) -> Duplicates:
    """Group `images`, which `order` lists from best to worst. Without `open_files`, only exact duplicates count."""
    exact_originals = find_exact_originals(images.read_field("pixel_hash"), order)
    distinct = order[(exact_originals[order] == order) & ~is_flat[order]]
    merged_labels = np.full(len(labels), -1, np.int64)
    np.maximum.at(merged_labels, exact_originals, labels)  # An unlabelled image inherits an exact duplicate's label.
    is_detailed = np.minimum(images.read_field("width"), images.read_field("height"))[distinct] > THUMBNAIL_SIDE
    links = link_similar_images(images.open_field("features"), images.open_field("thumbnail"), distinct, is_detailed)

    linked_pairs = distinct[np.array(links.nonzero())]
    is_labelled_link = merged_labels[linked_pairs].min(axis=0) >= 0
    crosses_classes = is_labelled_link & (merged_labels[linked_pairs[0]] != merged_labels[linked_pairs[1]])
    resembles_other_class = np.isin(exact_originals, linked_pairs[0][crosses_classes])

    components = np.arange(len(labels))
    _, component_indices = connected_components(links)
    _, first_indices = np.unique(component_indices, return_index=True)
    components[distinct] = distinct[first_indices[component_indices]]
    originals = np.arange(len(labels))
    if open_files and links.nnz:
        # If most similar images have different labels, an edit probably changes an unknown label too.
        edits_change_labels = crosses_classes.sum() >= max(2 * MIN_CROSS_CLASS_LINKS, is_labelled_link.sum() / 2)
        is_evaluation = images.is_evaluation[distinct]
        grouper = ComponentGrouper(links, merged_labels[distinct], is_evaluation, not edits_change_labels)
        _verify_components(grouper, images, distinct, open_files)
        originals[distinct] = distinct[grouper.originals]
    return Duplicates(exact_originals, originals[exact_originals], components[exact_originals], resembles_other_class)


def _verify_components(
    grouper: ComponentGrouper, images: ImageCollection, image_indices: np.ndarray, open_files: FileOpener
) -> None:
    """Run `grouper` on every component that has a link. `image_indices` maps its indices to those of `images`."""
    _, component_indices = connected_components(grouper.links)
    members = np.flatnonzero(np.diff(grouper.links.indptr))
    members = members[np.argsort(component_indices[members], kind="stable")]
    components = np.split(members, np.flatnonzero(np.diff(component_indices[members])) + 1)
    split_names = np.array(list(images.splits))[images.split_indices[image_indices]]
    row_indices = images.row_indices[image_indices]

    def group_component(component: np.ndarray) -> None:
        @lru_cache(CACHED_FILE_COUNT)
        def load_file(member: int) -> ImageFile:
            split = str(split_names[member])
            return ImageFile(read_file(split, int(row_indices[member])), images.splits[split].value_range)

        def verify_pair(first: int, second: int, allow_edits: bool) -> bool:
            return (is_edited_duplicate if allow_edits else is_same_image)(load_file(first), load_file(second))

        grouper.group_component(component, verify_pair, progress_bar.update)

    with (
        open_files({name: row_indices[members][split_names[members] == name] for name in images.splits}) as read_file,
        create_progress_bar("Verifying duplicates", total=len(members) - len(components), unit="row") as progress_bar,
        ThreadPoolExecutor(min(MAX_THREADS, joblib.cpu_count())) as executor,
    ):
        list(executor.map(group_component, components))
