"""The DU window and the epochs of the snapshot passes, as functions of the number of epochs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hf_coreset.algorithms.scores import get_history_scores, get_snapshot_fields
from hf_coreset.errors import CoresetError

PAPER_WINDOW = 10  # He et al. (2024).
PAPER_SCORE_EPOCH = 20  # Paul et al. (2021).
MIN_HISTORY_EPOCHS = 3
SNAPSHOT_FRACTIONS = (0.25, 0.5, 0.75)  # Of the epochs up to `PAPER_SCORE_EPOCH`.


@dataclass(frozen=True)
class Schedule:
    window: int
    score_epochs: tuple[int, ...]  # Ascending. Empty if no requested score needs a snapshot pass.


def get_default_window(epochs: int) -> int:
    return PAPER_WINDOW if epochs > PAPER_WINDOW else max(2, epochs // 2)


def get_default_score_epochs(epochs: int) -> tuple[int, ...]:
    """Return the epochs over which EL2N and GraNd are averaged. One snapshot of one training is mostly noise."""
    span = min(max(1, epochs), PAPER_SCORE_EPOCH)
    return tuple(sorted({math.ceil(fraction * span) for fraction in SNAPSHOT_FRACTIONS}))


def to_score_epochs(score_epoch: int | Sequence[int] | None) -> tuple[int, ...]:
    """Return the distinct epochs in `score_epoch`, in ascending order."""
    if score_epoch is None:
        return ()
    return tuple(sorted(set(score_epoch))) if isinstance(score_epoch, Sequence) else (score_epoch,)


def plan_schedule(
    epochs: int, scores: Sequence[str], window: int | None, score_epoch: int | Sequence[int] | None
) -> Schedule:
    """Resolve the defaults of `window` and `score_epoch`, and reject values that do not fit into `epochs`."""
    history_scores = " and ".join(get_history_scores(scores))
    if history_scores and epochs < MIN_HISTORY_EPOCHS:
        raise CoresetError(
            f"Computing {history_scores} needs at least {MIN_HISTORY_EPOCHS} complete epochs, "
            f"but training has {epochs}. Raise epochs, or remove {history_scores} from scores."
        )
    window = get_default_window(epochs) if window is None else window
    if history_scores and not 2 <= window < epochs:
        raise CoresetError(f"With {epochs} epochs, window must be from 2 to {epochs - 1}, but it is {window}.")
    if not get_snapshot_fields(scores):
        return Schedule(window, ())
    score_epochs = to_score_epochs(score_epoch) or get_default_score_epochs(epochs)
    for epoch in score_epochs:
        if not 0 <= epoch <= epochs:
            raise CoresetError(f"With {epochs} complete epochs, score_epoch must be from 0 to {epochs}, not {epoch}.")
    return Schedule(window, score_epochs)


def get_recorded_epochs(completed_epochs: int, scores: Sequence[str], score_epochs: Sequence[int]) -> set[int]:
    """Return the epochs that have a record file after `completed_epochs` epochs."""
    snapshot_epochs = {epoch for epoch in score_epochs if epoch <= completed_epochs}
    return snapshot_epochs | set(range(1, completed_epochs + 1) if get_history_scores(scores) else ())
