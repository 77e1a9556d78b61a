"""Random per-image augmentation, vectorized over a batch on its device."""

import math

import torch
from torch import Tensor
from torch.nn import functional


def augment_batch(pixels: Tensor, augmentation: str) -> Tensor:
    """Apply `augmentation` to uint8 `pixels` of shape (N, H, W, 3). Return channels-last floats of (N, 3, H, W)."""
    if augmentation in ("shift", "shift-flip"):
        pixels = _shift_images(pixels, should_flip=augmentation == "shift-flip")
    images = pixels.permute(0, 3, 1, 2).float()
    return _crop_and_flip(images) if augmentation == "crop-flip" else images


def _shift_images(pixels: Tensor, should_flip: bool) -> Tensor:
    """Translate each image by up to an eighth of its side, with edge padding."""
    image_count, size = pixels.shape[:2]
    max_offset = max(1, size // 8)
    offsets = torch.randint(-max_offset, max_offset + 1, (2, image_count, 1), device=pixels.device)
    y, x = (torch.arange(size, device=pixels.device) + offsets).clamp(0, size - 1)
    if should_flip:
        x = torch.where(torch.rand(image_count, 1, device=pixels.device) < 0.5, x.flip(1), x)
    line_starts = (torch.arange(image_count, device=pixels.device)[:, None] * size + y) * size
    source_indices = line_starts[:, :, None] + x[:, None]  # For each output pixel, an index into the flattened batch.
    return pixels.reshape(-1, 3).index_select(0, source_indices.flatten()).view_as(pixels)


def _crop_and_flip(images: Tensor) -> Tensor:
    """Resize a random crop of at least a quarter of the area to the full size, and mirror it with probability 0.5."""
    size = images.shape[-1]
    area, aspect, x_position, y_position, flip = torch.rand(5, len(images), 1, 1, device=images.device)
    side = (0.25 + 0.75 * area).sqrt()
    stretch = ((aspect - 0.5) * math.log(4 / 3)).exp()
    width = (side * stretch).clamp(max=1)
    height = (side / stretch).clamp(max=1)
    centers = (torch.arange(size, device=images.device) * 2 + 1) / size - 1  # Pixel centers, between -1 and 1.
    x = centers * torch.where(flip < 0.5, -width, width) + (2 * x_position - 1) * (1 - width)
    y = centers[:, None] * height + (2 * y_position - 1) * (1 - height)
    # Clamping to the outermost pixel centers is equivalent to padding_mode="border", which a Mac may not support.
    grid = torch.stack(torch.broadcast_tensors(x, y), dim=-1).clamp(1 / size - 1, 1 - 1 / size)
    return functional.grid_sample(images, grid, align_corners=False).contiguous(memory_format=torch.channels_last)
