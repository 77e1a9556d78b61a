import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_coreset.algorithms.sampling import allocate_counts, rank_within_strata, sample_holdout, sample_stratified

CLASS_SIZES = st.lists(st.integers(0, 40), min_size=1, max_size=7).filter(any)


def make_strata(sizes, seed=0):
    return np.random.default_rng(seed).permutation(np.repeat(np.arange(len(sizes)), sizes))


@given(st.lists(st.tuples(st.integers(0, 50), st.floats(0, 9)), min_size=1, max_size=9), st.floats(0, 1))
def test_allocated_counts_are_exact_and_within_bounds(sizes_and_weights, fraction):
    sizes, weights = map(np.array, zip(*sizes_and_weights, strict=True))
    total = round(fraction * sizes.sum())
    counts = allocate_counts(total, weights, sizes, np.random.default_rng(0))
    assert counts.sum() == total
    assert (counts <= sizes).all()
    assert total < (sizes > 0).sum() or (counts[sizes > 0] > 0).all()


@given(CLASS_SIZES, st.integers(0, 99))
def test_rank_within_strata_matches_direct_count(class_sizes, seed):
    strata = make_strata(class_sizes)
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(strata))
    item_sizes = rng.integers(0, 5, len(strata))
    ranks = rank_within_strata(order, strata, item_sizes)
    for index, item in enumerate(order):
        assert ranks[item] == sum(item_sizes[other] for other in order[:index] if strata[other] == strata[item])


def test_stratified_sample_is_proportional_and_seeded():
    strata = make_strata([200, 50, 0, 10])
    sample, same_seed_sample, other_seed_sample = (sample_stratified(strata, 52, seed).tolist() for seed in (0, 0, 1))
    assert np.bincount(strata[sample]).tolist() == [40, 10, 0, 2]
    assert sample == same_seed_sample == sorted(sample) != other_seed_sample


def test_holdout_without_groups_is_exact_and_stratified():
    strata = make_strata([200, 50, 10, 1])
    holdout = sample_holdout(strata, np.full(len(strata), -1), 52, seed=0)
    assert np.bincount(strata[holdout], minlength=4).tolist() == [40, 10, 2, 0]


@given(CLASS_SIZES, st.integers(1, 30), st.floats(0, 0.9), st.integers(0, 99))
def test_holdout_splits_no_group_and_leaves_every_class_in_training(class_sizes, group_count, fraction, seed):
    strata = make_strata(class_sizes, seed)
    groups = np.random.default_rng(seed).integers(-1, group_count, len(strata))
    is_held_out = np.isin(np.arange(len(strata)), sample_holdout(strata, groups, round(fraction * len(strata)), seed))
    assert set(groups[is_held_out]) & set(groups[~is_held_out]) <= {-1}
    assert set(strata[~is_held_out]) == set(strata)


@pytest.mark.parametrize("seed", range(5))
def test_oversized_group_does_not_change_holdout_size(seed):
    groups = np.concatenate([np.zeros(600, int), 1 + np.arange(400) // 4])
    holdout = sample_holdout(np.arange(1000) // 500, groups, 100, seed)
    assert len(holdout) == 100
    assert 0 not in groups[holdout]


def test_grouped_holdout_is_stratified():
    patient_ids = np.arange(900) // 10
    labels = patient_ids % 3
    assert np.bincount(labels[sample_holdout(labels, patient_ids, 180, seed=0)]).tolist() == [60, 60, 60]


def test_holdout_is_empty_if_every_class_is_one_group():
    strata = make_strata([20, 20])
    assert len(sample_holdout(strata, strata, 8, seed=0)) == 0
