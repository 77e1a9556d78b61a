"""The `drop_reason` column: why a coreset does not contain a row."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hf_coreset.algorithms.flags import DROPPED_FIRST, Action
from hf_coreset.runs.layout import DEFAULT_CORESET_NAME, add_coreset_suffix
from hf_coreset.runs.score_table import DROP_REASON_COLUMN
from hf_coreset.runs.state import RunState
from hf_coreset.selection.config import SelectionConfig
from hf_coreset.selection.inputs import SelectionInputs
from hf_coreset.selection.run_scores import RunScores

# By code. Code 0 is a kept row.
DROP_REASONS = (None, *(flag.name.lower() for flag in DROPPED_FIRST), "decision", "unscored", "low_priority")
_REASON_NAMES = pa.array(DROP_REASONS, pa.string())


def compute_drop_reasons(run: RunState, name: str | None) -> pa.Array:
    """Return the reason of each training row for the coreset `name`: null if it is kept, or if there is no coreset."""
    return _REASON_NAMES.take(compute_drop_reason_codes(run, name))


def compute_drop_reason_codes(run: RunState, name: str | None) -> np.ndarray:
    """Return `compute_drop_reasons` as indices into `DROP_REASONS`."""
    mask = run.get_coreset_mask(name)
    if mask is None:
        return np.zeros(len(run.table), np.int8)
    column = add_coreset_suffix(DROP_REASON_COLUMN, name, "_")
    if run.table.has_column(column):
        codes = pc.index_in(run.table.arrow[column], _REASON_NAMES).fill_null(0).to_numpy().astype(np.int8)
        has_same_decisions = np.array_equal(codes == DROP_REASONS.index("decision"), run.table.actions == Action.DROP)
        if has_same_decisions and np.array_equal(codes == 0, mask):
            return codes
    return _derive_codes(run, name, mask)


def record_drop_reasons(run: RunState, name: str, mask: np.ndarray) -> RunState:
    """Return `run` with the reasons of its coreset `name`, which was just selected as `mask`, in the score table.

    A later audit or training changes the flags but not the coreset, so its reasons could no longer be derived.
    """
    reasons = _REASON_NAMES.take(_derive_codes(run, name, mask))
    return run.replace_columns({add_coreset_suffix(DROP_REASON_COLUMN, name, "_"): reasons})


def _derive_codes(run: RunState, name: str | None, mask: np.ndarray) -> np.ndarray:
    scores = _OfflineRunScores(run, name)
    options = run.manifest.coresets[name or DEFAULT_CORESET_NAME].selection_options
    config = SelectionConfig.from_options(options, scores.get_numeric_columns(), can_clean=True)
    inputs = SelectionInputs(scores, config)
    codes = np.full(len(mask), DROP_REASONS.index("low_priority"), np.int8)
    if inputs.flags is not None and _has_flagged_rows_last(inputs, config, mask):
        for flag in DROPPED_FIRST:
            codes[inputs.dropped_first_mask & (inputs.flags == flag)] = DROP_REASONS.index(flag.name.lower())
    codes[~inputs.candidate_mask] = DROP_REASONS.index("unscored")
    codes[inputs.actions == Action.DROP] = DROP_REASONS.index("decision")
    codes[mask] = 0
    return codes


def _has_flagged_rows_last(inputs: SelectionInputs, config: SelectionConfig, mask: np.ndarray) -> bool:
    """Return False if `mask` prefers a flagged row to an unflagged one, and so was selected before the audit."""
    keeps_flagged_row = (mask & inputs.dropped_first_mask).any()
    drops_unflagged_row = (~mask & inputs.allowed_mask & ~inputs.dropped_first_mask).any()
    return config.min_per_class > 0 or not (keeps_flagged_row and drops_unflagged_row)


class _OfflineRunScores(RunScores):
    """Treats a column of the source as complete if the source is missing, so that the run can still be reported."""

    def read_column(self, name: str) -> np.ndarray:
        is_source_column = self.aliases.get(name, name) not in self.columns
        return np.zeros(len(self)) if is_source_column and self.run.dataset.is_missing else super().read_column(name)
