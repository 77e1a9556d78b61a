"""Compare `gradient_norms` with a loop and with `vmap(grad)` at its best chunk size, in float32 images per second."""

import statistics
from argparse import ArgumentParser
from functools import partial
from typing import NamedTuple

import torch
from transformers import (
    AutoModelForImageClassification,
    Dinov2Config,
    PreTrainedConfig,
    SwinConfig,
    TimmWrapperConfig,
    ViTConfig,
)

from benchmarks.peers import compute_norms_with_loop, compute_norms_with_vmap
from benchmarks.tables import print_header, print_row
from benchmarks.timing import DEVICE, ON_GPU, measure_median_seconds, print_hardware
from hf_coreset import gradient_norms
from hf_coreset.gradients.isolation import use_exact_evaluation


class Case(NamedTuple):
    name: str
    config: PreTrainedConfig  # The weights are random, because they do not affect the speed.
    image_size: int
    cpu_row_count: int


class Measurement(NamedTuple):
    """Four throughputs in images per second, and the largest relative error of `gradient_norms` against the loop."""

    training: float
    loop: float
    vmap: float
    gradient_norms: float
    relative_error: float


CLASS_COUNT = 10
CHUNK_SIZES = (32, 64, 128, 256, 512) if ON_GPU else (2, 4, 8, 16, 32, 64)
DINOV2_SMALL = {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518}
CASES = [
    Case("ResNet-18", TimmWrapperConfig(architecture="resnet18"), 32, 512),
    Case("ResNet-18", TimmWrapperConfig(architecture="resnet18"), 64, 192),
    Case("ResNet-18", TimmWrapperConfig(architecture="resnet18"), 224, 32),
    Case("ResNet-50", TimmWrapperConfig(architecture="resnet50"), 64, 96),
    Case("ResNet-50", TimmWrapperConfig(architecture="resnet50"), 224, 16),
    Case("DINOv2-small", Dinov2Config(**DINOV2_SMALL), 112, 48),
    Case("DINOv2-small", Dinov2Config(**DINOV2_SMALL), 224, 16),
    Case("ViT-B/16", ViTConfig(), 224, 8),
    Case("MobileNetV3-small", TimmWrapperConfig(architecture="mobilenetv3_small_100"), 64, 512),
    Case("Swin-T", SwinConfig(), 224, 12),
]


def build_model(config):
    torch.manual_seed(0)
    config.num_labels = CLASS_COUNT
    model = AutoModelForImageClassification.from_config(config).to(DEVICE)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.02 * torch.randn_like(parameter))
    return model


def measure_case(case, chunk_sizes):
    """Return the `Measurement` of `case`. `vmap` tries `chunk_sizes` in ascending order until it gets slower."""
    model = build_model(case.config)
    row_count = min(2048, 16 * case.cpu_row_count) if ON_GPU else case.cpu_row_count
    pixels = torch.randn(row_count, 3, case.image_size, case.image_size, device=DEVICE)
    labels = torch.randint(CLASS_COUNT, (row_count,), device=DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)

    def measure_throughput(function, batch_size, repeat_count=3):
        seconds = measure_median_seconds(lambda: function(pixels[:batch_size], labels[:batch_size]), repeat_count)
        return batch_size / seconds

    def compute_norms(pixels, labels):
        return gradient_norms(model, {"pixel_values": pixels}, labels)

    def run_training_step(pixels, labels):
        model.train()(pixel_values=pixels, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    with use_exact_evaluation(model):
        norms_throughput = measure_throughput(compute_norms, row_count)
        expected_norms = compute_norms_with_loop(model, pixels[:4], labels[:4])
        relative_error = (compute_norms(pixels, labels)[:4] / expected_norms - 1).abs().max().item()
        loop_throughput = measure_throughput(partial(compute_norms_with_loop, model), min(row_count, 8))
        vmap_throughput = 0.0
        for chunk_size in (size for size in chunk_sizes if size <= row_count):
            chunk_throughput = measure_throughput(
                partial(compute_norms_with_vmap, model, chunk_size=chunk_size), chunk_size, 2
            )
            if chunk_throughput < 0.95 * vmap_throughput:
                break
            vmap_throughput = max(vmap_throughput, chunk_throughput)
        training_throughput = measure_throughput(run_training_step, min(row_count, 64), 2)
    return Measurement(training_throughput, loop_throughput, vmap_throughput, norms_throughput, relative_error)


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run only the models whose name contains this text")
    parser.add_argument("--no-vmap", action="store_true", help="skip `vmap(grad)`, which takes longest")
    arguments = parser.parse_args()
    print_hardware()
    print_header(
        "Model", "Training", "Loop", "`vmap(grad)`", "`gradient_norms`", "Against the faster peer", "Epochs", "Error"
    )
    speedups = []
    for case in (case for case in CASES if arguments.only in case.name):
        result = measure_case(case, () if arguments.no_vmap else CHUNK_SIZES)
        speedups.append(result.gradient_norms / max(result.loop, result.vmap))
        throughputs = (result.training, result.loop, result.vmap, result.gradient_norms)
        print_row(
            f"{case.name}, {case.image_size} px",
            *(f"{throughput:,.1f}" for throughput in throughputs),
            f"{speedups[-1]:.1f}x",
            f"{result.training / result.gradient_norms:.2f}",
            f"{result.relative_error:.0e}",
        )
    print(f"\nGeometric mean: {statistics.geometric_mean(speedups):.1f}x")


if __name__ == "__main__":
    main()
