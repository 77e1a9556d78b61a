"""L2-regularized logistic regression on standardized features, fitted to convergence with preconditioned L-BFGS."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import optimize, special

PENALTY_PER_FEATURE = 0.1  # The L2 penalty on the summed loss, divided by the number of features.
INTERCEPT_PENALTY = 0.01  # Keeps the intercept of a class without rows finite.
DEVIATION_EPSILON = 1e-3  # Added to each standard deviation, so that a constant feature stays zero.
CURVATURE_PER_ROW = 0.2  # The assumed second derivative of the loss by a class's logit, for each row of that class.
LOSS_TOLERANCE = 1e-7  # The fit ends when an iteration lowers the loss by less than this fraction.
MAX_ITERATIONS = 1000
CHUNK_VALUE_COUNT = 2**22
MAX_CACHED_VALUE_COUNT = 2**29  # Beyond 2 GiB of float32, each iteration reads the features again.

type TargetReader = Callable[[np.ndarray], np.ndarray]  # From row indices to an array of shape (rows, classes).


@dataclass(frozen=True, eq=False)
class LinearProbe:
    mean: np.ndarray
    scale: np.ndarray
    weights: np.ndarray  # Of shape (features + 1, classes). The last row is the intercept.
    iteration_count: int

    def compute_logits(self, features: np.ndarray) -> np.ndarray:
        return _standardize_features(features, self.mean, self.scale) @ self.weights


class DesignMatrix:
    """`features[row_indices]`, standardized and with a column of ones. `features` may be larger than RAM."""

    def __init__(self, features: Any, row_indices: np.ndarray, class_count: int) -> None:
        self.features = features
        self.feature_count = features[row_indices[:1]].shape[1]
        self.chunks = split_rows(row_indices, max(class_count, self.feature_count))
        sums: Any = sum(features[rows].sum(axis=0, dtype=np.float64) for rows in self.chunks)
        self.mean = sums / len(row_indices)
        squares: Any = sum(np.square(features[rows] - self.mean).sum(axis=0) for rows in self.chunks)
        self.scale = np.sqrt(squares / len(row_indices)) + DEVIATION_EPSILON
        is_cached = len(row_indices) * self.feature_count <= MAX_CACHED_VALUE_COUNT
        self._cached_chunks = list(self._read_chunks()) if is_cached else None

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter(self._cached_chunks or self._read_chunks())

    def _read_chunks(self) -> Iterator[np.ndarray]:
        return (_standardize_features(self.features[rows], self.mean, self.scale) for rows in self.chunks)


def fit_probe(
    features: Any,
    row_indices: np.ndarray,
    read_targets: TargetReader,
    is_multi_label: bool = False,
    on_iteration: Callable[[], Any] = lambda: None,
) -> LinearProbe:
    """Minimize the summed cross-entropy on `features[row_indices]` plus half the penalty times the squared weights.

    The targets are probability vectors for a softmax or, if `is_multi_label`, multi-hot vectors for one sigmoid per
    class. The loss is linear in them, so they are read once, and only a chunk of them is in memory at a time.
    """
    class_count = read_targets(row_indices[:1]).shape[1]
    design = DesignMatrix(features, row_indices, class_count)
    width = design.feature_count + 1
    gram = np.zeros((width, width))
    target_sums = np.zeros((width, class_count))
    for rows, inputs in zip(design.chunks, design, strict=True):
        gram += inputs.T @ inputs
        target_sums += inputs.T @ read_targets(rows)
    penalties = np.full((width, 1), PENALTY_PER_FEATURE * design.feature_count)
    penalties[-1] = INTERCEPT_PENALTY

    # The parameters are weights along the principal axes, scaled to about unit curvature.
    axes = np.eye(width)
    variances, axes[:-1, :-1] = np.linalg.eigh(gram[:-1, :-1] / len(row_indices))
    class_sizes = np.minimum(target_sums[-1], len(row_indices) - target_sums[-1]).clip(min=1)
    curvatures = CURVATURE_PER_ROW * np.outer(np.append(variances.clip(min=0), 1), class_sizes) + penalties
    step_scales = curvatures**-0.5
    initial_weights = np.zeros((width, class_count))
    frequencies = (target_sums[-1] + 0.5) / (len(row_indices) + 1)
    initial_weights[-1] = special.logit(frequencies) if is_multi_label else np.log(frequencies * class_count)
    apply_link = _apply_sigmoid if is_multi_label else _apply_softmax

    def to_weights(parameters: np.ndarray) -> np.ndarray:
        return (initial_weights + axes @ (parameters.reshape(width, class_count) * step_scales)).astype(np.float32)

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        weights = to_weights(parameters)
        loss = (weights * (penalties / 2 * weights - target_sums)).sum()
        gradient = penalties * weights - target_sums
        for inputs in design:
            log_partition, probabilities = apply_link(inputs @ weights)
            loss += log_partition
            gradient += inputs.T @ probabilities
        return float(loss), (axes.T @ gradient * step_scales).ravel()

    result = optimize.minimize(
        compute_loss_and_gradient,
        np.zeros(width * class_count),
        jac=True,
        method="L-BFGS-B",
        callback=lambda _: on_iteration(),
        options={"maxiter": MAX_ITERATIONS, "maxcor": 5, "ftol": LOSS_TOLERANCE},
    )
    return LinearProbe(design.mean, design.scale, to_weights(result.x), int(result.nit))


def split_rows(row_indices: np.ndarray, width: int) -> list[np.ndarray]:
    """Split `row_indices` into chunks of at most `CHUNK_VALUE_COUNT` values, for rows of `width` values."""
    chunk_size = max(1, CHUNK_VALUE_COUNT // width)
    return np.split(row_indices, range(chunk_size, len(row_indices), chunk_size))


def _standardize_features(features: np.ndarray, mean: np.ndarray, scale: np.ndarray) -> np.ndarray:
    inputs = np.ones((len(features), len(mean) + 1), np.float32)
    inputs[:, :-1] = (features - mean.astype(np.float32)) / scale.astype(np.float32)
    return inputs


def _apply_softmax(logits: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the sum of the rows' log-sum-exp, and the probabilities. One exponential serves both."""
    maxima = logits.max(axis=1, keepdims=True)
    exponentials = np.exp(logits - maxima)
    totals = exponentials.sum(axis=1, keepdims=True)
    return float(maxima.sum(dtype=np.float64) + np.log(totals).sum(dtype=np.float64)), exponentials / totals


def _apply_sigmoid(logits: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the summed softplus of `logits`, and the probabilities."""
    softplus = np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits)))
    return float(softplus.sum(dtype=np.float64)), np.exp(logits - softplus)
