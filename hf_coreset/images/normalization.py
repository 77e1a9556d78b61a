"""Converts RGB values of 0 to 255 to the values that a model's image processor would produce."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoImageProcessor

from hf_coreset.errors import CoresetError, warn
from hf_coreset.hub.errors import is_connection_error, wrap_load_errors
from hf_coreset.images.pretrained import get_vision_config, has_file, is_timm

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
CALIBRATION_COLORS = ((0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255))
VALIDATION_COLOR = (40, 120, 200)


class PixelNormalization(nn.Module):
    """Computes `color @ matrix + offset` per pixel, which covers scaling, normalization, BGR order and grayscale."""

    def __init__(self, matrix: Tensor, offset: Tensor) -> None:
        super().__init__()
        self.matrix = nn.Buffer(matrix, persistent=False)  # Of shape (3, the model's channel count).
        self.offset = nn.Buffer(offset, persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        with torch.autocast(pixels.device.type, enabled=False):
            return functional.conv2d(pixels.to(self.matrix.dtype), self.matrix.T[:, :, None, None], self.offset)


def load_normalization(name: str, revision: str | None, config: Any) -> PixelNormalization:
    """Return the normalization of the model `name`, or ImageNet's if it was saved without an image processor."""
    channel_count = getattr(get_vision_config(config), "num_channels", 3)
    statistics: dict[str, Any] = {}
    if is_timm(config):  # A timm processor only applies the mean and standard deviation of this dict.
        channel_count = (config.model_args or {}).get("in_chans", 3)
        statistics = getattr(config, "pretrained_cfg", {})
    if channel_count not in (1, 3):
        raise CoresetError(f"Expected a model for RGB or grayscale images, but {name} takes {channel_count} channels.")
    mean = torch.tensor(statistics.get("mean", IMAGENET_MEAN), dtype=torch.float32).expand(3)
    std = torch.tensor(statistics.get("std", IMAGENET_STD), dtype=torch.float32).expand(3)
    matrix = torch.diag(1 / (255 * std))
    offset = -mean / std
    with wrap_load_errors("model", name):
        if not is_timm(config) and (processor := _load_processor(name, revision)):
            matrix, offset = _measure_processor(processor, name, "L" if channel_count == 1 else "RGB")
    if channel_count == 1:
        return PixelNormalization(matrix.mean(1, keepdim=True), offset.mean(0, keepdim=True))
    return PixelNormalization(matrix, offset)


def _load_processor(name: str, revision: str | None) -> Any:
    try:
        if any(has_file(name, file_name, revision) for file_name in PROCESSOR_FILES):
            return AutoImageProcessor.from_pretrained(name, revision=revision, trust_remote_code=False)
    except Exception as error:
        if not is_connection_error(error):
            raise
        warn(f"The Hub cannot be reached for the image processor of {name}. Using ImageNet's normalization.")
    return None


def _measure_processor(processor: Any, name: str, mode: str) -> tuple[Tensor, Tensor]:
    """Fit the matrix and offset to the output of `processor` for solid colors. Its mean and std omit other steps."""
    if mode == "L" and torch.tensor(getattr(processor, "image_mean", None) or 0).numel() == 3:
        mode = "RGB"  # A grayscale model that was saved with a color processor.
    images = [Image.new("RGB", (64, 64), color).convert(mode) for color in (*CALIBRATION_COLORS, VALIDATION_COLOR)]
    pixels = processor(images, return_tensors="pt").get("pixel_values")
    if pixels is not None and pixels.ndim == 4:
        centers = pixels[:, :, pixels.shape[2] // 2, pixels.shape[3] // 2].float()  # Padding never reaches the center.
        offset = centers[0]
        matrix = (centers[1:4] - offset) / 255
        expected = torch.tensor(VALIDATION_COLOR, dtype=torch.float32) @ matrix + offset
        if torch.allclose(centers[4], expected, rtol=0, atol=2 * float(matrix.abs().sum(0).max())):
            return matrix, offset
    raise CoresetError(
        f"Expected a model that takes a grid of scaled pixels, but the {type(processor).__name__} of {name} "
        "converts images to another representation, such as patches or tokens. Pass another model."
    )
