"""Tiny checkpoints of many architectures, saved to the directory `model`."""

from pathlib import Path

import numpy as np
import timm
import torch
import transformers as hf
from huggingface_hub import constants

from hf_coreset.images.networks import build_network
from hf_coreset.options import MachineOptions, TrainingOptions
from tests.support import factories

LAYER_CONFIG = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
VIT_CONFIG = LAYER_CONFIG | {"image_size": 32, "patch_size": 8}
TEXT_CONFIG = LAYER_CONFIG | {"vocab_size": 20, "bos_token_id": 1, "eos_token_id": 2}
STAGE_CONFIG = {"hidden_sizes": [8, 8], "depths": [1, 1]}
SWIN_CONFIG = {"embed_dim": 8, "depths": [1] * 4, "num_heads": [1] * 4}
SMALL_EFFICIENTNET = {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128, "initializer_range": 1.0}
# By family: the model config, and the prefix of the image processor's class name.
FAMILIES = {
    "resnet": (hf.ResNetConfig(embedding_size=8, **STAGE_CONFIG), "ConvNext"),
    "convnext": (hf.ConvNextConfig(num_stages=2, **STAGE_CONFIG), "ConvNext"),
    "regnet": (hf.RegNetConfig(embedding_size=8, groups_width=8, **STAGE_CONFIG), "ConvNext"),
    "efficientnet": (hf.EfficientNetConfig(**SMALL_EFFICIENTNET), "EfficientNet"),
    "mobilenet_v2": (hf.MobileNetV2Config(depth_multiplier=0.1, initializer_range=0.3), "MobileNetV2"),
    "mobilevit": (
        hf.MobileViTConfig(hidden_sizes=[8] * 3, neck_hidden_sizes=[8] * 7, initializer_range=0.3),
        "MobileViT",
    ),
    "poolformer": (hf.PoolFormerConfig(hidden_sizes=[8] * 4, depths=[1] * 4), "PoolFormer"),
    "vit": (hf.ViTConfig(**VIT_CONFIG), "ViT"),
    "deit": (hf.DeiTConfig(architectures=["DeiTForImageClassificationWithTeacher"], **VIT_CONFIG), "DeiT"),
    "beit": (hf.BeitConfig(**VIT_CONFIG), "Beit"),
    "dinov2": (hf.Dinov2Config(**VIT_CONFIG), "Bit"),
    "swin": (hf.SwinConfig(image_size=64, window_size=2, **SWIN_CONFIG), "ViT"),
    "clip": (hf.CLIPConfig(vision_config=VIT_CONFIG, text_config=TEXT_CONFIG), "CLIP"),
    "siglip": (hf.SiglipConfig(vision_config=VIT_CONFIG, text_config=TEXT_CONFIG), "Siglip"),
}
TIMM_VIT_CONFIG = {"depth": 1, "embed_dim": 32, "num_heads": 2}
CPU_OPTIONS = MachineOptions(use_cpu=True)


def save_model(config, processor=None, auto_class=hf.AutoModelForImageClassification):
    torch.manual_seed(0)
    auto_class.from_config(config).save_pretrained("model")
    if processor:
        processor.save_pretrained("model")
    return "model"


def save_family(family, **arguments):
    config, processor = FAMILIES[family]
    return save_model(config, getattr(hf, f"{processor}ImageProcessor")(), **arguments)


def save_timm_model(architecture, **arguments):
    model = timm.create_model(architecture, num_classes=1000, **arguments)
    timm.models.save_for_hf(model, "model", model_args=arguments | {"num_classes": 1000}, safe_serialization=True)
    return "model"


def cache_commit(name, commit, seed):
    """Write a model into the Hub cache, as a download of the latest `commit` would."""
    directory = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    factories.make_resnet(seed).save_pretrained(directory / "snapshots" / commit)
    hf.ViTImageProcessor().save_pretrained(directory / "snapshots" / commit)
    (directory / "refs").mkdir(exist_ok=True)
    (directory / "refs" / "main").write_text(commit)
    return directory / "snapshots" / commit


def load_network(model, class_count=3, **options):
    return build_network(TrainingOptions(model=model, **options), class_count, seed=0)


def make_noise(size, row_count=3):
    return np.random.default_rng(0).integers(0, 256, (row_count, size, size, 3), np.uint8)


def to_channels_first(pixels):
    return torch.tensor(pixels).permute(0, 3, 1, 2).float()


def assert_trainable(network):
    logits = network.train()(to_channels_first(make_noise(network.size)))
    logits.square().sum().backward()
    assert logits.shape == (3, 3)
    stem = next(module for module in network.modules() if isinstance(module, torch.nn.Conv2d))
    assert stem.weight.grad.abs().sum() > 0


def make_pixels(row_count=20, size=16):
    return torch.randint(256, (row_count, size, size, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
