"""A logistic regression on an evaluation encoder's features: a target that is cheap enough for every keep fraction."""

import numpy as np
from scipy import linalg, optimize

from benchmarks import image_datasets

COMPONENT_COUNT = 384
PENALTIES = (1000, 300, 100, 30)  # L2 penalties on the summed loss, for features whose mean variance is 1.
MAX_ITERATIONS = 25
BIAS_FEATURE = 5  # The value of an appended constant feature, whose weight is the bias.


class LinearProbe:
    def __init__(self, dataset_name, encoder_name):
        features = image_datasets.load_features(dataset_name, encoder_name)
        mean = features["train"].mean(axis=0)
        centered = features["train"] - mean
        width = centered.shape[1]
        covariance = centered.T @ centered / len(centered)
        variances, axes = linalg.eigh(covariance, subset_by_index=[width - COMPONENT_COUNT, width - 1])
        scale = np.sqrt(variances.mean())
        self.variances = np.append(variances / scale**2, BIAS_FEATURE**2)
        self.features = {
            split: np.pad((values - mean) @ axes / scale, [(0, 0), (0, 1)], constant_values=BIAS_FEATURE)
            for split, values in features.items()
        }
        self.labels = image_datasets.load_labels(dataset_name)
        self.class_count = self.labels["train"].max() + 1

    def fit_weights(self, row_indices, penalty, initial_weights):
        features = self.features["train"][row_indices]
        label_entries = self.labels["train"][row_indices], np.arange(len(row_indices))
        # Dividing by the square root of the expected curvature lets L-BFGS converge in a few iterations.
        curvature = 0.2 * len(row_indices) / self.class_count * self.variances + penalty
        preconditioner = 1 / np.sqrt(curvature).astype(np.float32)

        def to_weights(parameters):
            return parameters.reshape(self.class_count, -1).astype(np.float32) * preconditioner

        def compute_loss_and_gradient(parameters):
            weights = to_weights(parameters)
            logits = weights @ features.T
            logits -= logits.max(axis=0)
            errors = np.exp(logits)
            totals = errors.sum(axis=0)
            errors /= totals
            errors[label_entries] -= 1
            cross_entropy = (np.log(totals) - logits[label_entries]).sum(dtype=float)
            gradient = (errors @ features + penalty * weights) * preconditioner
            return cross_entropy + penalty / 2 * (weights**2).sum(dtype=float), gradient.ravel().astype(float)

        start = (initial_weights / preconditioner).ravel()
        options = {"maxiter": MAX_ITERATIONS, "maxcor": 5, "ftol": 1e-4}
        result = optimize.minimize(compute_loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options)
        return to_weights(result.x)

    def compute_accuracy(self, weights, split):
        return float(((self.features[split] @ weights.T).argmax(axis=1) == self.labels[split]).mean())

    def evaluate_subset(self, row_indices):
        """Fit to `row_indices`, and return the accuracy by split for the penalty with the best validation accuracy."""
        weights = np.zeros((self.class_count, len(self.variances)))
        solutions = []
        for penalty in PENALTIES:
            weights = self.fit_weights(row_indices, penalty, weights)
            solutions.append(weights)
        best_weights = max(solutions, key=lambda weights: self.compute_accuracy(weights, "validation"))
        return {split: self.compute_accuracy(best_weights, split) for split in ("validation", "test")}
