"""The linear probe."""

from pathlib import Path

import numpy as np
import torch

from hf_coreset.config import TrainingConfig
from hf_coreset.options import RunOptions
from hf_coreset.training.dataset import ArrayDataset
from hf_coreset.training.probe import build_probe
from hf_coreset.training.trainer import build_trainer, predict_logits


def train_probe(features, row_indices, labels):
    config = TrainingConfig.from_options(RunOptions(probe=True, epochs=40, batch_size=8))
    dataset = ArrayDataset(features, row_indices, labels)
    trainer = build_trainer(build_probe(features, row_indices, 3, 0), dataset, config, 0, Path("out"))
    trainer.train()
    return trainer, dataset


def test_probe_learns_from_features_of_any_scale():
    classes = np.arange(120) % 3
    row_indices = np.arange(20, 120)
    features = np.tile(np.eye(3)[classes], 8) * np.geomspace(0.1, 1000, 24) + 20
    trainer, dataset = train_probe(features.astype(np.float16), row_indices, classes[row_indices].astype(np.int32))
    assert (predict_logits(trainer, dataset, lambda logits: logits.argmax(1)) == classes[row_indices]).all()
    assert predict_logits(trainer, dataset).shape == (100, 3)


def test_probe_learns_multi_label_targets():
    labels = np.random.default_rng(0).integers(0, 2, (120, 3), np.uint8)
    trainer, dataset = train_probe(np.tile(labels, 8).astype(np.float16), np.arange(120), labels)
    assert ((predict_logits(trainer, dataset) > 0) == labels).all()


def test_probe_standardizes_by_its_training_rows_only():
    features = np.random.default_rng(0).normal(5, 3, (9000, 4)).astype(np.float16)
    row_indices = np.arange(1, 9000)
    features[0] = 60_000
    standardized = build_probe(features, row_indices, 3, 0)[0](torch.from_numpy(features[row_indices]))
    np.testing.assert_allclose([standardized.mean(0), standardized.std(0)], [[0] * 4, [1] * 4], atol=1e-3)
