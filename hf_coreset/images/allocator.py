"""A glibc allocator setting that speeds up training steps on a CPU. benchmarks/cpu_step.py measures it."""

import ctypes
import platform

# From glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3


def retain_freed_memory() -> None:
    """Stop glibc from releasing a step's activations, which costs the next step one page fault for every 4 kB."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(M_TRIM_THRESHOLD, 2**30)
