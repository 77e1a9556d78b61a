"""Device selection and process group initialization. Importing this module imports torch."""

import os

import torch
from accelerate import PartialState

from hf_coreset.config import TrainingConfig
from hf_coreset.options import MachineOptions


def start_processes(options: MachineOptions | TrainingConfig) -> PartialState:
    """Select the device, and join the process group if `accelerate launch` or `torchrun` started this process."""
    return PartialState(cpu=should_use_cpu(options))


def should_use_cpu(options: MachineOptions | TrainingConfig) -> bool:
    is_requested = options.use_cpu or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
    return is_requested or not torch.accelerator.is_available()
