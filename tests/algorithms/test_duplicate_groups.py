import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hf_coreset.algorithms.duplicate_groups import find_exact_originals


@given(st.lists(st.integers(0, 5), min_size=1, max_size=20), st.data())
def test_exact_original_is_first_row_in_order_with_equal_hash(hashes, data):
    order = data.draw(st.permutations(range(len(hashes))))
    expected = [next(row for row in order if hashes[row] == row_hash) for row_hash in hashes]
    assert find_exact_originals(np.array(hashes), np.array(order)).tolist() == expected
