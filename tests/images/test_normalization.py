"""A model receives the values that its image processor would produce."""

import numpy as np
import pytest
import timm
import torch
import transformers as hf
from huggingface_hub import constants
from PIL import Image

from hf_coreset.errors import CoresetWarning
from tests.support.models import (
    FAMILIES,
    VIT_CONFIG,
    assert_trainable,
    cache_commit,
    load_network,
    make_noise,
    save_family,
    save_model,
    save_timm_model,
    to_channels_first,
)


def capture_model_input(network, pixels):
    model_arguments = {}
    with network.model.register_forward_pre_hook(
        lambda _, args, kwargs: model_arguments.update(kwargs), with_kwargs=True
    ):
        network.eval()(to_channels_first(pixels))
    return model_arguments["pixel_values"]


@pytest.mark.parametrize("family", FAMILIES)
def test_model_input_matches_the_processor_and_model_is_trainable(family):
    network = load_network(save_family(family))
    pixels = make_noise(network.size)
    processor = hf.AutoImageProcessor.from_pretrained("model")
    processor.do_resize = processor.do_center_crop = False
    expected = processor(list(map(Image.fromarray, pixels)), return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(capture_model_input(network, pixels), expected, atol=1e-4, rtol=1e-4)
    assert_trainable(network)


@pytest.mark.parametrize("architecture", ["test_resnet", "test_vit"])
def test_timm_model_input_matches_the_processor_and_head_is_replaced(architecture):
    network = load_network(save_timm_model(architecture))
    solid_color = np.broadcast_to(np.uint8([30, 140, 250]), (1, network.size, network.size, 3)).copy()
    expected = hf.AutoImageProcessor.from_pretrained("model")(Image.fromarray(solid_color[0]))["pixel_values"]
    torch.testing.assert_close(
        capture_model_input(network, solid_color)[..., 0, 0], expected[..., 0, 0], atol=1e-4, rtol=1e-4
    )
    assert_trainable(network)
    assert_trainable(load_network("model", from_scratch=True))


def test_model_without_a_processor_uses_imagenet_normalization(model):
    pixels = make_noise(64)
    expected = (pixels / 255 - timm.data.IMAGENET_DEFAULT_MEAN) / timm.data.IMAGENET_DEFAULT_STD
    torch.testing.assert_close(capture_model_input(load_network(model), pixels), to_channels_first(expected))


def test_grayscale_model_input_matches_the_processor():
    processor = hf.ViTImageProcessor(image_mean=[0.2], image_std=[0.4], do_resize=False)
    network = load_network(save_model(hf.ViTConfig(num_channels=1, **VIT_CONFIG), processor))
    pixels = make_noise(32)
    expected = processor([Image.fromarray(image).convert("L") for image in pixels], return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(capture_model_input(network, pixels), expected, atol=1 / 255 / 0.4, rtol=0)


def test_unavailable_processor_warns(repo_id, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (cache_commit(repo_id, "a" * 40, seed=0) / "preprocessor_config.json").unlink()
    with pytest.warns(CoresetWarning, match="ImageNet's normalization"):
        load_network(repo_id)
