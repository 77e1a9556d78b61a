"""Wraps any `AutoModelForImageClassification` checkpoint as a module that maps pixels to logits."""

import statistics
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING, AutoModelForImageClassification

from hf_coreset.config import NetworkConfig
from hf_coreset.errors import CoresetError
from hf_coreset.hub.errors import wrap_load_errors
from hf_coreset.images.image_model import ImageModel
from hf_coreset.images.normalization import load_normalization
from hf_coreset.images.pretrained import is_timm, load_config, load_weights, resolve_model_revision
from hf_coreset.images.small_convolutions import patch_small_convolutions
from hf_coreset.options import TrainingOptions

CONVOLUTIONAL_SIZE = 64
DEFAULT_FIT = "crop"  # From benchmarks/image_fit.py.
LARGE_WEIGHT_RMS = 0.2  # From benchmarks/learning_rate.py.
MIN_SAFE_CHANNELS = 16  # See `_patch_narrow_shortcuts`.


class Network(ImageModel):
    def forward(self, pixels: Tensor) -> Tensor:
        return self.run_model(pixels).logits


class SubsamplingConv2d(nn.Conv2d):
    """A 1x1 convolution that implements its stride by slicing the input."""

    def forward(self, input: Tensor) -> Tensor:
        y_stride, x_stride = self.stride
        return nn.functional.conv2d(input[:, :, ::y_stride, ::x_stride], self.weight, self.bias, groups=self.groups)


def build_network(
    options: NetworkConfig | TrainingOptions, class_count: int, seed: int, revision: str | None = None
) -> Network:
    """Load `options.model` at `revision` with a new head. Raise if the model or `options.image_size` is unusable."""
    name = options.model
    revision = revision if revision or Path(name).is_dir() else resolve_model_revision(name)
    config = load_config(name, revision)
    if type(config) not in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        raise CoresetError(
            f"Expected an image classification model, but transformers has no image classifier for {name} (model_type "
            f"{config.model_type!r}). Pass another --model, or pass any image backbone as --feature-model with --probe."
        )
    config.num_labels = class_count  # Without this, a timm checkpoint silently keeps 1000 outputs.
    normalization = load_normalization(name, revision, config)
    torch.manual_seed(seed)
    if options.from_scratch:
        model = _build_untrained_model(name, config)
    else:
        model = load_weights(AutoModelForImageClassification, name, revision, config)
    if options.low_resolution:
        _replace_stem(model, options.from_scratch)
    _patch_narrow_shortcuts(model)
    patch_small_convolutions(model)
    network = Network(model, normalization)
    network.resolve_size(name, options.image_size, CONVOLUTIONAL_SIZE, "--image-size")
    _reset_heads(model)
    return nn.utils.convert_conv2d_weight_memory_format(network, torch.channels_last)


def resolve_network_defaults(options: TrainingOptions, network: Network, on_cpu: bool) -> dict[str, Any]:
    """Return the values of the `options` whose defaults depend on `network` or on the hardware."""
    return {
        "image_size": network.size,
        "learning_rate": options.learning_rate or (1e-3 if options.from_scratch else _choose_learning_rate(network)),
        "bf16": network.is_faster_in_bf16(on_cpu) if options.bf16 is None else options.bf16,
        "fit": options.fit or DEFAULT_FIT,
    }


def _choose_learning_rate(network: Network) -> float:
    if not any(isinstance(layer, nn.BatchNorm2d) for layer in network.modules()):
        return 1e-4
    # BatchNorm cancels the scale of the preceding weights, so an equal step changes large weights less.
    weights = [layer.weight.detach() for layer in network.modules() if isinstance(layer, nn.Conv2d)]
    median_rms = statistics.median([float(weight.square().mean().sqrt()) for weight in weights] or [0])
    return 3e-3 if median_rms > LARGE_WEIGHT_RMS else 1e-3


def _build_untrained_model(name: str, config: Any) -> Any:
    with wrap_load_errors("model", name):
        model = AutoModelForImageClassification.from_config(config, dtype=torch.float32)
    if is_timm(config):  # The wrapper in transformers has overwritten timm's initialization.
        import timm

        arguments = config.model_args or {}
        model.timm_model = timm.create_model(config.architecture, num_classes=config.num_labels, **arguments)
    return model


def _replace_stem(model: nn.Module, from_scratch: bool) -> None:
    """Replace the first convolution and pooling layer of `model` with the 3x3 stem that is used for CIFAR."""
    convolution_name, pooling_name = (
        next((name for name, layer in model.named_modules() if isinstance(layer, layer_class)), None)
        for layer_class in (nn.Conv2d, nn.MaxPool2d)
    )
    if not (from_scratch and convolution_name and pooling_name):
        raise CoresetError("--low-resolution replaces a ResNet's stem, so it needs a ResNet and --from-scratch.")
    stem: Any = model.get_submodule(convolution_name)
    model.set_submodule(convolution_name, nn.Conv2d(stem.in_channels, stem.out_channels, 3, padding=1, bias=False))
    model.set_submodule(pooling_name, nn.Identity())


def _patch_narrow_shortcuts(model: nn.Module) -> None:
    """Work around a bug in oneDNN (its issue 6035), which torch uses on a CPU.

    For a strided 1x1 convolution with few channels in channels-last layout, as in the shortcut of a narrow ResNet, the
    backward pass overruns its buffer. The process then crashes, hangs or computes incorrect gradients.
    """
    for layer in model.modules():
        if type(layer) is nn.Conv2d and layer.in_channels < MIN_SAFE_CHANNELS * layer.groups:
            is_pointwise = layer.kernel_size == (1, 1) and layer.padding in ((0, 0), "valid")
            if is_pointwise and layer.stride != (1, 1):
                layer.__class__ = SubsamplingConv2d  # This preserves the parameters and their names.


def _reset_heads(model: Any) -> None:
    """Initialize the output layers, of which DeiT has two. Loading keeps a head whose class count happens to match."""
    layers = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    for name, layer in layers:
        is_head = "classifier" in name or "head" in name or layer is layers[-1][1]
        if is_head and layer.out_features == model.config.num_labels:
            nn.init.normal_(layer.weight, std=0.01)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
