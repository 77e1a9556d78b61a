"""Losses and per-row statistics of a model's output, computed on its device.

The shape of the labels selects the loss. One class per row means softmax cross-entropy. One multi-hot vector per row
means a sigmoid per class, with binary cross-entropy summed over the classes.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hf_coreset.errors import CoresetError

DENSE_TASK_REASON = (
    "A task with one prediction per token or pixel, such as language modeling, token classification or "
    "segmentation, cannot be scored: scores need one classification per row."
)


def extract_logits(output: Any) -> Tensor:
    """Return the `(rows, classes)` logits in a model's `output`, which is a tensor, a mapping or a sequence."""
    if isinstance(output, Mapping):
        output = output.get("logits")
    elif isinstance(output, tuple | list):  # The logits follow the loss, if there is one.
        output = next((value for value in output if isinstance(value, Tensor) and value.ndim > 1), None)
    if not isinstance(output, Tensor):
        problem = "none. Return them under the key 'logits'."
    elif output.ndim > 2:
        problem = f"shape {tuple(output.shape)}. {DENSE_TASK_REASON}"
    elif output.ndim < 2 or output.shape[1] < 2:
        problem = (
            f"shape {tuple(output.shape)}. One output per row, as in regression, cannot be scored. "
            "For binary classification, use num_labels=2."
        )
    else:
        return output
    raise CoresetError(f"Expected logits of shape (rows, classes) with at least two classes, found {problem}")


def explain_unsupported_labels(labels: Tensor) -> str:
    """Return a sentence that names the task of `labels`, for which `is_classification` is false."""
    if labels.ndim > 2 or (labels.ndim == 2 and not labels.is_floating_point()):
        return DENSE_TASK_REASON
    return "Regression targets and soft labels cannot be scored."


def is_multi_label(labels: Tensor) -> bool:
    return labels.ndim == 2 and labels.shape[1] > 1


def is_classification(labels: Tensor) -> bool:
    """Return whether `labels` are integer classes or multi-hot vectors. This synchronizes with the device."""
    if is_multi_label(labels):
        return bool(((labels == 0) | (labels == 1)).all())
    return not labels.is_floating_point() and labels.ndim > 0 and labels.numel() == len(labels)


def compute_mean_loss(logits: Tensor, labels: Tensor) -> Tensor:
    if is_multi_label(labels):
        return functional.binary_cross_entropy_with_logits(logits, labels.float(), reduction="sum") / len(labels)
    return functional.cross_entropy(logits, labels)


def reduce_logits(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Return the probability of each row's label, its logit margin, and the class with the highest logit."""
    logits = logits.detach().float()  # bfloat16 has only four values between 0.99 and 1.
    if is_multi_label(labels):
        margin = torch.where(labels.bool(), logits, -logits).amin(1)  # The class with the largest error decides.
        probability = margin.sigmoid()
    else:
        label_index = labels.clamp(min=0)[:, None]
        margin = logits.gather(1, label_index)[:, 0] - logits.scatter(1, label_index, -torch.inf).amax(1)
        probability = logits.softmax(1).gather(1, label_index)[:, 0]
    return {"probability": probability, "margin": margin, "predicted": logits.argmax(1)}


def compute_error_vectors(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the gradient of the loss at `logits`: `softmax - one_hot` or `sigmoid - multi_hot`. Its norm is EL2N.

    Neither is computed by subtraction, because `p - 1` rounds to 0 for a confident row.
    """
    logits = logits.detach().to(torch.promote_types(logits.dtype, torch.float32))
    if is_multi_label(labels):
        return torch.where(labels.bool(), -(-logits).sigmoid(), logits.sigmoid())
    label_index = labels.clamp(min=0)[:, None]
    errors = logits.softmax(1).scatter_(1, label_index, 0)
    return errors.scatter_(1, label_index, -errors.sum(1, keepdim=True))
