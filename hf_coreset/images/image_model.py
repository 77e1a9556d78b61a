"""The base of classifiers and backbones: a pretrained model that takes RGB values of 0 to 255 at a resolved size."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from hf_coreset import private_api
from hf_coreset.errors import CoresetError, summarize_error
from hf_coreset.images.normalization import PixelNormalization
from hf_coreset.images.pretrained import get_vision_config, is_timm

STANDARD_SIZE = 224
INTERPOLATION_ARGUMENT = "interpolate_pos_encoding"


class ImageModel(nn.Module):
    def __init__(self, model: Any, normalization: PixelNormalization) -> None:
        super().__init__()
        self.model = model  # The attribute name is part of the checkpoint keys.
        self.normalization = normalization
        self.size = 0  # Set by `resolve_size`.
        self.forward_arguments = {INTERPOLATION_ARGUMENT: True} if _can_interpolate(model) else {}

    def run_model(self, pixels: Tensor) -> Any:
        return self.model(pixel_values=self.normalization(pixels).to(self.model.dtype), **self.forward_arguments)

    def resolve_size(self, name: str, requested_size: int | None, convolutional_size: int, flag: str) -> None:
        """Set `size` to `requested_size`, else to a cheap default, else to the native size if that default fails.

        `convolutional_size` is the default of a convolutional model. `name` and `flag` are for error messages.
        """
        native_size = _get_native_size(self.model.config)
        default_size = min(native_size, STANDARD_SIZE) if _is_transformer(self.model) else convolutional_size
        size = requested_size or default_size
        if error := self._find_size_error(size):
            if self._find_size_error(native_size):
                raise CoresetError(f"{name} does not run on images alone ({error}). Pass another model.")
            if requested_size:
                raise CoresetError(f"{name} cannot take {size} px ({error}). It runs with {flag} {native_size}.")
            size = native_size
        self._set_size(size)

    def is_depthwise(self) -> bool:
        return any(isinstance(layer, nn.Conv2d) and layer.groups > 1 for layer in self.modules())

    def is_faster_in_bf16(self, on_cpu: bool) -> bool:
        if not on_cpu:
            return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
        # In depthwise and small networks, the dtype conversions cost more than the faster arithmetic saves.
        is_large = sum(parameter.numel() for parameter in self.parameters()) > 5e6
        return is_large and not self.is_depthwise() and private_api.has_cpu_bf16_support()

    def _find_size_error(self, size: int) -> str | None:
        """Return the error message of a forward pass at `size`, or None if the pass succeeds."""
        model = copy.deepcopy(self).eval()  # Swin keeps the window size of a failed pass.
        try:
            with torch.no_grad(), torch.random.fork_rng([]):
                model._set_size(size)
                model(torch.zeros(1, 3, size, size))
        except Exception as error:  # The exception type depends on the architecture.
            return summarize_error(error).rstrip(".")
        return None

    def _set_size(self, size: int) -> None:
        self.size = size
        if is_timm(self.model.config) and hasattr(self.model.timm_model, "set_input_size"):
            self.model.timm_model.set_input_size(img_size=(size, size))


def _can_interpolate(model: nn.Module) -> bool:
    """Check all submodules, because CLIP's classifier forwards the argument without declaring it."""
    modules_by_class = {type(module): module for module in model.modules()}
    signatures = (inspect.signature(module.forward) for module in modules_by_class.values())
    return any(INTERPOLATION_ARGUMENT in signature.parameters for signature in signatures)


def _get_native_size(config: Any) -> int:
    if is_timm(config):
        size = (config.model_args or {}).get("img_size") or getattr(config, "pretrained_cfg", {}).get("input_size")
    else:
        size = getattr(get_vision_config(config), "image_size", None)
    return size[-1] if isinstance(size, list | tuple) else size or STANDARD_SIZE


def _is_transformer(model: Any) -> bool:
    """Return whether `model` splits images into patches, which are too coarse for small images."""
    if is_timm(model.config):
        has_fixed_size = getattr(model.config, "pretrained_cfg", {}).get("fixed_input_size", False)
        return has_fixed_size or hasattr(model.timm_model, "set_input_size")
    config = get_vision_config(model.config)
    return hasattr(config, "num_attention_heads") and hasattr(config, "image_size")
