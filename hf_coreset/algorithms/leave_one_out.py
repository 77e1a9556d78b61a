"""Class probabilities for each row, from a linear model that was fitted without that row.

Ridge regression on frozen features gives leave-one-out predictions in closed form. A mixture model calibrates them: it
treats each label as either correct or, at a noise rate that is fitted to the dataset, random. See docs/audit.md.
"""

import numpy as np
from scipy import optimize, sparse, special

from hf_coreset.algorithms.features import NormalizedFeatures
from hf_coreset.algorithms.probes import split_rows

RIDGE_PENALTY = 2.0
MAX_CALIBRATION_VALUE_COUNT = 2**22  # Rows times classes on which the temperature and the noise rate are fitted.
MIN_NOISE_RATE = 0.002  # So that a single label error among thousands of correct labels is still detected.
CONFUSION_FACTOR = 6  # Annotation errors are not uniform: they fall on similar classes, where the model is least sure.
CHANCE_SEPARATION = 1.5
CONFIDENT_LOG_ODDS = 6
PRIOR_CORRECT_COUNT = 20  # Pseudo-counts of correct labels, which regularize the noise rate of a small dataset.


class RidgeClassifier:
    """Weighted ridge regression from `features` to one-hot `labels`."""

    def __init__(self, features: NormalizedFeatures, labels: np.ndarray, weights: np.ndarray) -> None:
        self.features = features
        self.labels = labels
        self.weights = weights
        class_count = labels.max() + 1
        self.chunks = split_rows(np.arange(len(labels)), max(class_count, features.dimension))
        gram = RIDGE_PENALTY * np.eye(features.dimension)
        class_sums = np.zeros((class_count, features.dimension))
        for indices in self.chunks:
            inputs = features[indices]
            gram += (inputs.T * weights[indices]) @ inputs
            entries = (weights[indices], (labels[indices], np.arange(len(indices))))
            class_sums += sparse.csr_array(entries, (class_count, len(indices))) @ inputs
        inverse_gram = np.linalg.inv(gram)
        self.inverse_gram = inverse_gram.astype(np.float32)
        self.coefficients = (inverse_gram @ class_sums.T).astype(np.float32)

    def predict_leave_one_out(self, indices: np.ndarray) -> np.ndarray:
        """Return what a fit without each row predicts for it: (prediction - leverage * target) / (1 - leverage)."""
        inputs = self.features[indices]
        leverage = ((inputs @ self.inverse_gram) * inputs).sum(axis=1) * self.weights[indices]
        predictions = inputs @ self.coefficients
        predictions[np.arange(len(indices)), self.labels[indices]] -= leverage
        return predictions / (1 - leverage[:, None])


class LeaveOneOutClassifier:
    """A calibrated `RidgeClassifier` that tolerates label errors. Rows outside `fit_mask` do not influence it.

    Attributes:
        label_log_odds: For each row, the log odds that its label is correct.
        predicted_labels: For each row, the class with the highest logit.
    """

    def __init__(self, features: NormalizedFeatures, labels: np.ndarray, fit_mask: np.ndarray) -> None:
        self.labels = labels
        self.class_sizes = np.bincount(labels[fit_mask], minlength=labels.max() + 1)
        self.prior = (self.class_sizes + 1) / (self.class_sizes + 1).sum()
        self.log_prior = np.log(self.prior).astype(np.float32)
        sample_size = min(20_000, MAX_CALIBRATION_VALUE_COUNT // len(self.prior))
        sample = np.random.default_rng(0).permutation(np.flatnonzero(fit_mask))[:sample_size]
        class_weights = (self.class_sizes.mean() / np.maximum(self.class_sizes, 1)) ** 0.5
        weights = fit_mask * class_weights[labels]
        for _ in range(2):  # The second fit nearly ignores the label errors that the first one detected.
            self.ridge = RidgeClassifier(features, labels, weights.astype(np.float32))
            predictions = self.ridge.predict_leave_one_out(sample)
            self.scale, self.prior_weight, noise_rate = _fit_noise_model(predictions, labels[sample], self.log_prior)
            self.label_log_odds, self.predicted_labels = self._evaluate_labels(noise_rate)
            weights = weights * np.maximum(special.expit(self.label_log_odds), 0.05)

    def predict_logits(self, indices: np.ndarray) -> np.ndarray:
        return self.scale * self.ridge.predict_leave_one_out(indices) + self.prior_weight * self.log_prior

    def _evaluate_labels(self, noise_rate: float) -> tuple[np.ndarray, np.ndarray]:
        log_odds = np.empty(len(self.labels))
        predicted = np.empty(len(self.labels), np.int32)
        for indices in self.ridge.chunks:
            labels = self.labels[indices]
            logits = self.predict_logits(indices)
            predicted[indices] = logits.argmax(axis=1)
            label_cells = (np.arange(len(indices)), labels)
            label_logits = logits[label_cells]
            logits[label_cells] = -np.inf
            prior_odds = (1 - noise_rate) / (CONFUSION_FACTOR * noise_rate * self.prior[labels])
            log_odds[indices] = label_logits - special.logsumexp(logits, axis=1) + np.log(prior_odds)
        return log_odds, predicted


def _fit_noise_model(predictions: np.ndarray, labels: np.ndarray, log_prior: np.ndarray) -> tuple[float, float, float]:
    """Return the most likely logit scale, prior weight and noise rate of (1 - rate) * softmax + rate * prior."""
    label_cells = (np.arange(len(labels)), labels)

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        scale = np.exp(parameters[0])
        noise_rate = special.expit(parameters[2])
        probabilities = special.softmax(np.float32(scale) * predictions + np.float32(parameters[1]) * log_prior, axis=1)
        clean_likelihood = (1 - noise_rate) * probabilities[label_cells].astype(float)
        likelihood = clean_likelihood + noise_rate * np.exp(log_prior[labels])
        clean_posterior = clean_likelihood / likelihood
        gradient = [
            scale * clean_posterior @ (predictions[label_cells] - (probabilities * predictions).sum(axis=1)),
            clean_posterior @ (log_prior[labels] - probabilities @ log_prior),
            (1 - clean_posterior - noise_rate).sum() - PRIOR_CORRECT_COUNT * noise_rate,
        ]
        log_posterior = np.log(likelihood).sum() + PRIOR_CORRECT_COUNT * np.log1p(-noise_rate)
        return -log_posterior / len(labels), -np.array(gradient) / len(labels)

    bounds = [(min(np.log(_estimate_min_scale(predictions)), 4), 5), (0, 1), (-9, 1)]
    optimum = optimize.minimize(compute_loss_and_gradient, [2.5, 0.5, -3], jac=True, bounds=bounds, tol=1e-6).x
    return float(np.exp(optimum[0])), float(optimum[1]), max(float(special.expit(optimum[2])), MIN_NOISE_RATE)


def _estimate_min_scale(predictions: np.ndarray) -> float:
    """Return a lower bound on the logit scale, without using the labels.

    If all `predictions` have equal margins, label noise and a low scale explain the labels equally well. The size of
    the top-two margin relative to its variance distinguishes them.
    """
    second_best, best = np.partition(predictions, -2, axis=1)[:, -2:].T
    margins = best - second_best
    separation = np.median(margins) ** 2 / (margins.var() + 1e-6)
    return max(float(min(3 * (separation - CHANCE_SEPARATION), CONFIDENT_LOG_ODDS) / (np.median(margins) + 1e-6)), 0.1)
