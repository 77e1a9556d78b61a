"""Compare the disk space, memory and time of `--stream` and `--no-stream`, against the tests' mock Hub on loopback.

The images are synthetic JPEGs of ImageNet's typical size. The model is tiny, so that reading dominates: a real model
adds the same time to both modes. Each mode starts with empty caches, and each command is a new process.
"""

import io
import os
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import datasets
import numpy as np
import psutil
import transformers
from PIL import Image

from benchmarks.tables import print_header, print_row
from benchmarks.timing import print_hardware
from tests.support.mock_hub import MockHub, compute_blob_id

MB = 1e6
GB = 1e9
CLASS_COUNT = 10
FEATURE_WIDTH = 384  # As in the default backbone.
HUB_SHARD_BYTES = 500 * MB  # The shard size that `datasets` pushes.
IMAGENET_ROW_COUNTS = {"ImageNet-1K": 1_281_167, "ImageNet-21K": 13_153_500}


@dataclass
class Cost:
    """The resources that one command used. Sizes are in bytes."""

    seconds: float
    peak_disk: int
    final_disk: int
    peak_memory: int


def create_shard(seed, row_count):
    """Return the content of a Parquet file with `row_count` images."""
    rng = np.random.default_rng(seed)
    noise = rng.integers(0, 46, (375, 500, 3), np.uint8)
    images = []
    for _ in range(row_count):
        coarse_image = Image.fromarray(rng.integers(0, 210, (9, 12, 3), np.uint8))
        pixels = np.asarray(coarse_image.resize((500, 375), Image.Resampling.BILINEAR)) + noise
        jpeg_buffer = io.BytesIO()
        Image.fromarray(pixels).save(jpeg_buffer, "JPEG", quality=95)
        images.append({"bytes": jpeg_buffer.getvalue(), "path": None})
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(num_classes=CLASS_COUNT))
    shard = datasets.Dataset.from_dict({"image": images, "label": rng.integers(CLASS_COUNT, size=row_count)}, features)
    parquet_buffer = io.BytesIO()
    shard.to_parquet(parquet_buffer)
    return parquet_buffer.getvalue()


def measure_disk_usage(directory):
    """Return the bytes of all files under `directory`. A file with several hard links counts once."""
    sizes_by_inode = {}
    for parent, _, names in os.walk(directory):
        for name in names:
            with suppress(OSError):
                metadata = Path(parent, name).lstat()
                sizes_by_inode[metadata.st_ino] = metadata.st_size
    return sum(sizes_by_inode.values())


def measure_command(hub, directory, *arguments):
    """Run `hf-coreset` with `arguments`. The memory excludes mapped files, which the kernel can evict at any time."""
    environment = os.environ | hub.get_environment()
    environment |= {"HF_HOME": str(Path(directory, "home")), "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-m", "hf_coreset", *map(str, arguments)]
    peak_disk = 0
    peak_memory = 0
    start_time = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)
        while process.poll() is None:
            memory = process.memory_info()
            peak_disk = max(peak_disk, measure_disk_usage(directory))
            peak_memory = max(peak_memory, memory.rss - memory.shared)
            time.sleep(0.05)
        log.seek(0)
        assert process.returncode == 0, log.read()
    seconds = time.perf_counter() - start_time
    final_disk = measure_disk_usage(directory)
    return Cost(seconds, max(peak_disk, final_disk), final_disk, peak_memory)


def measure_mode(hub, repo_id, model, mode):
    """Return the `Cost` of each command under the flag `mode`. `push` precedes the export, so it reads the source."""
    flags = ["--model", model, "--feature-model", model, "--feature-size", 64, "--image-size", 64, "--epochs", 3]
    with tempfile.TemporaryDirectory() as directory:
        run = Path(directory, "run")
        costs = {"score": measure_command(hub, directory, "score", repo_id, mode, "--output-dir", run, *flags)}
        if mode == "--stream":
            measure_command(hub, directory, "select", run, "--keep", 0.5, "--no-export")
            costs["push"] = measure_command(hub, directory, "push", run, repo_id.replace("others/", "me/"))
        costs["select"] = measure_command(hub, directory, "select", run, "--keep", 0.5)
    return costs


