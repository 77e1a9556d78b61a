"""Group the candidate pairs into verified duplicates.

Each group is a star graph around its best image, the original, so that a video's frames do not chain into one group.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from hf_coreset.algorithms.duplicate_search import compute_spectra, propose_duplicates, whiten_features
from hf_coreset.algorithms.features import NormalizedFeatures, map_chunks
from hf_coreset.algorithms.thumbnail_matching import ThumbnailMatcher

MAX_CANDIDATES = 4  # Per image and category: the evaluation splits, the same class, and other classes.
MAX_FAILED_VERIFICATIONS = 1000  # Per component. After that, each image gets one candidate per category.
MIN_MISMATCH = 1e-9  # A sparse matrix cannot store a link of weight 0.
# Takes two indices, and whether a mirror, rotation, crop or color edit is allowed between their images.
Verifier = Callable[[int, int, bool], bool]


def find_exact_originals(hashes: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Return, for each row, the first row in `order` that has an equal entry in `hashes`."""
    _, first_indices, group_indices = np.unique(hashes[order], return_index=True, return_inverse=True)
    originals = np.empty(len(order), np.int64)
    originals[order] = order[first_indices[group_indices]]
    return originals


def link_similar_images(
    features: Any, thumbnails: Any, row_indices: np.ndarray, is_detailed: np.ndarray
) -> sparse.csr_array:
    """Return the symmetric graph of matching thumbnails, indexed like `row_indices` and weighted by mismatch.

    Many duplicates of one image fill each other's neighbor lists, and can form separate components. The search is
    therefore repeated on the first image of every component, until no more components merge.
    """
    links = sparse.csr_array((len(row_indices), len(row_indices)), dtype=np.float32)
    if len(row_indices) < 2:
        return links
    spectra = map_chunks(lambda indices: compute_spectra(thumbnails[row_indices[indices]]), len(row_indices))
    descriptors = [whiten_features(NormalizedFeatures(features, row_indices)), spectra]
    matcher = ThumbnailMatcher(thumbnails, row_indices, is_detailed, propose_duplicates(descriptors))
    pairs, mismatches = matcher.filter_pairs(matcher.proposals.pairs)
    while len(pairs):
        new_links = sparse.csr_array((np.maximum(mismatches, MIN_MISMATCH), pairs.T), links.shape)
        links = links + new_links + new_links.T
        _, first_indices, sizes = np.unique(connected_components(links)[1], return_index=True, return_counts=True)
        roots = first_indices[sizes > 1]
        proposals = propose_duplicates([vectors[roots] for vectors in descriptors])
        pairs, mismatches = matcher.filter_pairs(roots[proposals.pairs])
    return links


class ComponentGrouper:
    """Groups the connected components of `links`, whose indices are in order of preference, evaluation rows first.

    Args:
        labels: Each image's label, or -1 if it is unlabelled. No edit is allowed between different labels.
        allow_unlabelled_edits: Whether an unlabelled image can be an edited duplicate of a labelled one.
    """

    def __init__(
        self, links: sparse.csr_array, labels: np.ndarray, is_evaluation: np.ndarray, allow_unlabelled_edits: bool
    ) -> None:
        self.links = links
        self.labels = labels.copy()  # An unlabelled original inherits the label of its first labelled duplicate.
        self.is_evaluation = is_evaluation
        self.allow_unlabelled_edits = allow_unlabelled_edits
        self.originals = np.arange(len(labels))

    def group_component(self, members: np.ndarray, verify: Verifier, on_progress: Callable[[], object]) -> None:
        """Set `originals` for the sorted `members` of one component. Components may be grouped concurrently."""
        largest_original = int(members[0])
        group_sizes = Counter([largest_original])
        failure_count = 0
        for index in members[1:].tolist():
            max_count = MAX_CANDIDATES if failure_count < MAX_FAILED_VERIFICATIONS else 1
            # In a dense cluster of duplicates, all links of an image can lead to later images, so add two fallbacks.
            candidates = self._list_candidates(index, [int(members[0]), largest_original], max_count)
            self._join_group(index, candidates, members, verify)
            original = int(self.originals[index])
            failure_count += len(candidates) if original == index else 0
            group_sizes[original] += 1
            largest_original = max(largest_original, original, key=group_sizes.__getitem__)
            on_progress()

    def _list_candidates(self, index: int, fallbacks: list[int], max_count: int) -> list[int]:
        """Return preceding images that stay in the dataset, ordered by category and then by mismatch."""
        start, stop = self.links.indptr[index : index + 2]
        neighbors = self.links.indices[start:stop][np.argsort(self.links.data[start:stop], kind="stable")]
        neighbors = np.append(neighbors[neighbors < index], fallbacks)
        is_leak = self.is_evaluation[neighbors] & ~self.is_evaluation[index]
        candidates = np.array(list(dict.fromkeys(np.where(is_leak, neighbors, self.originals[neighbors]).tolist())))
        categories = np.where(self.is_evaluation[candidates], 0, 1 + (self.labels[candidates] != self.labels[index]))
        return np.concatenate([candidates[categories == category][:max_count] for category in range(3)]).tolist()

    def _join_group(self, index: int, candidates: list[int], members: np.ndarray, verify: Verifier) -> None:
        for candidate in candidates:
            original = self.originals[index]
            # A leak is also verified against other evaluation rows, so that each leaked one is identified.
            is_leak = self.is_evaluation[candidate] and not self.is_evaluation[index]
            if original != index and (not is_leak or self.originals[candidate] == original):
                continue
            labels = self.labels[[candidate, index]]
            allow_edits = bool(labels[0] == labels[1] or (self.allow_unlabelled_edits and labels.min() < 0))
            if not verify(candidate, index, allow_edits):
                continue
            if original == index:
                self.originals[index] = self.originals[candidate]
            else:  # Merge the candidate's group into that of `index`.
                merged_members = members[self.originals[members] == self.originals[candidate]]
                self.originals[merged_members] = original
            if self.labels[candidate] < 0:
                self.labels[candidate] = self.labels[index]
