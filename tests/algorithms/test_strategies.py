"""The selection strategies, applied by `select` to datasets with score columns."""

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from hf_coreset import CoresetError, select
from hf_coreset.algorithms.strategies import STRATEGIES, CandidateSet
from tests.support.factories import make_splits, read_column, replace_column

SCORE_COLUMNS = ("du", "confidence", "dual", "aum", "el2n")


def make_scored_dataset(class_sizes=(100, 100), **columns):
    rng = np.random.default_rng(0)
    row_count = sum(class_sizes)
    scores = {name: rng.random(row_count, np.float32) for name in SCORE_COLUMNS}
    labels = rng.permutation(np.repeat(np.arange(len(class_sizes)), class_sizes))
    return datasets.Dataset.from_dict({"id": np.arange(row_count), "label": labels} | scores | columns)


def select_ids(dataset, **options):
    return list(select(dataset, **options)["id"])


def test_unknown_strategy_error_lists_every_strategy():
    with pytest.raises(CoresetError, match=".*".join(STRATEGIES)):
        select(make_scored_dataset(), keep=0.5, strategy="unknown")


@pytest.mark.parametrize("strategy", STRATEGIES)
@given(sizes=st.lists(st.integers(1, 40), min_size=2, max_size=6), keep=st.floats(0.3, 1), is_tied=st.booleans())
def test_count_is_exact_and_null_rows_are_never_kept(strategy, sizes, keep, is_tied):
    scored_count = sum(sizes)
    values = [None, *([0.0] * scored_count if is_tied else np.linspace(0, 1, scored_count).tolist())]
    columns = dict.fromkeys(("du", "confidence", "dual", "aum"), values)
    kept_ids = select_ids(make_scored_dataset([sizes[0] + 1, *sizes[1:]], **columns), keep=keep, strategy=strategy)
    assert len(kept_ids) == round(keep * scored_count)
    assert kept_ids == sorted(set(kept_ids))
    assert 0 not in kept_ids


@pytest.mark.parametrize("by", ["du", "el2n", "confidence", "id"])
def test_by_without_strategy_keeps_highest_values(by):
    dataset = make_scored_dataset()
    assert select_ids(dataset, keep=0.2, by=by) == sorted(np.argsort(read_column(dataset, by))[-40:])


def test_unscored_row_is_never_kept_by_another_column():
    dataset = make_scored_dataset((2, 2), du=[0.1, 0.2, 0.3, None], el2n=[1, 1, 1, None])
    assert select_ids(dataset, keep=0.7, by="id") == [1, 2]


def test_seed_breaks_ties():
    dataset = make_scored_dataset(du=np.ones(200))
    kept_ids, same_seed_ids, other_seed_ids = (select_ids(dataset, keep=0.5, by="du", seed=seed) for seed in (0, 0, 1))
    assert kept_ids == same_seed_ids != other_seed_ids
    assert kept_ids != list(range(100))


def test_random_is_stratified():
    coreset = select(make_scored_dataset((200, 50, 10)), keep=0.2, strategy="random")
    assert np.bincount(coreset["label"]).tolist() == [40, 10, 2]


@pytest.mark.parametrize(("by", "sign"), [("confidence", 1), ("el2n", -1)])
def test_window_skips_hardest_rows_of_each_class(by, sign):
    dataset = make_scored_dataset()
    hardest_first = np.argsort(sign * read_column(dataset, by))
    labels = read_column(dataset, "label")[hardest_first]
    expected = np.concatenate([hardest_first[labels == label][10:40] for label in (0, 1)])
    assert select_ids(dataset, keep=0.3, strategy="window", by=by, skip_hardest=0.1) == sorted(expected)


def test_ccs_drops_hardest_rows_and_fills_bins_evenly():
    aum = np.concatenate([np.full(100, -9.0), np.repeat(np.arange(50.0), [2] * 25 + [34] * 25)])
    coreset = select(make_scored_dataset((500, 500), aum=aum), keep=0.3, strategy="ccs", skip_hardest=0.1)
    assert np.bincount(read_column(coreset, "aum").astype(int)).tolist() == [2] * 25 + [10] * 25


def test_beta_samples_with_the_published_weights():
    dual = np.linspace(0.05, 0.2, 12)
    confidence = np.linspace(0.75, 0.3, 12)
    beta = 15 * (1 - confidence[2:].mean()) * (1 - (11 / 12) ** 4)
    weights = dual * stats.beta.pdf(confidence, 16 - beta, beta)
    columns = {"dual": dual, "confidence": confidence}
    first_rows = [
        STRATEGIES["beta"].rank_rows(CandidateSet(columns, np.zeros(12, int), 1, random_keys))[0]
        for random_keys in np.random.default_rng(0).random((4000, 12))
    ]
    np.testing.assert_allclose(np.bincount(first_rows, minlength=12) / 4000, weights / weights.sum(), atol=0.025)


