"""Detection of the prefix of score columns."""

import numpy as np
import pytest
from datasets import Dataset

from hf_coreset.data.score_columns import ScoredDataset

CONTINUOUS_VALUES = np.linspace(0.1, 0.9, 6, dtype=np.float32)
INDICATOR_VALUES = np.array([0, 1, 1, 0, np.nan, 1], np.float32)


@pytest.mark.parametrize(
    ("column", "values", "expected_prefix"),
    [
        ("is_grand", INDICATOR_VALUES, ""),
        ("is_grand", CONTINUOUS_VALUES, ""),
        ("piano_grand", INDICATOR_VALUES, ""),
        ("new_grand", CONTINUOUS_VALUES, "new_"),
        ("newgrand", CONTINUOUS_VALUES, "new"),
        ("iris_du", CONTINUOUS_VALUES, "iris_"),
    ],
)
def test_single_float32_column_sets_the_prefix_only_if_it_can_be_a_score(column, values, expected_prefix):
    dataset = Dataset.from_dict({"label": [0, 1] * 3, column: values})
    assert ScoredDataset(dataset, split=None, prefix=None, label_column=None).prefix == expected_prefix
