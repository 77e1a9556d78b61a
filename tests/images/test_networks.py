"""Classifiers of any architecture: image size, head, defaults and error messages."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from transformers import AutoModelForImageClassification

from hf_coreset import CoresetError, score
from hf_coreset.images.augmentation import augment_batch
from hf_coreset.images.backbone import load_backbone
from hf_coreset.images.networks import build_network, resolve_network_defaults
from hf_coreset.options import TrainingOptions
from tests.support import factories
from tests.support.models import (
    CPU_OPTIONS,
    FAMILIES,
    LAYER_CONFIG,
    SWIN_CONFIG,
    TEXT_CONFIG,
    TIMM_VIT_CONFIG,
    VIT_CONFIG,
    assert_trainable,
    load_network,
    make_pixels,
    save_family,
    save_model,
    save_timm_model,
)


@pytest.mark.parametrize("family", ["vit", "deit", "beit", "dinov2", "clip", "siglip"])
def test_transformer_trains_at_a_non_native_size(family):
    assert load_network(save_family(family)).size == 32
    assert_trainable(load_network("model", image_size=48))


@pytest.mark.parametrize(
    ("create_checkpoint", "size"),
    [
        (lambda: save_family("resnet"), 64),
        (lambda: save_model(hf.Dinov2Config(**LAYER_CONFIG, image_size=518, patch_size=14)), 224),
        (
            lambda: save_model(
                hf.CLIPConfig(vision_config=LAYER_CONFIG | {"image_size": 336}, text_config=TEXT_CONFIG)
            ),
            224,
        ),
        (lambda: save_model(hf.SwinConfig(image_size=384, window_size=12, **SWIN_CONFIG)), 384),
        (lambda: save_timm_model("vit_small_patch14_dinov2", **TIMM_VIT_CONFIG), 224),
        (lambda: save_timm_model("vit_small_patch16_dinov3", **TIMM_VIT_CONFIG), 224),
        (lambda: save_timm_model("swin_base_patch4_window12_384", embed_dim=8, depths=[1] * 4, num_heads=[1] * 4), 224),
    ],
    ids=["resnet", "dinov2", "clip-336", "swin-384", "timm-dinov2", "timm-dinov3", "timm-swin-384"],
)
@pytest.mark.filterwarnings("ignore::UserWarning:timm.layers.interpolate")
def test_default_size_depends_on_the_architecture(create_checkpoint, size):
    network = load_network(create_checkpoint())
    assert network.size == size
    assert_trainable(network)


def test_unsupported_size_error_suggests_the_native_size():
    with pytest.raises(CoresetError, match=r"cannot take 4 px .*--image-size 32"):
        load_network(save_family("vit"), image_size=4)
    with pytest.raises(CoresetError, match="--feature-size 32"):
        load_backbone("model", 4, CPU_OPTIONS)
    with pytest.raises(CoresetError, match=r"cannot take 32 px .*--image-size 64"):
        load_network(save_family("swin"), image_size=32)


def test_score_rejects_an_unsupported_size_before_training(quick, no_training):
    with pytest.raises(CoresetError, match="--image-size 32"):
        score(factories.make_dataset(), **quick | {"model": save_family("vit"), "image_size": 4})


@pytest.mark.filterwarnings("error:GraNd takes")
@pytest.mark.parametrize(
    ("config", "options"),
    [
        (FAMILIES["clip"][0], {}),
        (FAMILIES["deit"][0], {}),
        (factories.make_resnet(num_channels=1).config, {}),
        (hf.TimmWrapperConfig(architecture="test_efficientnet", pretrained_cfg={"input_size": [3, 160, 160]}), {}),
        (hf.TimmWrapperConfig(architecture="test_vit", pretrained_cfg={"fixed_input_size": True}), {"image_size": 32}),
        (FAMILIES["resnet"][0], {"from_scratch": True, "low_resolution": True, "optim": "sgd"}),
        (FAMILIES["resnet"][0], {"bf16": True, "clean_view": True}),
    ],
    ids=["clip", "deit", "gray", "timm", "timm-vit", "low-resolution", "bf16-clean-view"],
)
def test_float16_checkpoint_gives_finite_scores(config, options, quick):
    hf.AutoModelForImageClassification.from_config(config).half().save_pretrained("model")
    scored = score(factories.make_dataset(18), **quick | {"model": "model"} | options)
    assert np.isfinite([factories.read_column(scored, name) for name in ("du", "el2n", "grand")]).all()


def test_unusable_model_error_states_the_cause():
    factories.make_bert().save_pretrained("text")
    with pytest.raises(CoresetError, match=r"no image classifier for text.*'bert'"):
        load_network("text")
    with pytest.raises(CoresetError, match="does not run on images alone"):
        load_backbone("text", None, CPU_OPTIONS)
    with pytest.raises(CoresetError, match="takes 13 channels"):
        load_network(save_model(hf.ViTConfig(num_channels=13, **VIT_CONFIG)))
    with pytest.raises(CoresetError, match="patches or tokens"):
        load_network(
            save_model(
                hf.Siglip2Config(vision_config=LAYER_CONFIG, text_config=TEXT_CONFIG), hf.Siglip2ImageProcessor()
            )
        )
    Path("text/model.safetensors").replace(Path(save_family("vit"), "model.safetensors"))
    with pytest.raises(CoresetError, match="tensors are missing"):
        load_network("model")
    Path("empty").mkdir()
    with pytest.raises(CoresetError, match=r"has no config\.json"):
        load_network("empty")


def test_head_is_reinitialized_when_class_counts_match(model):
    pretrained = hf.AutoModelForImageClassification.from_pretrained(model).state_dict()
    actual = load_network(model).model.state_dict()
    changed = {name for name, value in actual.items() if not value.equal(pretrained[name])}
    assert changed == {"classifier.1.weight", "classifier.1.bias"}


@pytest.mark.parametrize(
    ("family", "explicit_options", "learning_rate"),
    [("resnet", {}, 1e-3), ("vit", {}, 1e-4), ("vit", {"from_scratch": True}, 1e-3), ("vit", {"learning_rate": 2}, 2)],
)
def test_defaults_depend_on_the_model(family, explicit_options, learning_rate, model):
    options = TrainingOptions(
        model=model if family == "resnet" else save_family(family), image_size=32, **explicit_options
    )
    defaults = resolve_network_defaults(options, build_network(options, 3, 0), on_cpu=True)
    assert defaults == {"image_size": 32, "learning_rate": learning_rate, "bf16": False, "fit": "crop"}


def test_large_weights_before_batch_norm_raise_the_learning_rate():
    model = factories.make_resnet()
    for layer in (module for module in model.modules() if isinstance(module, torch.nn.Conv2d)):
        torch.nn.init.normal_(layer.weight, std=0.3)
    model.save_pretrained("model")
    assert (
        resolve_network_defaults(TrainingOptions(model="model"), load_network("model"), on_cpu=True)["learning_rate"]
        == 3e-3
    )


def test_low_resolution_stem_preserves_the_image_size(model):
    network = load_network(model, from_scratch=True, low_resolution=True, image_size=16)
    assert network.model.resnet.embedder(torch.zeros(2, 3, 16, 16)).shape[2:] == (16, 16)
    with pytest.raises(CoresetError, match="needs a ResNet and --from-scratch"):
        load_network(model, low_resolution=True)


def test_narrow_resnet_gradients_are_correct_on_large_images(model):
    network = build_network(TrainingOptions(model=model), 3, 0).eval()
    reference = AutoModelForImageClassification.from_pretrained(model, dtype=torch.float64)  # oneDNN has no float64.
    reference.load_state_dict(network.model.state_dict())
    images = augment_batch(make_pixels(16, size=224), "none")
    network(images).square().sum().backward()
    reference(network.normalization(images).double()).logits.square().sum().backward()
    for actual, expected in zip(network.parameters(), reference.parameters(), strict=True):
        assert torch.dist(actual.grad, expected.grad) < 1e-3 * expected.grad.norm()