@pytest.mark.parametrize("keep", [0.02, 0.1, 0.5, 0.9])
def test_auto_keeps_a_minimum_of_every_class(keep):
    class_sizes = np.array([600, 300, 20, 1])
    dataset = make_scored_dataset(class_sizes)
    confidence = np.where(read_column(dataset, "label") == 0, 1, read_column(dataset, "confidence"))
    coreset = select(replace_column(dataset, "confidence", confidence), keep=keep)
    assert (np.bincount(coreset["label"], minlength=4) >= np.maximum(1, (class_sizes * keep / 2).astype(int))).all()


@pytest.mark.parametrize("keep", [0.1, 0.5])
def test_auto_gives_a_slowly_learned_class_a_larger_budget(keep):
    dataset = make_scored_dataset((1000, 1000))
    confidence = np.where(read_column(dataset, "label") == 0, 0.6, 0.9)
    coreset = select(replace_column(dataset, "confidence", confidence), keep=keep)
    ratio = (0.4 / 0.1) ** keep
    assert np.bincount(coreset["label"])[0] == round(2000 * keep * ratio / (1 + ratio))


def test_auto_prefers_easier_rows_at_smaller_keep_fractions():
    dataset = make_scored_dataset((900, 900))
    means = [read_column(select(dataset, keep=keep), "confidence").mean() for keep in (0.9, 0.5, 0.1)]
    assert means == sorted(means)


def test_auto_ranks_by_priority_within_each_class():
    priority = np.random.default_rng(1).random(200)
    dataset = make_scored_dataset(auto_priority=priority)
    is_kept = np.isin(np.arange(200), select_ids(dataset, keep=0.3))
    for label in (0, 1):
        has_label = read_column(dataset, "label") == label
        assert priority[has_label & is_kept].min() > priority[has_label & ~is_kept].max()


def test_auto_avoids_hardest_rows_of_a_small_memorized_dataset():
    confidence = np.linspace(0.6, 0.95, 2000)
    kept_ids = select_ids(make_scored_dataset((1000, 1000), confidence=confidence, du=1.2 - confidence), keep=0.5)
    assert np.mean(np.array(kept_ids) < 200) < 0.02  # These rows have the highest DU.


def test_auto_with_only_el2n_avoids_its_highest_values():
    coreset = select(make_scored_dataset((900, 900)).select_columns(["label", "el2n"]), keep=0.2)
    assert len(coreset) == 360
    assert read_column(coreset, "el2n").max() < 0.8


def test_selection_decodes_no_image_and_preserves_the_format(monkeypatch):
    splits = make_splits()
    train = splits["train"].add_column("du", np.arange(60.0)).shuffle(0)
    splits["train"] = train.with_transform(lambda batch: {"inputs": batch["label"]})
    splits["test"] = splits["test"].add_column("du", [None] * 18)
    with monkeypatch.context() as patch:
        patch.setattr(datasets.Image, "decode_example", lambda *args, **kwargs: pytest.fail("An image was decoded."))
        coreset = select(splits, keep=0.5, by="du")
    assert coreset["test"] is splits["test"]
    assert list(coreset["train"][0]) == ["inputs"]
    assert read_column(coreset["train"], "du").tolist() == [du for du in read_column(train, "du") if du >= 30]


def test_prefixed_scores_take_precedence_over_user_columns():
    dataset = make_scored_dataset()
    prefixed = dataset.rename_columns({name: f"new_{name}" for name in SCORE_COLUMNS})
    assert select_ids(prefixed.add_column("confidence", np.zeros(200)), keep=0.3) == select_ids(dataset, keep=0.3)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        (["id", "du"], {}, "label_column"),
        (["id", "label"], {}, "needs the score du"),
        (None, {"by": "unknown"}, "one of: du"),
        (None, {"by": "du", "strategy": "auto"}, "does not accept --by"),
        (None, {"keep": 50}, "such as 0.5"),
        (None, {"keep": 0.001}, "keeps none"),
        (None, {"stratgy": "top"}, "Did you mean 'strategy'"),
    ],
)
def test_invalid_input_error_includes_advice(columns, options, message):
    dataset = make_scored_dataset()
    with pytest.raises(CoresetError, match=message):
        select(dataset.select_columns(columns or dataset.column_names), **options)
