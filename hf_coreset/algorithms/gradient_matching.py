"""`auto_priority`: an order of each class in which every prefix has nearly the gradient of the entire class.

A row's gradient at a linear layer is the outer product of its features and its error. The inner product of two rows'
gradients therefore factors into two small ones, and no gradient is materialized. See docs/selection.md.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from hf_coreset.algorithms.dynamics import Dynamics
from hf_coreset.algorithms.features import NormalizedFeatures
from hf_coreset.algorithms.utility import Utility, estimate_difficulty

MAX_PARTITION_SIZE = 1024  # A larger class is ordered in random partitions, because the cost is quadratic in the size.
CANDIDATE_FRACTION = 0.6
REPRESENTATIVE_ROW_COUNT = 200  # After that many rows of a class, the candidates are halved, so the scores weigh more.
MIN_KEEP_FRACTION = 0.1


def compute_priorities(
    features: NormalizedFeatures,
    strata: np.ndarray,
    columns: Mapping[str, np.ndarray],
    reliability: Mapping[str, float],
    runs: Sequence[Dynamics],
    row_indices: np.ndarray,
    row_count: int,
) -> np.ndarray:
    """Return `row_count` priorities: near 1 for the first row of a class, near 0 for its last, NaN for unlisted rows.

    `features` and `strata` cover only `row_indices`, which must not be empty. After an audit without training,
    `columns` and `runs` are empty.
    """
    priorities = np.full(row_count, np.nan, np.float32)
    rng = np.random.default_rng(0)
    utility = None
    weights = np.ones(len(row_indices))
    ranked_columns = {name: np.nan_to_num(column[row_indices]) for name, column in columns.items()}
    difficulty = estimate_difficulty(ranked_columns, reliability)
    if difficulty:
        uncertainty, confidence = difficulty
        utility = Utility.from_scores(uncertainty, confidence, rng.gumbel(size=row_count)[row_indices])
        # Downweight low confidence, so that label errors that the audit missed do not determine the target gradient.
        weights = np.clip(confidence / max(np.median(confidence), 1e-9), 1e-9, 1)
    probabilities = [column for run in runs for column in run.map_field("probability")]
    predictions = [column for run in runs for column in run.map_field("predicted")]

    shuffled_by_stratum = np.lexsort((rng.random(len(strata)), strata))
    for members in np.split(shuffled_by_stratum, np.flatnonzero(np.diff(strata[shuffled_by_stratum])) + 1):
        partitions = [np.sort(part) for part in np.array_split(members, math.ceil(len(members) / MAX_PARTITION_SIZE))]
        orders = []
        for indices in partitions:
            errors = _sum_errors(probabilities, predictions, row_indices[indices], strata[members[0]])
            products = _compute_gradient_products(features[indices], errors)
            order = order_rows(products, weights[indices], utility and utility[indices], len(partitions))
            orders.append(indices[order])
        quantiles = np.concatenate([(np.arange(len(indices)) + 0.5) / len(indices) for indices in partitions])
        order = np.concatenate(orders)[np.argsort(quantiles, kind="stable")]
        priorities[row_indices[order]] = 1 - (np.arange(len(order)) + 0.5) / len(order)
    return priorities


def order_rows(products: np.ndarray, weights: np.ndarray, utility: Utility | None, partition_count: int) -> np.ndarray:
    """Return a greedy order of one partition's rows.

    Each step adds the candidate that minimizes the angle between the gradient sum of the selected rows and the target,
    which is the sum of all gradients times `weights`. The candidates are the remaining rows of highest `utility`.

    Args:
        products: One Gram matrix for each type of gradient.
        partition_count: The number of partitions of the class.
    """
    row_count = len(weights)
    epsilon = np.finfo(np.float32).tiny
    projections = products @ weights  # Of each gradient onto the target.
    projections /= np.sqrt(np.maximum(projections @ weights, epsilon))[:, None]
    # Adding a row increases these two properties of the selected rows' sum by its `projections` and `norm_increments`.
    projection_sum, squared_norm = np.zeros((2, len(products), 1))
    norm_increments = products.diagonal(axis1=1, axis2=2).copy()
    remaining = np.arange(row_count)
    order = np.empty(row_count, np.int64)
    for step in range(row_count):
        candidates = remaining
        if utility is not None:
            fraction = CANDIDATE_FRACTION / (1 + (step * partition_count / REPRESENTATIVE_ROW_COUNT) ** 2)
            candidate_count = math.ceil(fraction * len(remaining))
            values = utility.compute_values(max(MIN_KEEP_FRACTION, (step + 1) / row_count))[remaining]
            candidates = remaining[np.argpartition(-values, candidate_count - 1)[:candidate_count]]
        squared_norms = squared_norm + norm_increments[:, candidates]
        norms = np.sqrt(np.maximum(squared_norms, epsilon))
        cosines = (projection_sum + projections[:, candidates]) / norms
        best = candidates[cosines.sum(axis=0).argmax()]
        projection_sum += projections[:, best, None]
        squared_norm += norm_increments[:, best, None]
        norm_increments += 2 * products[:, best]
        order[step] = best
        remaining = remaining[remaining != best]
    return order


def _compute_gradient_products(features: np.ndarray, errors: np.ndarray | None) -> np.ndarray:
    """Return the gradients' Gram matrix before training, when a class's rows have equal errors, and with `errors`."""
    similarities = (features @ features.T).astype(np.float64)
    if errors is None:
        return similarities[None]
    return np.stack([similarities, (similarities + 1) * (errors @ errors.T)])  # The 1 accounts for the bias.


def _sum_errors(
    probabilities: list[np.ndarray], predictions: list[np.ndarray], row_indices: np.ndarray, label: int
) -> np.ndarray | None:
    """Return error vectors of shape (rows, classes), summed over the epochs, or None if no epoch was recorded.

    In each epoch, the probability mass that `label` lacks is attributed to the predicted class, if that is another.
    """
    if not probabilities:
        return None
    deficits = np.nan_to_num(1 - np.stack([column[row_indices] for column in probabilities]))
    predicted = np.stack([column[row_indices] for column in predictions])
    classes, class_columns = np.unique(predicted, return_inverse=True)
    excesses = np.zeros((len(row_indices), len(classes)))
    np.add.at(excesses, (np.arange(len(row_indices)), class_columns), deficits * (predicted != label))
    return np.column_stack([-deficits.sum(axis=0), excesses])
