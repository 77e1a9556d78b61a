"""Seeded stratified sampling. A row's stratum is its class, or the rarest of its classes."""

import numpy as np


def allocate_counts(
    total: int, weights: np.ndarray, sizes: np.ndarray, rng: np.random.Generator, minimums: np.ndarray | None = None
) -> np.ndarray:
    """Divide `total` among strata in proportion to `weights`, by the largest remainder method.

    No stratum gets more than its entry in `sizes`, nor less than that in `minimums` (default: 1) if all minimums fit.
    """
    minimums = np.minimum(sizes, 1) if minimums is None else minimums
    minimums = minimums if minimums.sum() <= total else np.zeros_like(sizes)
    weights = np.maximum(weights, weights.max() * 1e-6) if weights.any() else np.ones(len(sizes))
    low = 0.0
    high = float((sizes / weights).max()) * 2
    for _ in range(100):  # Bisect the scale at which the clipped quotas sum to `total`.
        scale = (low + high) / 2
        if np.clip(scale * weights, minimums, sizes).sum() < total:
            low = scale
        else:
            high = scale
    quotas = np.clip(high * weights, minimums, sizes)
    counts = quotas.astype(np.int64)
    remainder_order = np.lexsort((rng.random(len(sizes)), counts - quotas))
    counts[remainder_order[: total - counts.sum()]] += 1
    return counts


def rank_within_strata(order: np.ndarray, strata: np.ndarray, sizes: np.ndarray | None = None) -> np.ndarray:
    """Return, for each item, how many rows of its stratum precede it in `order`. Items have `sizes` rows, or one."""
    sizes = np.ones(len(strata), np.int64) if sizes is None else sizes
    order = order[np.argsort(strata[order], kind="stable")]
    totals = np.bincount(strata, sizes).astype(np.int64)
    offsets = np.empty(len(strata), np.int64)
    offsets[order] = np.cumsum(sizes[order]) - sizes[order]
    return offsets - (np.cumsum(totals) - totals)[strata]


def interleave_strata(ranks: np.ndarray, strata: np.ndarray, budgets: np.ndarray) -> np.ndarray:
    """Return an order that consumes all strata's `budgets` at the same rate. Rows within a budget come first."""
    return np.argsort((ranks + 0.5) / (budgets[strata] + 0.25), kind="stable")


def sample_stratified(strata: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return `count` sorted indices that cover the same fraction of every stratum."""
    rng = np.random.default_rng(seed)
    sizes = np.bincount(strata, minlength=1)
    ranks = rank_within_strata(rng.permutation(len(strata)), strata)
    return np.flatnonzero(ranks < allocate_counts(count, sizes, sizes, rng)[strata])


def sample_holdout(strata: np.ndarray, groups: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return the indices of a stratified sample of complete `groups`, as close to `count` rows as they allow.

    Group -1 means no group. Every stratum reserves one group for training, so the sample can be empty.
    """
    rng = np.random.default_rng(seed)
    group_keys = np.where(groups < 0, -1 - np.arange(len(groups)), groups)
    _, group_indices, sizes = np.unique(group_keys, return_inverse=True, return_counts=True)
    # A group belongs to the smallest stratum in which it has a row.
    rarest_first = np.lexsort((strata, np.bincount(strata)[strata]))
    _, first_indices = np.unique(group_indices[rarest_first], return_index=True)
    group_strata = strata[rarest_first[first_indices]]
    stratum_sizes = np.bincount(group_strata, sizes).astype(np.int64)
    is_too_large = sizes > np.maximum(1, stratum_sizes[group_strata] * count / len(strata))
    order = np.lexsort((rng.random(len(sizes)), is_too_large))

    last_ranks = np.zeros(strata.max() + 1, np.int64)  # The index in `order` of each stratum's last group.
    np.maximum.at(last_ranks, strata, np.argsort(order)[group_indices])
    reserved_groups = order[last_ranks[np.unique(strata)]]
    available_sizes = np.where(np.isin(np.arange(len(sizes)), reserved_groups), 0, sizes)
    available_counts = np.bincount(group_strata, available_sizes).astype(np.int64)
    budgets = allocate_counts(min(count, int(available_counts.sum())), stratum_sizes, available_counts, rng)

    midpoints = rank_within_strata(order, group_strata, available_sizes) + (sizes - 1) / 2
    queue = interleave_strata(midpoints, group_strata, budgets)
    queue = queue[available_sizes[queue] > 0]
    if not len(queue) or not count:
        return np.empty(0, np.int64)
    sampled_groups = queue[: np.abs(np.cumsum(sizes[queue]) - count).argmin() + 1]
    return np.flatnonzero(np.isin(group_indices, sampled_groups))
