"""Outlier detection by the distance to the nearest neighbors."""

import numpy as np

from hf_coreset.algorithms.features import NormalizedFeatures, map_chunks, normalize_vectors
from hf_coreset.algorithms.neighbors import find_neighbors

NEIGHBOR_COUNT = 5
MIN_OUTLIER_ROW_COUNT = 30  # Outlier detection needs this many distinct images.
MIN_Z_SCORE = 2.5
MIN_DISTANCE = 0.15  # An outlier is at least this far from its neighbors...
MIN_MEDIAN_RATIO = 10  # ...or this many times the median distance.
MAX_OUTLIER_FRACTION = 0.01
MIN_OUTLIER_LIMIT = 5  # The limit on the number of outliers is never lower than this.


def find_outliers(features: NormalizedFeatures) -> np.ndarray:
    """Return a mask of the rows whose nearest neighbors are unusually distant: at most 1% of the rows, or five."""
    axes, _ = features.compute_principal_axes()
    neighbors, _ = find_neighbors(features.project_rows(axes), np.arange(NEIGHBOR_COUNT))

    def compute_distances(indices: np.ndarray) -> np.ndarray:
        """Return mean cosine distances of raw features. Standardizing would spread a tight dataset over the sphere."""
        queries = normalize_vectors(features.read_raw(indices))
        vectors_by_rank = (normalize_vectors(features.read_raw(column)) for column in neighbors[indices].T)
        return 1 - np.mean([np.vecdot(queries, vectors) for vectors in vectors_by_rank], axis=0)

    distances = map_chunks(compute_distances, len(features))
    median = np.median(distances)
    deviation = 1.4826 * np.median(np.abs(distances - median))  # The MAD, scaled to a normal standard deviation.
    threshold = max(median + MIN_Z_SCORE * deviation, min(MIN_DISTANCE, MIN_MEDIAN_RATIO * median), 1e-4)
    max_count = max(MIN_OUTLIER_LIMIT, int(MAX_OUTLIER_FRACTION * len(distances)))
    return distances > max(threshold, np.sort(distances)[-max_count - 1])
