"""Time a step of the default fine-tuning on a CPU, adding one CPU optimization at a time."""

from argparse import ArgumentParser

import torch

from benchmarks.tables import print_header, print_row
from benchmarks.timing import measure_median_seconds, print_hardware
from hf_coreset.console import silence_libraries
from hf_coreset.images.allocator import retain_freed_memory
from hf_coreset.images.networks import build_network
from hf_coreset.images.small_convolutions import SmallConv2d, patch_small_convolutions
from hf_coreset.options import TrainingOptions
from hf_coreset.training.trainer import add_augmentation

CLASS_COUNT = 10


@silence_libraries()
def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    step_count = parser.parse_args().steps
    options = TrainingOptions()
    network = build_network(options, CLASS_COUNT, seed=0)
    for layer in network.modules():
        if isinstance(layer, SmallConv2d):
            layer.__class__ = torch.nn.Conv2d
    model = add_augmentation(network, options).train()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    pixels = torch.randint(256, (options.batch_size, network.size, network.size, 3), dtype=torch.uint8)
    labels = torch.randint(CLASS_COUNT, (options.batch_size,))

    def run_step():
        torch.nn.functional.cross_entropy(model(pixels), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    def print_step_time(title):
        print_row(title, f"{1000 * measure_median_seconds(run_step, step_count):.1f}")

    print_hardware()
    print_header("Optimization", "Milliseconds per step")
    print_step_time("None")
    retain_freed_memory()
    print_step_time("`retain_freed_memory`")
    patch_small_convolutions(network)
    print_step_time("and `patch_small_convolutions`")


if __name__ == "__main__":
    main()
