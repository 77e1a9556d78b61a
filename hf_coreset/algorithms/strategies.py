"""The strategy registry. A strategy ranks the candidate rows, and the first `keep_count` of them are the coreset.

Unlike a set, a ranking also determines which rows are displaced when the user forces others into the coreset.
To add a strategy, add a `Strategy` to `_DEFINITIONS`. Options, selection and comparison read the registry.
"""

# `--help` reads the registry.
__lazy_modules__ = ["numpy", "hf_coreset.algorithms.sampling", "hf_coreset.algorithms.utility"]

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hf_coreset.algorithms.sampling import allocate_counts, interleave_strata, rank_within_strata
from hf_coreset.algorithms.scores import PRIORITY, Array, compute_hardness
from hf_coreset.algorithms.utility import Utility, compute_safe_log, estimate_difficulty
from hf_coreset.errors import CoresetError

CCS_BIN_COUNT = 50
SIZE_EXPONENT = 0.5  # In `auto`, a class's budget grows with the square root of its size, which favors rare classes.

MIN_CLASS_ERROR = 0.05  # Below it, a class counts as learned, and ratios of errors are noise.


@dataclass
class CandidateSet:
    """The rows that a strategy ranks. Every array has one entry per row."""

    columns: Mapping[str, Array]  # The `--by` column, or one of the strategy's `column_sets`.
    strata: Array
    keep_count: int
    random_keys: Array  # Uniform in [0, 1). A row keeps its key when other rows are removed from the set.
    seed: int = 0
    skip_hardest: float | None = None
    beta_c: float = 4

    def __len__(self) -> int:
        return len(self.strata)

    @property
    def keep_fraction(self) -> float:
        return self.keep_count / len(self)

    @property
    def hardness(self) -> np.ndarray:
        """The first column, signed so that high values mark hard rows."""
        return compute_hardness(*next(iter(self.columns.items())))

    @property
    def gumbel_noise(self) -> np.ndarray:
        """Noise that, added to log weights, turns sorting into weighted sampling without replacement."""
        return -np.log(-compute_safe_log(self.random_keys))

    @cached_property
    def class_sizes(self) -> np.ndarray:
        return np.bincount(self.strata)

    def take_rows(self, indices: np.ndarray) -> "CandidateSet":
        columns = {name: values[indices] for name, values in self.columns.items()}
        subset = replace(self, columns=columns, strata=self.strata[indices], random_keys=self.random_keys[indices])
        return replace(subset, keep_count=min(self.keep_count, len(indices)))

    def sort_descending(self, values: np.ndarray) -> np.ndarray:
        """Return the indices from the highest of `values` to the lowest. `random_keys` breaks ties."""
        shuffled = np.argsort(self.random_keys)
        return shuffled[np.argsort(-values[shuffled], kind="stable")]

    def allocate_budgets(self, weights: np.ndarray, minimums: np.ndarray | None = None) -> np.ndarray:
        """Divide `keep_count` among the classes in proportion to `weights`."""
        return allocate_counts(self.keep_count, weights, self.class_sizes, np.random.default_rng(self.seed), minimums)


@dataclass(frozen=True)
class Strategy:
    """One selection strategy.

    Attributes:
        name: The value for `--strategy`.
        rank_rows: Returns a permutation of the candidates' indices, with the rows to keep first.
        column_sets: The columns that it reads without `--by`. The first set that is fully available is used.
        accepts_by: Whether `--by` can replace those columns.
        needs_labels: Whether `CandidateSet.strata` must hold the classes. Otherwise, all rows are in stratum 0.
        is_stochastic: Whether it samples rows, so that ties need no warning.
        drops_flagged_rows: Whether rows that the audit flagged rank after all others.
        option_names: The strategy-specific options that it reads from the `CandidateSet`.
    """

    name: str
    rank_rows: Callable[[CandidateSet], Array]
    column_sets: tuple[tuple[str, ...], ...]
    accepts_by: bool = False
    needs_labels: bool = False
    is_stochastic: bool = False
    drops_flagged_rows: bool = False
    option_names: tuple[str, ...] = ()


def rank_auto(candidates: CandidateSet) -> np.ndarray:
    """Rank by priority within class budgets, or by utility if there are no features and hence no priority."""
    values = candidates.columns.get(PRIORITY)
    if values is None:
        uncertainty, confidence = estimate_difficulty(candidates.columns, {}) or np.full((2, len(candidates)), 0.5)
        utility = Utility.from_scores(uncertainty, confidence, candidates.gumbel_noise)
        values = utility.compute_values(candidates.keep_fraction)
    minimums = np.ceil(candidates.class_sizes * candidates.keep_fraction / 2).astype(np.int64)
    if minimums.sum() > candidates.keep_count:
        minimums = np.minimum(candidates.class_sizes, 1)
    budgets = candidates.allocate_budgets(_compute_class_weights(candidates), minimums)
    ranks = rank_within_strata(candidates.sort_descending(values), candidates.strata)
    return interleave_strata(ranks, candidates.strata, budgets)


