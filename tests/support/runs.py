"""Edit a stored run directly, to set up findings that a tiny model cannot produce reliably."""

from pathlib import Path

import pyarrow as pa

from hf_coreset.runs.store import RunStore


def set_flags(run, flags_by_row):
    """Replace the audit flags of `run`, as a new audit would."""

    def replace_flags(state):
        flags = [flags_by_row.get(row) for row in range(len(state.table))]
        return state.replace_columns({"audit_flag": pa.array(flags, pa.string())})

    RunStore(Path(run)).update_state(replace_flags)
