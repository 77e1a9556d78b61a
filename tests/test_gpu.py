"""Tests that require CUDA. Run them with `make test-gpu`."""

import numpy as np
import pytest
import torch
from transformers import Trainer

from hf_coreset import CoresetCallback, compare, gradient_norms, score
from hf_coreset.images.backbone import load_backbone
from hf_coreset.options import MachineOptions
from hf_coreset.training import classifier
from tests.gradients import test_hub_kernels
from tests.support import factories, oracle
from tests.support.gradient_models import MODELS, assert_exact_norms, perturb_weights
from tests.support.mock_kernels import load_vit

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="Needs a CUDA GPU.")


@pytest.mark.parametrize("name", MODELS)
def test_gradient_norms_are_exact(name):
    torch.manual_seed(0)
    assert_exact_norms(
        perturb_weights(MODELS[name]()).cuda(),
        {"pixel_values": torch.randn(5, 3, 32, 32).cuda()},
        torch.randint(3, (5,)),
    )


@pytest.mark.parametrize("settings", [{"bf16": True, "tf32": True}, {"fp16": True}])
def test_callback_scores_are_correct_under_mixed_precision(settings):
    data = factories.make_tensor_dataset()
    model = factories.make_resnet()
    callback = CoresetCallback(score_epoch=2)
    reference = oracle.ReferenceRecorder(model, data[:]["pixel_values"], data[:]["label"])
    Trainer(
        model, factories.make_training_arguments(**settings), train_dataset=data, callbacks=[callback, reference]
    ).train()
    oracle.assert_scores(
        callback.attach(data),
        reference.compute_history_scores(2) | reference.compute_snapshot_scores(factories.make_resnet(), 2),
    )


def test_recording_never_synchronizes_with_the_device():
    class SyncCheckingTrainer(Trainer):
        def compute_loss(self, *args, **kwargs):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return super().compute_loss(*args, **kwargs)
            finally:
                torch.cuda.set_sync_debug_mode("default")

    data = factories.make_tensor_dataset()
    callback = CoresetCallback(["du"])
    SyncCheckingTrainer(
        factories.make_resnet(), factories.make_training_arguments(), train_dataset=data, callbacks=[callback]
    ).train()
    assert np.isfinite(factories.read_column(callback.attach(data), "du")).all()


@pytest.mark.parametrize("bf16", [False, True])
def test_cuda_graph_scores_match_eager_mode(bf16, quick, monkeypatch):
    graphs = []
    capture = classifier.capture_graph
    options = quick | {"augmentation": "none", "bf16": bf16, "optim": "sgd"}
    monkeypatch.setattr(classifier, "capture_graph", lambda *args: graphs.append(capture(*args)) or graphs[-1])
    graphed = score(factories.make_dataset(), output_dir="graphed", **options)
    monkeypatch.setattr(classifier, "capture_graph", lambda *args: None)
    eager = score(factories.make_dataset(), output_dir="eager", **options)
    assert graphs[0] is not None
    for name in ("confidence", "el2n"):
        np.testing.assert_allclose(factories.read_column(graphed, name), factories.read_column(eager, name), atol=5e-3)


@pytest.mark.parametrize("options", [{}, {"probe": True}, {"augmentation": "crop-flip", "model": "vit", "epochs": 8}])
def test_pipeline_uses_the_gpu_and_learns(options, quick):
    factories.make_vit(image_size=16).save_pretrained("vit")
    score(factories.make_splits(row_count=240), output_dir="run", **quick | options)
    assert factories.read_manifest("run")["options"]["bf16"] or "probe" in options
    assert compare("run", keep=0.5, seeds=1)["results"][0]["metrics"]["accuracy"]["mean"] > 0.9


def test_backbone_features_match_the_cpu(model):
    pixels = np.random.default_rng(0).integers(0, 256, (40, 16, 16, 3), np.uint8)
    backbone = load_backbone(model, 16, MachineOptions())
    assert backbone.encoder.model.device.type == "cuda"
    on_gpu = backbone(pixels)
    backbone.encoder.cpu().float()
    np.testing.assert_allclose(on_gpu, backbone(pixels), atol=0.05 * np.abs(on_gpu).max())


@pytest.mark.parametrize("probe", [False, True])
def test_pipeline_requests_no_cuda_kernel(probe, quick):
    test_hub_kernels.assert_pipeline_requests_no_kernel("cuda", quick | {"probe": probe})


@pytest.mark.parametrize("is_training", [False, True])
def test_gradient_norms_bypass_cuda_kernels(is_training):
    test_hub_kernels.assert_gradient_norms_bypass_kernels("cuda", is_training)


@pytest.mark.parametrize("clean_view", [False, True])
def test_callback_preserves_cuda_training_kernels(clean_view):
    test_hub_kernels.assert_callback_preserves_training_kernels("cuda", clean_view)


def test_gradient_norms_need_no_download_under_the_default_kernel_mapping():
    data = factories.make_tensor_dataset(5)[:]
    expected = gradient_norms(load_vit(use_kernels=False), {"pixel_values": data["pixel_values"]}, data["label"])
    model = load_vit().cuda()
    actual = gradient_norms(model, {"pixel_values": data["pixel_values"]}, data["label"])
    assert model.use_kernels
    np.testing.assert_allclose(actual.cpu(), expected, rtol=1e-3)
