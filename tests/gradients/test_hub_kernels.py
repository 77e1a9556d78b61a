"""Hub kernels are never loaded for the pipeline's models, and never affect EL2N or GraNd.

test_gpu.py repeats the `assert_` functions on CUDA.
"""

import numpy as np
import pytest
import torch
from transformers import Trainer

from hf_coreset import CoresetCallback, gradient_norms, score
from tests.support import factories, oracle
from tests.support.mock_kernels import ApproximateGelu, ForwardOnlyGelu, load_vit, map_gelu

DATASET = factories.make_tensor_dataset(12)
PIXELS = DATASET[:]["pixel_values"]
LABELS = DATASET[:]["label"]


def compute_reference_scores(model):
    """Return EL2N and GraNd of the weights of `model`, computed without Hub kernels."""
    reference = load_vit(use_kernels=False)
    reference.load_state_dict(model.state_dict())
    el2n, grand = oracle.compute_el2n_and_grand(reference, [{"pixel_values": image[None]} for image in PIXELS], LABELS)
    return {"el2n": el2n, "grand": grand}


def assert_pipeline_requests_no_kernel(device_type, options):
    factories.make_vit(image_size=16).save_pretrained("vit")
    options = {name: value for name, value in options.items() if name != "image_size" or not options["probe"]}
    with map_gelu(device_type, None, None):
        scored = score(factories.make_dataset(18), **options | {"model": "vit", "feature_model": "vit"})
    assert np.isfinite([factories.read_column(scored, name) for name in ("du", "grand", "auto_priority")]).all()


def assert_gradient_norms_bypass_kernels(device_type, is_training):
    with map_gelu(device_type, ApproximateGelu, ForwardOnlyGelu):
        model = load_vit().to(device_type).train(not is_training).train(is_training)
        pixels = PIXELS.to(device_type)
        logits = model(pixels).logits
        forwards = [module.forward for module in model.modules()]
        kernel = ApproximateGelu if is_training else ForwardOnlyGelu
        assert kernel.forward in [forward.__func__ for forward in forwards]
        norms = gradient_norms(model, {"pixel_values": pixels}, LABELS)
    np.testing.assert_allclose(norms.cpu(), compute_reference_scores(model)["grand"], rtol=2e-4)
    assert model.use_kernels and [module.forward for module in model.modules()] == forwards
    torch.testing.assert_close(model(pixels).logits, logits)


def assert_callback_preserves_training_kernels(device_type, clean_view):
    def train_model(callbacks):
        model = load_vit()
        arguments = factories.make_training_arguments(num_train_epochs=3, optim="sgd")
        Trainer(model, arguments, train_dataset=DATASET, callbacks=callbacks).train()
        return model

    callback = CoresetCallback(score_epoch=3, clean_view=clean_view)
    with map_gelu(device_type, ApproximateGelu, ForwardOnlyGelu):
        model = train_model([callback])
        baseline = train_model([])
    tolerance = 0 if device_type == "cpu" else 1e-5
    torch.testing.assert_close(model.state_dict(), baseline.state_dict(), rtol=0, atol=tolerance)
    oracle.assert_scores(callback.attach(DATASET), compute_reference_scores(model))


@pytest.mark.parametrize("probe", [False, True])
def test_pipeline_requests_no_kernel(probe, quick):
    assert_pipeline_requests_no_kernel("cpu", quick | {"probe": probe})


@pytest.mark.parametrize("is_training", [False, True])
def test_gradient_norms_bypass_kernels(is_training):
    assert_gradient_norms_bypass_kernels("cpu", is_training)


@pytest.mark.parametrize("clean_view", [False, True])
def test_callback_preserves_training_kernels(clean_view):
    assert_callback_preserves_training_kernels("cpu", clean_view)
