"""Checkpoint keys and Trainer arguments."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from hf_coreset.config import TrainingConfig
from hf_coreset.images.networks import build_network
from hf_coreset.options import RunOptions
from hf_coreset.scoring.defaults import resolve_run_options
from hf_coreset.training.dataset import ArrayDataset
from hf_coreset.training.trainer import add_augmentation, build_trainer
from tests.support import factories
from tests.support.models import make_pixels

VERSION_1_DIRECTORY = factories.ROOT / "tests" / "formats" / "1"


def test_state_dict_keys_match_a_version_1_checkpoint():
    options = resolve_run_options(RunOptions(model=str(VERSION_1_DIRECTORY / "model"))).options
    config = TrainingConfig.from_options(options)
    body = add_augmentation(build_network(config.network, 3, 0), config.network)
    dataset = ArrayDataset(make_pixels().numpy(), np.arange(20), np.arange(20) % 3)
    stored = load_file(next((VERSION_1_DIRECTORY / "interrupted").rglob("model.safetensors")))
    assert set(build_trainer(body, dataset, config, 0, Path("out")).model.state_dict()) == set(stored)


@pytest.mark.parametrize("has_cuda", [False, True])
def test_only_cuda_uses_non_blocking_transfers(has_cuda, monkeypatch):
    class ArgumentsCaptured(Exception):
        pass

    def capture_arguments(**settings):
        raise ArgumentsCaptured(settings["accelerator_config"]["non_blocking"], settings["dataloader_pin_memory"])

    config = TrainingConfig.from_options(RunOptions(probe=True, epochs=1))
    # A Mac has an accelerator, but not CUDA.
    monkeypatch.setattr("hf_coreset.training.trainer.should_use_cpu", lambda config: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    monkeypatch.setattr("hf_coreset.training.trainer.TrainingArguments", capture_arguments)
    with pytest.raises(ArgumentsCaptured) as raised:
        build_trainer(nn.Identity(), None, config, 0, Path("out"))
    assert raised.value.args == (has_cuda, has_cuda)
