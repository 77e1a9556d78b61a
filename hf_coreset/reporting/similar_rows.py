"""Find the kept rows of a dropped row's class that are most similar to it, by the cosine of their stored features."""

import numpy as np

from hf_coreset.algorithms.features import NormalizedFeatures, map_chunks
from hf_coreset.runs.state import RunState

SIMILAR_ROW_COUNT = 4


class SimilarRowFinder:
    def __init__(self, run: RunState) -> None:
        stored = run.dataset.load_features(run.split)
        self.readable_rows = stored.readable_indices if stored else np.empty(0, np.int64)
        self.features = None
        if stored and len(self.readable_rows):
            self.features = NormalizedFeatures(stored.open_array("features"), self.readable_rows)

    def find_similar_rows(
        self, rows: np.ndarray, candidate_mask: np.ndarray, strata: np.ndarray
    ) -> dict[int, list[int]]:
        """Return, for each of `rows` that has features, the nearest rows of its stratum in `candidate_mask`."""
        rows = rows[np.isin(rows, self.readable_rows)]
        candidates = self.readable_rows[candidate_mask[self.readable_rows]]
        candidate_strata = strata[candidates]
        similar_rows: dict[int, list[int]] = {}
        for stratum in np.unique(strata[rows]):
            class_candidates = candidates[candidate_strata == stratum]
            similar_rows |= self._scan_candidates(rows[strata[rows] == stratum], class_candidates)
        return similar_rows

    def _scan_candidates(self, rows: np.ndarray, candidates: np.ndarray) -> dict[int, list[int]]:
        features = self.features
        if features is None or not len(rows) or not len(candidates):
            return {}
        queries = features[np.searchsorted(self.readable_rows, rows)]
        positions = np.searchsorted(self.readable_rows, candidates)
        similarities = map_chunks(lambda indices: features[positions[indices]] @ queries.T, len(candidates))
        nearest = np.argsort(-similarities.T)[:, :SIMILAR_ROW_COUNT]
        return dict(zip(rows.tolist(), candidates[nearest].tolist(), strict=True))
