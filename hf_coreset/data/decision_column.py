"""The `decision` column of a scored dataset: `keep`, `drop` or null for each row."""

from collections.abc import Callable, Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hf_coreset.algorithms.flags import Action
from hf_coreset.algorithms.scores import SCORE_NAMES

DECISION_COLUMN = "decision"
FALLBACK_DECISION_COLUMN = "coreset_decision"  # Used if the source already has a `decision` column.
DECISION_VALUES = [None if action is Action.NONE else action.name.lower() for action in Action]
ColumnReader = Callable[[str], pa.ChunkedArray]


def is_decision_column(name: str, column_names: Collection[str], read: ColumnReader) -> bool:
    """Return whether `name` was added by this package: it has the prefix of a score, and only decision values."""
    suffixes = (FALLBACK_DECISION_COLUMN, DECISION_COLUMN)
    prefixes = [name.removesuffix(suffix) for suffix in suffixes if name.endswith(suffix)]
    if not any(prefix + score in column_names for prefix in prefixes for score in SCORE_NAMES):
        return False
    column = read(name)
    return not pa.types.is_nested(column.type) and set(pc.unique(column).to_pylist()) <= set(DECISION_VALUES)


def read_actions(column_names: Collection[str], read: ColumnReader, prefix: str, row_count: int) -> np.ndarray:
    """Return each row's `Action`, which is `Action.NONE` throughout if there is no decision column."""
    for name in (prefix + FALLBACK_DECISION_COLUMN, prefix + DECISION_COLUMN):
        if name in column_names and is_decision_column(name, column_names, read):
            return pc.index_in(read(name).cast(pa.string()), pa.array(DECISION_VALUES)).to_numpy().astype(np.int8)
    return np.zeros(row_count, np.int8)
