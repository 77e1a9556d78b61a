"""The linear probe: one linear layer on the standardized features of a frozen backbone."""

import numpy as np
import torch
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

from hf_coreset.config import PROBE_LEARNING_RATE
from hf_coreset.errors import CoresetError
from hf_coreset.options import CompareOptions, RunOptions, TrainingOptions
from hf_coreset.training.dataset import InputArray

ROWS_PER_CHUNK = 4096


class Standardization(nn.Module):
    def __init__(self, mean: np.ndarray, variance: np.ndarray) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.tensor(mean, dtype=torch.float32))  # Both buffer names are checkpoint keys.
        self.deviation = nn.Buffer(torch.tensor(np.sqrt(variance) + 1e-3, dtype=torch.float32))

    def forward(self, features: Tensor) -> Tensor:
        return (features.float() - self.mean) / self.deviation


def build_probe(features: InputArray, row_indices: np.ndarray, class_count: int, seed: int) -> nn.Module:
    """Build a probe that standardizes its input by the mean and standard deviation of `features[row_indices]`."""
    scaler = StandardScaler()
    for start in range(0, len(row_indices), ROWS_PER_CHUNK):
        scaler.partial_fit(features[row_indices[start : start + ROWS_PER_CHUNK]].astype(np.float32))
    torch.manual_seed(seed)
    return nn.Sequential(Standardization(scaler.mean_, scaler.var_), nn.Linear(len(scaler.mean_), class_count))


def apply_probe_defaults[T: TrainingOptions](options: T) -> T:
    """Return `options` with the defaults of a linear probe, which differ from those of fine-tuning."""
    defaults = {"bf16": bool(options.bf16), "learning_rate": options.learning_rate or PROBE_LEARNING_RATE}
    return options.model_copy(update=defaults)


def check_probe_options(options: RunOptions | CompareOptions) -> None:
    if options.probe and options.from_scratch:
        raise CoresetError("--probe uses a pretrained model's features, so it cannot be combined with --from-scratch.")
