"""Load a run's recorded training dynamics, and verify that they are complete."""

from pathlib import Path

from hf_coreset.algorithms.dynamics import Dynamics
from hf_coreset.algorithms.schedule import get_recorded_epochs
from hf_coreset.errors import CoresetError
from hf_coreset.runs.layout import DYNAMICS_DIRECTORY
from hf_coreset.runs.manifest import Manifest
from hf_coreset.runs.store import RunStore, parse_run_argument


def load_dynamics(run: str | Path) -> list[Dynamics]:
    """Open the per-epoch records from which a run's scores were computed.

    Args:
        run: A run directory, from `score`, `prune` or `CoresetCallback.save`.

    Returns:
        One `Dynamics` for each finished training.

    Example:
        probabilities = load_dynamics("runs/cifar10")[0].read("probability")  # Epochs by rows.
    """
    store = RunStore(parse_run_argument(run))
    trainings = load_finished_dynamics(store.directory, store.load_manifest())
    if not trainings:
        raise CoresetError(f"Expected records in {run}/dynamics, found none. Run `hf-coreset score` first.")
    return trainings


def load_finished_dynamics(run_directory: Path, manifest: Manifest) -> list[Dynamics]:
    """Raise `CoresetError` if a file is missing, because the scores would differ without it."""
    return [_load_training(run_directory, manifest, index) for index in range(len(manifest.timings.runs))]


def count_complete_trainings(run_directory: Path, manifest: Manifest) -> int:
    """Count the leading trainings that are finished and still have all their records."""
    for training_index in range(len(manifest.timings.runs)):
        try:
            _load_training(run_directory, manifest, training_index)
        except CoresetError:
            return training_index
    return len(manifest.timings.runs)


def _load_training(run_directory: Path, manifest: Manifest, training_index: int) -> Dynamics:
    options = manifest.options
    assert options.epochs is not None, "A run with a finished training has resolved options."
    dynamics = Dynamics(run_directory / DYNAMICS_DIRECTORY, training_index)
    epochs = get_recorded_epochs(options.epochs, options.scores, manifest.get_score_epochs())
    dynamics.check_epochs(epochs, "Restore it, or run the same `hf-coreset score` again to record it.")
    return dynamics
