"""Eval-mode records for rows that training samples too rarely to have a DU.

Which rows those are is known only when training ends. Until then, each row below `MIN_TRAINING_RECORDS` is evaluated
after every epoch that missed it, and that record is marked as supplementary.
"""

import numpy as np
from numpy.lib.recfunctions import repack_fields

from hf_coreset.algorithms.dynamics import FORWARD_FIELDS, Dynamics, create_empty_records
from hf_coreset.recording.recorder import merge_records

MIN_TRAINING_RECORDS = 2  # A standard deviation needs two values.
SUPPLEMENTARY_FIELD = "is_supplementary"


def add_supplementary_records(records: np.ndarray, supplementary_records: np.ndarray) -> np.ndarray:
    """Combine one epoch's training `records` with the eval-mode `supplementary_records` of other rows."""
    is_supplementary = ~np.isnan(supplementary_records["probability"])
    combined = np.where(is_supplementary, supplementary_records, records)
    return merge_records([combined, is_supplementary.astype([(SUPPLEMENTARY_FIELD, bool)])])


def count_training_records(dynamics: Dynamics, row_count: int) -> np.ndarray:
    """Return, for each row, the number of epochs in which training sampled it."""
    counts = np.zeros(row_count, np.int32)
    for probability in dynamics.map_field("probability"):
        counts += ~np.isnan(probability)
    for is_supplementary in dynamics.map_field(SUPPLEMENTARY_FIELD):
        counts -= is_supplementary
    return counts


def resolve_supplementary_records(dynamics: Dynamics, training_record_counts: np.ndarray) -> None:
    """Erase the supplementary records of rows that reached `MIN_TRAINING_RECORDS`, and remove the marker field."""
    for epoch, path in dynamics.list_files().items():
        records = np.load(path)
        if SUPPLEMENTARY_FIELD in records.dtype.names:
            is_unneeded = records[SUPPLEMENTARY_FIELD] & (training_record_counts >= MIN_TRAINING_RECORDS)
            records[list(FORWARD_FIELDS)][is_unneeded] = create_empty_records(1, FORWARD_FIELDS)
            fields = [name for name in records.dtype.names if name != SUPPLEMENTARY_FIELD]
            dynamics.write_epoch(epoch, repack_fields(records[fields]))
