"""The `auto_priority` column, as both the commands and the callback compute it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hf_coreset.algorithms.dynamics import Dynamics
from hf_coreset.algorithms.features import NormalizedFeatures
from hf_coreset.algorithms.flags import DROPPED_FIRST
from hf_coreset.algorithms.gradient_matching import compute_priorities


def compute_priority_column(
    features: Any,
    strata: np.ndarray,
    flags: np.ndarray,
    scores: Mapping[str, np.ndarray],
    reliability: Mapping[str, float],
    trainings: Sequence[Dynamics],
) -> np.ndarray:
    """Return each row's priority: 0 if it is flagged, and NaN if it has a negative stratum or none of the `scores`.

    All arguments are indexed by row. After an audit without training, `scores` and `trainings` are empty.
    """
    is_usable = strata >= 0
    if scores:
        is_usable &= np.any([np.isfinite(values) for values in scores.values()], axis=0)
    ranked_rows = np.flatnonzero(is_usable & ~np.isin(flags, DROPPED_FIRST))
    priorities = np.where(is_usable, 0, np.nan).astype(np.float32)
    if len(ranked_rows):
        normalized = NormalizedFeatures(features, ranked_rows)
        ranked_strata = strata[ranked_rows]
        values = compute_priorities(normalized, ranked_strata, scores, reliability, trainings, ranked_rows, len(strata))
        priorities[ranked_rows] = values[ranked_rows]
    return priorities
