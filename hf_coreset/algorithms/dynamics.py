"""The raw records of training: one immutable NumPy file per run and epoch."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hf_coreset.errors import CoresetError
from hf_coreset.storage import replace_atomically, wrap_read_errors

FORWARD_FIELDS = ("probability", "margin", "predicted")  # Recorded in every epoch.
SNAPSHOT_FIELDS = ("el2n", "grand")  # Recorded by the eval-mode pass after each score epoch.


def create_empty_records(row_count: int, fields: tuple[str, ...]) -> np.ndarray:
    """Return `row_count` records that mark unrecorded rows: -1 in `predicted`, and NaN in all other `fields`."""
    dtype = [(field, "<i4" if field == "predicted" else "<f4") for field in fields]
    return np.array([tuple(-1 if field == "predicted" else np.nan for field in fields)], dtype).repeat(row_count)


@dataclass(frozen=True)
class Dynamics:
    """The per-epoch records of one training run, from `load_dynamics` or `CoresetCallback.dynamics`.

    Epochs are numbered from 1. Epoch 0 holds only scores that were taken at initialization.

    Example:
        dynamics = load_dynamics("RUN")[0]
        final_probability = dynamics.read("probability")[-1]
    """

    directory: Path
    run_index: int = 0

    def read(self, field: str) -> np.ndarray:
        """Return one field of the records.

        Args:
            field: "probability", "margin", "predicted", "el2n" or "grand".

        Returns:
            An array of shape (epochs that recorded `field`, rows). A row without a record has NaN, or -1 in
            "predicted".

        Example:
            mean_margin = np.nanmean(dynamics.read("margin"), axis=0)
        """
        columns = self.map_field(field)
        if not columns:
            raise CoresetError(f"No epoch recorded {field!r}; the fields are {FORWARD_FIELDS + SNAPSHOT_FIELDS}.")
        return np.stack(columns)

    def map_field(self, field: str) -> list[np.ndarray]:
        """Return one memory-mapped array for each epoch that recorded `field`."""
        epoch_records = (np.load(path, mmap_mode="r") for path in self.list_files().values())
        return [np.asarray(records[field]) for records in epoch_records if field in records.dtype.names]

    def get_path(self, epoch: int) -> Path:
        return self.directory / f"run-{self.run_index}-epoch-{epoch:04d}.npy"

    def list_files(self) -> dict[int, Path]:
        """Return the existing files by epoch, in ascending order."""
        paths = self.directory.glob(f"run-{self.run_index}-epoch-{'[0-9]' * 4}.npy")
        return dict(sorted((int(path.stem.rpartition("-")[2]), path) for path in paths))

    def write_epoch(self, epoch: int, records: np.ndarray) -> None:
        with replace_atomically(self.get_path(epoch)) as temporary_path:
            np.save(temporary_path, records)

    def check_epochs(self, epochs: Iterable[int], advice: str) -> None:
        """Raise an error with `advice` for the first of `epochs` whose file is missing or truncated.

        Ignoring such a file would silently change DU.
        """
        for path in map(self.get_path, sorted(epochs)):
            with wrap_read_errors(path, advice):
                np.load(path, mmap_mode="r")

    def copy_to(self, target: "Dynamics", row_indices: np.ndarray, row_count: int) -> None:
        """Copy these records to `target`, scattered to `row_indices` of a dataset with `row_count` rows."""
        for epoch, path in self.list_files().items():
            records = np.load(path, mmap_mode="r")
            scattered = create_empty_records(row_count, records.dtype.names)
            scattered[row_indices] = records
            target.write_epoch(epoch, scattered)
