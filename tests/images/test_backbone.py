"""The features of frozen backbones."""

import numpy as np
import pytest
import timm
import torch
import transformers as hf

from hf_coreset import private_api
from hf_coreset.images.backbone import choose_default_backbone, load_backbone
from tests.support.models import (
    CPU_OPTIONS,
    FAMILIES,
    VIT_CONFIG,
    make_noise,
    save_family,
    save_model,
    save_timm_model,
    to_channels_first,
)


@pytest.mark.parametrize(
    "create_checkpoint",
    [
        *(lambda family=family: save_family(family) for family in FAMILIES),
        lambda: save_family("clip", auto_class=hf.AutoModel),
        lambda: save_model(hf.ViTMAEConfig(**VIT_CONFIG), auto_class=hf.AutoModel),
        lambda: save_model(hf.DINOv3ViTConfig(**VIT_CONFIG), auto_class=hf.AutoModel),
        lambda: save_timm_model("test_resnet"),
        lambda: save_timm_model("test_vit"),
    ],
    ids=[*FAMILIES, "clip-with-text", "mae", "dinov3", "timm-resnet", "timm-vit"],
)
def test_features_depend_only_on_the_image(create_checkpoint):
    name = create_checkpoint()
    pixels = make_noise(64, row_count=34)
    state = torch.get_rng_state()
    backbone = load_backbone(name, 64, CPU_OPTIONS)
    assert torch.get_rng_state().equal(state)
    features = backbone(pixels)
    scale = np.abs(features).max()
    assert features.shape == (34, backbone.width)
    assert features.std(axis=0).max() > 1e-4 * scale
    np.testing.assert_allclose(backbone(pixels[[33, 0]]), features[[33, 0]], atol=1e-4 * scale)


def test_dinov2_features_equal_its_classifier_input():
    classifier = hf.AutoModelForImageClassification.from_pretrained(save_family("dinov2"))
    classifier.classifier = torch.nn.Identity()
    processor = hf.BitImageProcessor(do_resize=False, do_center_crop=False)
    expected = classifier(**processor(list(make_noise(48)), return_tensors="pt")).logits.detach()
    np.testing.assert_allclose(load_backbone("model", 48, CPU_OPTIONS)(make_noise(48)), expected, atol=1e-4)


@pytest.mark.parametrize(("architecture", "is_folded"), [("mobilenetv3_small_050", True), ("resnetv2_18", False)])
def test_batch_norms_are_folded_only_if_features_are_unchanged(architecture, is_folded, monkeypatch):
    monkeypatch.setattr(private_api, "has_cpu_bf16_support", lambda: False)
    torch.manual_seed(0)
    model = timm.create_model(architecture)
    for norm in (module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        norm.momentum = None
        torch.nn.init.uniform_(norm.weight, 0.5, 1)
    pixels = make_noise(64, row_count=8)
    normalized = to_channels_first((pixels / 255 - model.pretrained_cfg["mean"]) / model.pretrained_cfg["std"])
    model(normalized)  # Sets the running statistics.
    timm.models.save_for_hf(model.eval(), "model", safe_serialization=True)
    backbone = load_backbone("model", 64, CPU_OPTIONS)
    expected = model.forward_head(model.forward_features(normalized), pre_logits=True).detach()
    np.testing.assert_allclose(backbone(pixels), expected, atol=1e-3)
    assert any(isinstance(module, torch.nn.BatchNorm2d) for module in backbone.encoder.modules()) != is_folded


def test_default_backbone_depends_on_device_and_row_count():
    assert choose_default_backbone(20_000, on_cpu=True) == ("facebook/dinov2-small", 154)
    assert choose_default_backbone(20_001, on_cpu=True) == ("timm/mobilenetv3_large_100.ra_in1k", 128)
    assert choose_default_backbone(10**7, on_cpu=False) == ("facebook/dinov2-small", 224)
