"""The frozen backbone whose features the audit, selection and `--probe` use."""

import copy
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModel

from hf_coreset.devices import start_processes
from hf_coreset.images.allocator import retain_freed_memory
from hf_coreset.images.image_model import ImageModel
from hf_coreset.images.normalization import load_normalization
from hf_coreset.images.pretrained import load_config, load_weights, resolve_model_revision
from hf_coreset.options import MachineOptions
from hf_coreset.storage import compute_digest

# benchmarks/backbones.py compares these.
STRONG_BACKBONE = "facebook/dinov2-small"
FAST_BACKBONE = "timm/mobilenetv3_large_100.ra_in1k"
MAX_CPU_ROWS_FOR_STRONG_BACKBONE = 20_000
CONVOLUTIONAL_SIZE = 128  # Larger than for fine-tuning, because a frozen network cannot adapt to small images.

FEATURES_VERSION = 1  # Part of the cache keys. Increment it when a backbone would produce other values.
CPU_BATCH_SIZE = 16  # The activations of a small batch fit into the CPU cache.
GPU_BATCH_SIZE = 64
MAX_FLOAT16 = torch.finfo(torch.float16).max  # Features are stored as float16.
FOLDING_TOLERANCE = 1e-4  # Relative to the norm of the features.


def choose_default_backbone(row_count: int, on_cpu: bool) -> tuple[str, int]:
    """Return the model name and the image size in pixels."""
    if on_cpu and row_count > MAX_CPU_ROWS_FOR_STRONG_BACKBONE:
        return FAST_BACKBONE, CONVOLUTIONAL_SIZE
    return STRONG_BACKBONE, 154 if on_cpu else 224


class Encoder(ImageModel):
    """Maps each image to one feature vector."""

    def forward(self, pixels: Tensor) -> Tensor:
        output = self.run_model(pixels)
        states = output.last_hidden_state
        if hasattr(getattr(self.model, "embeddings", None), "cls_token"):
            # This follows DINOv2's linear evaluation. The pooler of such a model is often untrained.
            return torch.cat([states[:, 0].float(), states[:, 1:].float().mean(1)], dim=1)
        if (pooled := output.get("pooler_output")) is not None:
            return pooled.flatten(1).float()
        return states.float().mean(1 if states.ndim == 3 else (2, 3))


@dataclass
class Backbone:
    """An `Encoder` on its device, callable on NumPy arrays."""

    name: str
    revision: str | None
    encoder: Encoder
    width: int  # The length of a feature vector.

    @property
    def size(self) -> int:
        return self.encoder.size

    @property
    def key(self) -> str:
        """The cache key of the features. It omits `name`, so that a local model directory can move."""
        normalization = [buffer.tolist() for buffer in self.encoder.normalization.buffers()]
        return compute_digest(FEATURES_VERSION, self.revision, self.size, normalization)

    @torch.inference_mode()
    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """Return the features, of shape (N, width), for uint8 `pixels` of shape (N, size, size, 3)."""
        device = self.encoder.model.device
        batches = torch.tensor(pixels, device=device).split(CPU_BATCH_SIZE if device.type == "cpu" else GPU_BATCH_SIZE)
        features = torch.cat([self.encoder(batch.permute(0, 3, 1, 2).float()) for batch in batches])
        return features.clamp(-MAX_FLOAT16, MAX_FLOAT16).cpu().numpy()


def load_backbone(name: str, size: int | None, options: MachineOptions, revision: str | None = None) -> Backbone:
    """Load any image model without its head or text encoder. `revision` defaults to the current one."""
    revision = revision or resolve_model_revision(name)
    config = load_config(name, revision)
    if hasattr(config, "mask_ratio"):
        config.mask_ratio = 0.0  # A masked autoencoder would mask random patches.
    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(0)  # Seeds `sample`, and any layer that the checkpoint lacks.
        model = load_weights(AutoModel, name, revision, config)
        encoder = Encoder(getattr(model, "vision_model", model), load_normalization(name, revision, config)).eval()
        encoder.resolve_size(name, size, CONVOLUTIONAL_SIZE, "--feature-size")
        sample = 255 * torch.rand(1, 3, encoder.size, encoder.size)
        encoder = _fold_batch_norms(encoder, sample)
        width = encoder(sample).shape[1]
    device = start_processes(options).device
    if device.type == "cpu":
        retain_freed_memory()
    # bf16 would change the features of a depthwise network, such as MobileNet, by about 10%.
    if encoder.is_faster_in_bf16(device.type == "cpu") and not encoder.is_depthwise():
        encoder.model.to(torch.bfloat16)
    encoder = nn.utils.convert_conv2d_weight_memory_format(encoder.to(device), torch.channels_last)
    return Backbone(name, revision, encoder, width)


def _fold_batch_norms(model: Encoder, sample: Tensor) -> Encoder:
    """Return a folded copy of the eval-mode `model`, or `model` itself if folding changes the output for `sample`.

    Folding BatchNorm layers into the preceding convolutions saves about a quarter of a frozen MobileNet's time.
    The check is needed because layers are paired in definition order, and some architectures call them in another.
    """
    if not _find_foldable_pairs(model):
        return model
    folded = copy.deepcopy(model)
    for convolution, name, norm in _find_foldable_pairs(folded):
        convolution.weight, convolution.bias = nn.utils.fuse_conv_bn_weights(
            convolution.weight, convolution.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        folded.set_submodule(name, getattr(norm, "act", nn.Identity()))  # timm's BatchNorm includes the activation.
    expected = model(sample)
    return folded if torch.dist(folded(sample), expected) <= FOLDING_TOLERANCE * expected.norm() else model


def _find_foldable_pairs(model: nn.Module) -> list[tuple[nn.Conv2d, str, Any]]:
    """Return each convolution that precedes a BatchNorm, with that BatchNorm's name and module."""
    return [
        (convolution, name, norm)
        for (_, convolution), (name, norm) in pairwise(model.named_modules())
        if isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d)
        if convolution.out_channels == norm.num_features and norm.track_running_stats
    ]
