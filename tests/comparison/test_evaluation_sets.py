import numpy as np

from hf_coreset.comparison.evaluation_sets import merge_groups


def test_groups_merge_transitively_across_groupings():
    group_ids = merge_groups([np.array([5, 5, -1, -1, -1, 7]), np.array([-1, 0, 0, -1, 1, 1])])
    assert group_ids.tolist() == [0, 0, 0, 1, 2, 2]
