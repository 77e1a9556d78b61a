"""`add_score`, which stores a score that the user computed in a run."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from hf_coreset.console import logger, silence_libraries
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import format_command
from hf_coreset.runs.state import RunState
from hf_coreset.runs.store import RunStore, load_run_state
from hf_coreset.runs.user_scores import check_score_name, parse_score_values
from hf_coreset.selection.coresets import refresh_coresets


@silence_libraries()
def add_score(run: str | Path, name: str, values: Any, *, source: str | Path | None = None) -> None:
    """Store your own score in a run, for `--by`, `load_run`, the report, exports and pushed scores.

    A high value means that the row is hard: `--by` keeps the highest values by default. `auto` does not use the score.
    Adding a name again replaces its values, selects the coresets that rank by it again, and rewrites the exports.

    Args:
        run: The run directory.
        name: The score's column name: letters, digits, `_` and `-`. It must differ from every other column.
        values: One number for each row of the training split, in order: a list, a NumPy array, a torch tensor, a
            pandas Series or a `datasets` column. None or NaN marks a row without a score, which `--by` never keeps.
        source: The current location of the source dataset, if it has moved since it was scored.

    Returns:
        None. `load_run` returns the stored values as the column `name`.

    Example:
        add_score("runs/photos", "loss", losses)
        coreset = select("runs/photos", keep=0.5, by="loss")
    """
    state = load_run_state(run, source)
    scores = parse_score_values(values, len(state.table))
    store = RunStore.from_state(state)

    def replace_score(stored_run: RunState) -> RunState:
        check_score_name(stored_run, name)
        old_scores = stored_run.table.user_scores.get(name)
        if old_scores is not None and np.array_equal(old_scores, scores, equal_nan=True):
            return stored_run
        updated_run = stored_run.replace_user_score(name, scores)
        return updated_run if old_scores is None else refresh_coresets(store, updated_run, name)

    store.update_state(replace_score)
    logger.info(f"Stored the score {name!r} for {np.isfinite(scores).sum():,} of {len(scores):,} rows.")
    logger.info(f"Next: {format_command('select', state.directory, '--keep', 0.5, '--by', name)}")


def list_user_scores(previous: RunState | None, output_directory: str | Path | None) -> list[str]:
    """Return the user scores that a run will have if it extends `previous` or continues `output_directory`."""
    names = list(previous.table.user_scores) if previous else []
    if output_directory:
        with suppress(CoresetError):  # It has no finished run.
            names += load_run_state(output_directory).table.user_scores
    return names
