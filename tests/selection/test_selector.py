"""Selection with flags, decisions, class minimums and previous coresets, on in-memory arrays."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_coreset.algorithms.flags import Action, Flag
from hf_coreset.algorithms.strategies import STRATEGIES
from hf_coreset.data.targets import Classes, Targets
from hf_coreset.errors import CoresetError
from hf_coreset.option_parsing import parse_options
from hf_coreset.options import SelectionOptions
from hf_coreset.selection.config import SelectionConfig
from hf_coreset.selection.selector import select_coreset


class FakeSplit:
    """A `ScoredSplit` with random scores, whose attributes a test can modify."""

    def __init__(self, class_sizes=(100, 100), seed=0, **columns):
        rng = np.random.default_rng(seed)
        self.labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
        classes = Classes(names=[f"class {label}" for label in range(len(class_sizes))])
        self.targets = Targets.from_labels(classes, self.labels)
        names = ("du", "el2n", "confidence", "dual", "aum", "auto_priority", "label_quality")
        self.columns = {name: rng.random(len(self)) for name in names} | columns
        self.flags = np.zeros(len(self), np.int8)
        self.actions = np.zeros(len(self), np.int8)
        self.usable_mask = None
        self.previous_mask = None
        self.new_mask = None

    def __len__(self):
        return len(self.labels)

    def get_numeric_columns(self):
        return list(self.columns)

    def read_column(self, name):
        return self.columns[name]

    def get_targets(self):
        return self.targets

    def get_flags(self):
        return self.flags

    def get_actions(self):
        return self.actions

    def get_usable_mask(self):
        return self.usable_mask

    def get_previous_coreset_mask(self):
        return self.previous_mask

    def get_new_candidate_mask(self):
        return self.new_mask


def run_selection(split, **options):
    return select_coreset(split, parse_options(SelectionOptions, options))


def select_mask(split, **options):
    return run_selection(split, **options).mask


def select_indices(split, **options):
    return np.flatnonzero(select_mask(split, **options)).tolist()


def get_notes(split, **options):
    return " ".join(run_selection(split, **options).notes)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("auto", ("du", "confidence"), 0.7, False)),
        ({"by": "el2n", "keep": 1}, ("top", ("el2n",), 1.0, True)),
        ({"strategy": "window", "keep_rows": 1}, ("window", ("confidence",), 1, True)),
        ({"strategy": "random", "by": "el2n", "keep": "clean"}, ("random", ("el2n",), "clean", True)),
    ],
)
def test_config_resolves_strategy_columns_and_size(options, expected):
    config = SelectionConfig.from_options(parse_options(SelectionOptions, options), ["du", "el2n", "confidence"], True)
    actual = (config.strategy.name, config.columns, config.size, config.is_size_explicit)
    assert repr(actual) == repr(expected)  # `repr` distinguishes the row count 1 from the fraction 1.0.


def test_auto_drops_rows_in_flag_order_and_keeps_outliers():
    split = FakeSplit(label_quality=np.linspace(1, 0, 200))
    row_indices = [5, 150, 7, 160, 30, 20]
    split.flags[row_indices] = [Flag.BLANK, Flag.LEAK, Flag.COPY, Flag.CONFLICT, Flag.WRONG_LABEL, Flag.WRONG_LABEL]
    split.flags[[1, 2]] = Flag.OUTLIER
    for drop_count in range(1, 7):
        assert set(np.flatnonzero(~select_mask(split, keep_rows=200 - drop_count))) == set(row_indices[:drop_count])
    assert set(np.flatnonzero(~select_mask(split, keep="clean"))) == set(row_indices)


@pytest.mark.parametrize("keep", [0.97, 0.5])
def test_learned_classes_have_equal_budgets(keep):
    split = FakeSplit(confidence=np.repeat([0.999, 0.96], 100))
    assert np.bincount(split.labels[select_mask(split, keep=keep)]).tolist() == [round(100 * keep)] * 2


def test_class_budget_is_proportional_to_square_root_of_class_size():
    split = FakeSplit((400, 100))
    assert np.bincount(split.labels[select_mask(split, keep_rows=90)]).tolist() == [60, 30]


@pytest.mark.parametrize("keep", [0.9, 0.5, 0.05])
def test_class_budget_does_not_retain_flagged_rows_of_rare_class(keep):
    split = FakeSplit((380, 20))
    split.flags[385:] = Flag.WRONG_LABEL
    mask = select_mask(split, keep=keep)
    assert mask.sum() == round(keep * 400)
    assert mask[380:385].any() and not mask[385:].any()


@pytest.mark.parametrize("strategy", sorted(set(STRATEGIES) - {"auto"}))
def test_other_strategies_ignore_flags_unless_keep_is_clean(strategy):
    split = FakeSplit()
    mask_without_flags = select_mask(split, keep=0.5, strategy=strategy)
    split.flags[::4] = Flag.COPY
    assert (select_mask(split, keep=0.5, strategy=strategy) == mask_without_flags).all()
    assert f"{mask_without_flags[::4].sum()} flagged rows" in get_notes(split, keep=0.5, strategy=strategy)
    assert (select_mask(split, keep="clean", strategy=strategy) == (split.flags == Flag.NONE)).all()


@pytest.mark.parametrize("strategy", STRATEGIES)
@given(
    class_sizes=st.lists(st.integers(1, 30), min_size=1, max_size=6),
    seed=st.integers(0, 999),
    min_per_class=st.integers(1, 4),
)
def test_constraints_are_satisfied_exactly_or_rejected(strategy, class_sizes, seed, min_per_class):
    split = FakeSplit(class_sizes, seed)
    rng = np.random.default_rng(seed)
    split.flags[:] = rng.integers(len(Flag), size=len(split)) * (rng.random(len(split)) < rng.random())
    split.actions[:] = rng.choice(list(Action), len(split), p=[0.8, 0.1, 0.1])
    split.previous_mask = np.arange(len(split)) % 3 == 0
    split.new_mask = np.arange(len(split)) % 3 == 1
    forced_mask = split.actions == Action.KEEP
    allowed_mask = split.actions != Action.DROP

    def count_per_class(mask):
        return np.bincount(split.labels[mask], minlength=len(class_sizes))

    minimums = np.maximum(count_per_class(forced_mask), np.minimum(min_per_class, count_per_class(allowed_mask)))
    keep_count = int(rng.integers(1, len(split) + 1))
    options = {"keep_rows": keep_count, "min_per_class": min_per_class, "strategy": strategy}
    if minimums.sum() <= keep_count <= allowed_mask.sum():
        mask = select_mask(split, **options)
        assert mask.sum() == keep_count
        assert mask[forced_mask].all() and not mask[~allowed_mask].any()
        assert (count_per_class(mask) >= minimums).all()
    else:
        with pytest.raises(CoresetError):
            run_selection(split, **options)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_two_decisions_change_few_other_rows(strategy):
    split = FakeSplit((300, 300))
    mask_before = select_mask(split, keep=0.5, strategy=strategy)
    split.actions[np.flatnonzero(mask_before)[0]] = Action.DROP
    split.actions[np.flatnonzero(~mask_before)[0]] = Action.KEEP
    mask_after = select_mask(split, keep=0.5, strategy=strategy)
    assert mask_after.sum() == 300
    assert 1 <= (mask_before & ~mask_after).sum() <= 4


def test_forced_row_displaces_lowest_ranked_row():
    split = FakeSplit((5, 5), du=np.arange(10.0))
    split.actions[[0, 9]] = [Action.KEEP, Action.DROP]
    split.flags[0] = Flag.BLANK
    assert select_indices(split, keep=0.4, by="du") == [0, 6, 7, 8]
    assert select_indices(split, keep="clean") == list(range(9))


def test_row_with_cleared_flag_gets_random_priority():
    split = FakeSplit((500, 500))
    split.columns["auto_priority"][::5] = 0  # The priority of rows that were flagged when it was computed.
    assert 0.4 < select_mask(split, keep=0.5)[::5].mean() < 0.6


def test_decisions_override_default_fraction():
    split = FakeSplit()
    split.actions[:] = np.where(np.arange(200) % 5, Action.DROP, Action.KEEP)
    assert select_indices(split) == list(range(0, 200, 5))
    assert "default fraction" in get_notes(split)


def test_keep_decision_is_ignored_for_unusable_row():
    split = FakeSplit()
    split.usable_mask = np.arange(200) != 3
    split.actions[3] = Action.KEEP
    assert not select_mask(split, keep=1)[3]
    assert "without a label, image or scores: 3." in get_notes(split, keep=1)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"keep": 0.1}, "decisions keep 30 rows.*--keep-rows 30"),
        ({"keep": 1}, "only 190 rows.*--keep-rows 190"),
        ({"keep_rows": 500}, "--keep-rows 190"),
        ({"keep": 0.2, "min_per_class": 25}, "needs 55 rows, but the coreset has 40"),
        ({"keep": 0.5, "keep_rows": 100}, "one of them"),
        ({"keep": "auto"}, "run directory"),
    ],
)
def test_infeasible_size_error_suggests_feasible_option(options, pattern):
    split = FakeSplit()
    split.actions[:30] = Action.KEEP
    split.actions[30:40] = Action.DROP
    with pytest.raises(CoresetError, match=pattern):
        run_selection(split, **options)


def test_keep_clean_requires_audit():
    split = FakeSplit()
    split.flags = None
    with pytest.raises(CoresetError, match="hf-coreset audit"):
        run_selection(split, keep="clean")


def test_lost_class_is_reported_and_min_per_class_restores_its_best_rows():
    split = FakeSplit((10, 10), du=np.arange(20.0))
    assert "no row of 1 class (class 0)" in get_notes(split, keep=0.5, by="du")
    assert select_indices(split, keep=0.5, by="du", min_per_class=2) == [8, 9, *range(12, 20)]
    assert "class" not in get_notes(split, keep=0.5, by="du", min_per_class=2)


def test_min_per_class_uses_flagged_rows_only_if_necessary():
    split = FakeSplit((20, 5))
    split.flags[22:] = [Flag.LEAK, Flag.WRONG_LABEL, Flag.BLANK]
    for keep in (0.4, "clean"):
        assert select_mask(split, keep=keep, min_per_class=3)[20:].tolist() == [True, True, False, True, False]


@pytest.mark.parametrize("strategy", ["top", "window"])
def test_ties_are_reported_only_at_threshold(strategy):
    split = FakeSplit(parity=np.arange(200.0) % 2)
    assert "Ties" in get_notes(split, keep=0.2, by="parity", strategy=strategy)
    assert "Ties" not in get_notes(split, keep=0.2, by="du", strategy=strategy)


def test_benchmark_note_appears_only_for_strategy_worse_than_random():
    assert "loses to a random subset" in get_notes(FakeSplit(), keep=0.2, by="el2n")
    assert get_notes(FakeSplit(), keep=0.2) == get_notes(FakeSplit(), keep=0.95, by="du") == ""


def test_candidates_exclude_rows_with_null_values():
    split = FakeSplit(rating=np.where(np.arange(200) < 80, np.arange(200), np.nan))
    selection = run_selection(split, keep=0.5, by="rating")
    assert np.flatnonzero(selection.candidate_mask).tolist() == list(range(80))
    assert selection.mask.sum() == 40


def test_unlabelled_rows_are_selected_by_priority():
    split = FakeSplit()
    split.targets = Targets.from_labels(Classes(), np.full(200, -1))
    split.columns = {"auto_priority": np.arange(200.0)}
    split.flags[199] = Flag.COPY
    assert select_indices(split, keep=0.1) == list(range(179, 199))


def test_multi_label_selection_prioritizes_rarest_class():
    split = FakeSplit((200,))
    row_indices = np.r_[0:190, 0:100, 0:4]
    class_indices = np.repeat([0, 1, 2], [190, 100, 4])
    classes = Classes(names=["frequent", "common", "rare"], is_multi_label=True)
    split.targets = Targets.from_pairs(classes, row_indices, class_indices, np.ones(200, bool))
    mask = select_mask(split, keep=0.1)
    assert split.targets.count_rows_per_class(mask)[2] >= 1
    assert mask[190:].any()  # These rows have no class, so they are the true negatives.
    assert select_indices(split, keep_rows=4, min_per_class=4) == [0, 1, 2, 3]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_extended_coreset_retains_previous_rows_and_adds_new_rows(strategy):
    split = FakeSplit((500, 500, 100))
    split.new_mask = (split.labels == 2) | (np.arange(1100) % 10 == 0)
    split.previous_mask = ~split.new_mask & (np.random.default_rng(5).random(1100) < 0.5)
    mask = select_mask(split, keep=0.5, strategy=strategy)
    assert mask.sum() == 550
    assert mask[split.previous_mask].mean() >= 0.9
    assert mask[split.labels == 2].mean() > 0.35
    assert mask[split.new_mask & (split.labels < 2)].mean() > 0.35


def test_previous_row_is_dropped_if_flagged_or_coreset_is_smaller():
    split = FakeSplit((100, 100, 50))
    split.new_mask = split.labels == 2
    split.previous_mask = (np.arange(250) % 2 == 0) & ~split.new_mask
    split.flags[0] = Flag.LEAK
    assert not select_mask(split, keep=0.5)[0]
    mask = select_mask(split, keep=0.1)
    assert mask[split.new_mask].any()
    assert (split.previous_mask | split.new_mask)[mask].all()


def test_min_per_class_scales_to_twenty_thousand_classes():
    split = FakeSplit([5] * 20_000)
    assert np.bincount(split.labels[select_mask(split, keep=0.5, min_per_class=2)]).min() == 2
