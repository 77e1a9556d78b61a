"""Time scoring and selection on synthetic records of ImageNet-21K's size, which need 15 GB of temporary disk space."""

import time
import tracemalloc
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow
from datasets import Dataset

from hf_coreset import select
from hf_coreset.algorithms.dynamics import FORWARD_FIELDS, Dynamics, create_empty_records
from hf_coreset.algorithms.scores import compute_scores
from hf_coreset.data.score_columns import attach_columns

CLASS_COUNT = 21_841


def write_records(dynamics, labels, epoch_count):
    rng = np.random.default_rng(0)
    records = create_empty_records(len(labels), FORWARD_FIELDS)
    base_margins = rng.standard_normal(len(labels), np.float32)
    for epoch in range(1, epoch_count + 1):
        records["margin"] = base_margins + rng.standard_normal(len(labels), np.float32) + 3 * epoch / epoch_count - 1
        records["probability"] = 1 / (1 + np.exp(-records["margin"]))
        records["predicted"] = np.where(records["margin"] > 0, labels, labels // 2)
        records["probability"][rng.integers(len(labels), size=512)] = np.nan  # The rows that `drop_last` would skip.
        dynamics.write_epoch(epoch, records)


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=14_000_000)
    parser.add_argument("--epochs", type=int, default=90)
    arguments = parser.parse_args()
    labels = np.random.default_rng(1).integers(CLASS_COUNT, size=arguments.rows, dtype=np.int32)
    dataset = Dataset.from_dict({"label": labels})
    with TemporaryDirectory() as directory:
        dynamics = Dynamics(Path(directory))
        write_records(dynamics, labels, arguments.epochs)
        tracemalloc.start()
        start_time = time.perf_counter()
        columns = compute_scores([dynamics], arguments.rows, window=10)
        scoring_seconds = time.perf_counter() - start_time
        coreset = select(attach_columns(dataset, pyarrow.table(columns), None, "label"), keep=0.75)
        selection_seconds = time.perf_counter() - start_time - scoring_seconds
    # tracemalloc tracks NumPy's memory but not Arrow's. The sum of both peaks is an upper bound.
    peak_bytes = tracemalloc.get_traced_memory()[1] + pyarrow.default_memory_pool().max_memory()
    print(
        f"{arguments.rows:,} rows, {arguments.epochs} epochs: scores in {scoring_seconds:.0f} s, {len(coreset):,} rows "
        f"selected in {selection_seconds:.0f} s, at most {peak_bytes / 1e9:.2f} GB beyond the mapped files."
    )


if __name__ == "__main__":
    main()
