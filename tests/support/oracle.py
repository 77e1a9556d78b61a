"""Direct, unoptimized reference implementations of the scores. They do not import hf_coreset."""

import copy
import math
import statistics
from itertools import pairwise

import numpy as np
import torch
import transformers


def compute_row_scores(probabilities, margins, window, epoch_count=None):
    """Return the history scores of one row from its per-epoch `probabilities` and `margins`."""
    probabilities = [float(probability) for probability in probabilities]
    windows = [probabilities[start : start + window] for start in range(len(probabilities) - window + 1)]
    windows = windows or [probabilities]
    is_correct = [margin > 0 for margin in margins]
    flip_count = sum(before and not after for before, after in pairwise(is_correct))
    return {
        "du": statistics.fmean(statistics.stdev(values) for values in windows[:-1] or windows),
        "dual": statistics.fmean((1 - statistics.fmean(values)) * statistics.stdev(values) for values in windows),
        "confidence": statistics.fmean(probabilities),
        "variability": statistics.pstdev(probabilities),
        "aum": statistics.fmean(margins),
        "forgetting": flip_count if any(is_correct) else epoch_count or len(probabilities),
    }


def compute_probability_and_margin(logits, label):
    """Return the probability and the margin of one row, whose `label` is a class index or a multi-hot list."""
    if isinstance(label, list):
        outputs = zip(logits.sigmoid().tolist(), label, strict=True)
        probability = min(output if is_positive else 1 - output for output, is_positive in outputs)
        return probability, math.log(probability / (1 - probability))
    other_logits = logits[:label].tolist() + logits[label + 1 :].tolist()
    return logits.softmax(0)[label].item(), logits[label].item() - max(other_logits)


def compute_el2n_and_grand(model, rows, labels):
    """Run one float64 backward pass per row. `rows` are keyword arguments, `labels` class indices or multi-hot."""
    model = copy.deepcopy(model).double().eval()
    vars(model).pop("forward", None)  # Remove accelerate's autocast wrapper.
    el2n = []
    grand = []
    for row, label in zip(rows, labels, strict=True):
        model.train().eval().zero_grad()  # Switching to training mode clears what some models cache in eval mode.
        inputs = {
            name: value.double() if torch.is_tensor(value) and value.is_floating_point() else value
            for name, value in row.items()
        }
        output = model(**inputs)
        logits = output if torch.is_tensor(output) else output["logits"]
        label = torch.as_tensor(label, device=logits.device)
        if label.ndim:
            torch.nn.functional.binary_cross_entropy_with_logits(logits[0], label.double(), reduction="sum").backward()
            error = logits[0].detach().sigmoid() - label.double()
        else:
            torch.nn.functional.cross_entropy(logits[0], label).backward()
            error = logits[0].detach().softmax(0)
            error[label] -= 1
        el2n.append(error.norm().item())
        gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
        grand.append(sum(gradient.square().sum().item() for gradient in gradients) ** 0.5)
    return np.array(el2n), np.array(grand)


def _compute_fingerprint(values):
    values = torch.as_tensor(values).flatten()
    return tuple(values[values != 0][:12].tolist())  # Zeros are padding.


class ReferenceRecorder(transformers.TrainerCallback):
    """Identifies each row in the training forward by its content, and copies the weights after each epoch."""

    def __init__(self, model, inputs, labels, key="pixel_values"):
        self.inputs = inputs
        self.labels = [torch.as_tensor(label).tolist() for label in labels]
        self.key = key
        self.rows_by_fingerprint = {_compute_fingerprint(values): row for row, values in enumerate(inputs)}
        self.logits = []  # For each epoch, a dict from row index to logits.
        self.current_logits = {}
        self.weights = [copy.deepcopy(model.state_dict())]
        model.register_forward_hook(self.record_forward, with_kwargs=True)

    def record_forward(self, module, args, kwargs, output):
        if module.training and torch.is_grad_enabled():
            for values, logits in zip(args[0] if args else kwargs[self.key], output["logits"], strict=True):
                row = self.rows_by_fingerprint[_compute_fingerprint(values)]
                self.current_logits.setdefault(row, logits.detach().double())

    def on_train_begin(self, args, state, control, **kwargs):
        self.logits = []
        self.current_logits = {}
        self.weights = self.weights[:1]

    def on_epoch_end(self, args, state, control, model, **kwargs):
        if float(state.epoch).is_integer():
            self.logits.append(self.current_logits)
            self.weights.append(copy.deepcopy(model.state_dict()))
        self.current_logits = {}

    def compute_history_scores(self, window):
        row_scores = []
        for row, label in enumerate(self.labels):
            records = [compute_probability_and_margin(logits[row], label) for logits in self.logits if row in logits]
            probabilities, margins = zip(*records, strict=True)
            row_scores.append(compute_row_scores(probabilities, margins, window, len(self.logits)))
        return {name: np.array([scores[name] for scores in row_scores]) for name in row_scores[0]}

    def compute_snapshot_scores(self, model, *epochs):
        """Load the weights after each of `epochs` into `model`, and return its geometric mean EL2N and GraNd."""
        rows = [{self.key: torch.as_tensor(values)[None]} for values in self.inputs]
        snapshots = []
        for epoch in epochs:
            model.load_state_dict(self.weights[epoch])
            snapshots.append(compute_el2n_and_grand(model, rows, self.labels))
        el2n, grand = np.exp(np.log(snapshots).mean(axis=0))
        return {"el2n": el2n, "grand": grand}


def assert_scores(scored, expected):
    for name, values in expected.items():
        np.testing.assert_allclose(np.array(list(scored[name]), float), values, rtol=2e-4, atol=2e-6, err_msg=name)
