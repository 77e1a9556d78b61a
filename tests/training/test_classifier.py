"""The loss, short batches and gradient norms of the trained module."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from hf_coreset.gradients.norms import gradient_norms
from hf_coreset.images.networks import build_network
from hf_coreset.options import TrainingOptions
from hf_coreset.training.classifier import Classifier
from hf_coreset.training.dataset import ArrayDataset, collate_batch
from hf_coreset.training.trainer import add_augmentation
from tests.support.models import make_pixels


def test_multi_hot_labels_use_binary_cross_entropy():
    generator = np.random.default_rng(0)
    logits = generator.normal(size=(8, 4)).astype(np.float32)
    labels = generator.random((8, 4)) < 0.5
    batch = collate_batch(ArrayDataset(logits, np.arange(8), labels).__getitems__(list(range(8))))
    probability = 1 / (1 + np.exp(-logits))
    expected = -np.log(np.where(labels, probability, 1 - probability)).sum(1).mean()
    assert float(Classifier(nn.Identity(), 8)(**batch)["loss"]) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("row_count", "should_update"), [(1, False), (7, False), (8, True)])
def test_short_batch_updates_neither_weights_nor_statistics(row_count, should_update, model):
    classifier = Classifier(build_network(TrainingOptions(model=model), 3, seed=0), batch_size=64).train()
    statistics = [buffer.clone() for buffer in classifier.buffers()]
    classifier(255 * torch.rand(row_count, 3, 8, 8), torch.arange(row_count) % 3)["loss"].backward()
    assert any(parameter.grad.any() for parameter in classifier.parameters()) == should_update
    assert all(map(torch.equal, statistics, classifier.buffers())) != should_update


@pytest.mark.filterwarnings("error::hf_coreset.errors.CoresetWarning")
def test_grand_is_exact_through_pixel_normalization(model):
    options = TrainingOptions(model=model)
    network = build_network(options, 3, 0)
    network.model.resnet.encoder.stages[1].layers.append(nn.Conv2d(16, 16, 5, padding=2, groups=16))
    classifier = Classifier(add_augmentation(network, options), 4)
    pixels = make_pixels(4)
    labels = torch.tensor([0, 1, 2, 0])
    expected = []
    for image, label in zip(pixels, labels, strict=True):
        loss = functional.cross_entropy(classifier.eval()(image[None])["logits"], label[None])
        expected.append(nn.utils.get_total_norm(torch.autograd.grad(loss, list(classifier.parameters()))))
    norms = gradient_norms(classifier.train(), {"inputs": pixels}, labels)
    torch.testing.assert_close(norms, torch.stack(expected), atol=0, rtol=1e-4)