def print_estimates(small_costs, large_costs, extra_row_count, bytes_per_image):
    """Extrapolate to ImageNet from the difference between two dataset sizes, which cancels the startup cost."""
    seconds_per_row = [
        (large_costs[name].seconds - small_costs[name].seconds) / extra_row_count for name in ("score", "select")
    ]
    stored_bytes_per_row = (large_costs["score"].final_disk - small_costs["score"].final_disk) / extra_row_count
    print(f"\nEstimates for {bytes_per_image / 1e3:.0f} kB per image, with {stored_bytes_per_row / 1e3:.1f} kB stored.")
    print_header("Training split", "Download", "Disk to score", "A 50% export adds", "Time to score", "Time to export")
    for name, row_count in IMAGENET_ROW_COUNTS.items():
        download_bytes = row_count * bytes_per_image
        sizes = download_bytes, row_count * stored_bytes_per_row + 4 * HUB_SHARD_BYTES, download_bytes / 2
        durations = (f"{row_count * seconds / 3600:.1f} h" for seconds in seconds_per_row)
        print_row(name, *(f"{size / GB:,.0f} GB" for size in sizes), *durations)


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shards", type=int, nargs=2, default=[6, 24], help="shards of the small and the large dataset"
    )
    parser.add_argument("--rows", type=int, default=120, help="rows per shard")
    parser.add_argument("--megabytes-per-second", type=float, default=100, help="speed limit of each download")
    arguments = parser.parse_args()
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    small_count, large_count = arguments.shards
    shards = [create_shard(index, arguments.rows) for index in range(large_count)]
    shard_bytes = max(map(len, shards))
    hub = MockHub()
    hub.bytes_per_second = arguments.megabytes_per_second * MB
    for count in arguments.shards:
        hub.add_repo(f"others/of-{count}", {f"data/train-{index:05d}.parquet": shards[index] for index in range(count)})
    for shard in shards:
        compute_blob_id(shard)  # Fill the mock Hub's hash cache, so that hashing does not count toward a command.

    cases = [("--stream", small_count), ("--stream", large_count), ("--no-stream", large_count)]
    with tempfile.TemporaryDirectory() as model:
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16, 32, FEATURE_WIDTH], depths=[1] * 4)
        transformers.ResNetForImageClassification(config).save_pretrained(model)
        results = [measure_mode(hub, f"others/of-{count}", model, mode) for mode, count in cases]

    print_hardware()
    print_header(
        "Mode", f"Shards of {shard_bytes / MB:.0f} MB", "Command", "Time", "Peak disk", "Final disk", "Peak memory"
    )
    for (mode, count), costs in zip(cases, results, strict=True):
        for name, cost in costs.items():
            sizes = cost.peak_disk, cost.final_disk, cost.peak_memory
            print_row(f"`{mode}`", count, name, f"{cost.seconds:.1f} s", *(f"{size / MB:,.0f} MB" for size in sizes))
    small_costs, large_costs, download_costs = results
    temporary_shard_count = max(cost.peak_disk - cost.final_disk for cost in large_costs.values()) / shard_bytes
    streaming_seconds = sum(large_costs[name].seconds for name in download_costs)
    time_ratio = streaming_seconds / sum(cost.seconds for cost in download_costs.values())
    print(f"\nWith --stream, peak disk usage exceeds the final usage by {temporary_shard_count:.1f} shards.")
    print(f"Scoring and exporting take {time_ratio:.2f} times as long as with --no-stream.")
    print_estimates(
        small_costs, large_costs, (large_count - small_count) * arguments.rows, shard_bytes / arguments.rows
    )


if __name__ == "__main__":
    main()
