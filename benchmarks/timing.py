"""Select the device, and measure wall time on it."""

import platform
import statistics
import time
from collections.abc import Callable

import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")


def synchronize_device() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def measure_seconds(function: Callable[[], object]) -> float:
    synchronize_device()
    start_time = time.perf_counter()
    function()
    synchronize_device()
    return time.perf_counter() - start_time


def measure_median_seconds(function: Callable[[], object], repeat_count: int = 3) -> float:
    """Return the median duration of `repeat_count` calls of `function`, after one warm-up call."""
    function()
    return statistics.median(measure_seconds(function) for _ in range(repeat_count))


def print_hardware() -> None:
    device_name = torch.cuda.get_device_name() if ON_GPU else f"{platform.machine()} CPU"
    print(f"\n{device_name}, {torch.get_num_threads()} threads, torch {torch.__version__}")