def _compute_class_weights(candidates: CandidateSet) -> np.ndarray:
    """Favor rare classes and, increasingly with the kept fraction, the classes that the model learns slowly."""
    sizes = candidates.class_sizes
    weights = sizes**SIZE_EXPONENT
    if "confidence" not in candidates.columns:
        return weights
    errors = np.bincount(candidates.strata, 1 - candidates.columns["confidence"].clip(0, 1)) / np.maximum(sizes, 1)
    return weights * np.maximum(errors, MIN_CLASS_ERROR) ** candidates.keep_fraction


def rank_top(candidates: CandidateSet) -> np.ndarray:
    """Rank by descending value regardless of class, as the papers do."""
    return candidates.sort_descending(next(iter(candidates.columns.values())))


def rank_window(candidates: CandidateSet) -> np.ndarray:
    """In each class, skip the hardest rows and keep the next hardest. The hardest row of all ranks last."""
    fraction = 0.55 * (1 - candidates.keep_fraction) if candidates.skip_hardest is None else candidates.skip_hardest
    sizes = candidates.class_sizes
    budgets = candidates.allocate_budgets(sizes)
    skip_counts = np.minimum(np.round(fraction * sizes).astype(np.int64), sizes - budgets)[candidates.strata]
    ranks = rank_within_strata(candidates.sort_descending(candidates.hardness), candidates.strata)
    ranks = np.where(ranks >= skip_counts, ranks - skip_counts, sizes[candidates.strata] - 1 - ranks)
    return interleave_strata(ranks, candidates.strata, budgets)


def rank_ccs(candidates: CandidateSet) -> np.ndarray:
    """Drop the hardest rows, then sample round-robin from bins of equal width (Zheng et al., 2023)."""
    fraction = (1 - candidates.keep_fraction) / 3 if candidates.skip_hardest is None else candidates.skip_hardest
    skip_count = min(round(fraction * len(candidates)), len(candidates) - candidates.keep_count)
    skipped, remaining = np.split(candidates.sort_descending(candidates.hardness), [skip_count])
    values = candidates.hardness[remaining].astype(np.float64)
    bins = np.digitize(values, np.linspace(values.min(), values.max(), CCS_BIN_COUNT + 1)[1:-1])
    ranks = rank_within_strata(np.argsort(candidates.random_keys[remaining]), bins)
    return np.concatenate([remaining[np.lexsort((candidates.random_keys[remaining], ranks))], skipped[::-1]])


def rank_beta(candidates: CandidateSet) -> np.ndarray:
    """Sample by DUAL under a Beta density that moves to easier rows as fewer are kept (Cho et al., 2025)."""
    dual = candidates.columns["dual"]
    confidence = candidates.columns["confidence"]
    top_confidence = confidence[candidates.sort_descending(dual)[:10]].mean()
    beta = 15 * (1 - top_confidence) * (1 - (1 - candidates.keep_fraction) ** candidates.beta_c)
    log_weights = compute_safe_log(dual) + (15 - beta) * compute_safe_log(confidence)
    log_weights = log_weights + (beta - 1) * compute_safe_log(1 - confidence)
    return candidates.sort_descending(log_weights + candidates.gumbel_noise)


def rank_random(candidates: CandidateSet) -> np.ndarray:
    """Sample the same fraction of every class."""
    ranks = rank_within_strata(np.argsort(candidates.random_keys), candidates.strata)
    return interleave_strata(ranks, candidates.strata, candidates.allocate_budgets(candidates.class_sizes))


_ANY_SCORE = (("du",), ("confidence",), ("el2n",), ("grand",))
_UTILITY_SCORES = (("du", "confidence", "aum"), ("du", "confidence"), *_ANY_SCORE)
# The priority is computed from the utility scores, so a selection lists those too.
_AUTO_SETS = (*((*names, PRIORITY) for names in _UTILITY_SCORES), (PRIORITY,), *_UTILITY_SCORES)
_WINDOW_SETS = (("confidence",), *_ANY_SCORE)
_CCS_SETS = (("aum",), *_ANY_SCORE)
_DEFINITIONS = (
    Strategy("auto", rank_auto, _AUTO_SETS, needs_labels=True, drops_flagged_rows=True),
    Strategy("top", rank_top, (("du",), ("el2n",), ("grand",)), accepts_by=True),
    Strategy("window", rank_window, _WINDOW_SETS, accepts_by=True, needs_labels=True, option_names=("skip_hardest",)),
    Strategy("ccs", rank_ccs, _CCS_SETS, accepts_by=True, is_stochastic=True, option_names=("skip_hardest",)),
    Strategy("beta", rank_beta, (("dual", "confidence"),), is_stochastic=True, option_names=("beta_c",)),
    Strategy("random", rank_random, (*_ANY_SCORE, ()), needs_labels=True, is_stochastic=True),
)
STRATEGIES = {strategy.name: strategy for strategy in _DEFINITIONS}


def compute_keep_count(keep: float, row_count: int) -> int:
    """Return the number of rows in a fraction `keep` of `row_count` rows, which must be at least 1."""
    keep_count = round(keep * row_count)
    if keep_count == 0:
        raise CoresetError(f"Keeping {keep:g} of {row_count:,} usable rows keeps none. Raise --keep.")
    return keep_count
