"""Measure the time and peak memory of the duplicate search, on synthetic features, memory-mapped as in a run."""

import resource
import sys
import tempfile
import time
from argparse import ArgumentParser

import numpy as np

from benchmarks.tables import print_header, print_row
from hf_coreset.algorithms.duplicate_search import MAX_DISTANCE_RATIOS, propose_pairs, whiten_features
from hf_coreset.algorithms.features import NormalizedFeatures

CLASS_COUNT = 1000
FEATURE_WIDTH = 768
FACTOR_COUNT = 256
BLOCK_SIZE = 10_000
PAIRS_PER_BLOCK = 100


def write_features(file, row_count):
    """Write classes of correlated features. In every block, the first rows are noisy duplicates of the next ones."""
    rng = np.random.default_rng(0)
    mixing_matrix = rng.standard_normal((FACTOR_COUNT, FEATURE_WIDTH), np.float32)
    mixing_matrix = (mixing_matrix / np.arange(1, FACTOR_COUNT + 1)[:, None] ** 0.5).astype(np.float32)
    centers = rng.standard_normal((CLASS_COUNT, FACTOR_COUNT), np.float32)
    for _ in range(row_count // BLOCK_SIZE):
        labels = rng.integers(CLASS_COUNT, size=BLOCK_SIZE)
        factors = centers[labels] + rng.standard_normal((BLOCK_SIZE, FACTOR_COUNT), np.float32)
        noise = 0.3 * rng.standard_normal((PAIRS_PER_BLOCK, FACTOR_COUNT), np.float32)
        factors[:PAIRS_PER_BLOCK] = factors[PAIRS_PER_BLOCK : 2 * PAIRS_PER_BLOCK] + noise
        file.write((factors @ mixing_matrix).astype(np.float16).tobytes())
    file.flush()


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help=f"a multiple of {BLOCK_SIZE}")
    row_count = parser.parse_args().rows
    with tempfile.TemporaryFile() as file:
        write_features(file, row_count)
        features = np.memmap(file, np.float16, "r", shape=(row_count, FEATURE_WIDTH))
        start_time = time.perf_counter()
        vectors = whiten_features(NormalizedFeatures(features, np.arange(row_count)))
        pairs = propose_pairs(vectors, MAX_DISTANCE_RATIOS[0]).pairs
        seconds = time.perf_counter() - start_time
    first, second = np.unique(np.sort(pairs, axis=1), axis=0).T
    is_planted = (first % BLOCK_SIZE < PAIRS_PER_BLOCK) & (second - first == PAIRS_PER_BLOCK)
    recall = is_planted.sum() / (row_count // BLOCK_SIZE * PAIRS_PER_BLOCK)
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print_header("Rows", "Seconds", "Peak memory, with the mapped features", "Planted pairs proposed")
    print_row(f"{row_count:,}", f"{seconds:.0f}", f"{peak_bytes / 1e9:.1f} GB", f"{recall:.1%}")


if __name__ == "__main__":
    main()
