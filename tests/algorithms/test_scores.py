import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_coreset.algorithms import scores
from hf_coreset.algorithms.dynamics import FORWARD_FIELDS, Dynamics, create_empty_records
from tests.support import oracle


@given(st.integers(3, 30), st.data(), st.sampled_from([0, 0.3]), st.sampled_from([1, 1e-5]))
def test_history_scores_match_reference_formulas(epoch_count, data, missing_fraction, scale):
    window = data.draw(st.integers(2, epoch_count - 1))
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    probability = (1 - scale * rng.random((epoch_count, 12))).astype(np.float32)
    margin = rng.normal(size=(epoch_count, 12))
    probability[2:][rng.random((epoch_count - 2, 12)) < missing_fraction] = np.nan
    actual = scores.score_history(probability, margin, window)
    for row in range(12):
        epochs = ~np.isnan(probability[:, row])
        expected = oracle.compute_row_scores(probability[epochs, row], margin[epochs, row], window, epoch_count)
        for name, value in expected.items():
            assert actual[name][row] == pytest.approx(value, rel=1e-6, abs=1e-12), name


def test_du_ignores_the_last_epoch():
    probability = np.array([[0.1, 0.1], [0.3, 0.3], [0.7, 0.7], [0.0, 1.0]])
    assert scores.score_history(probability, probability, 2)["du"] == pytest.approx([0.3 / 2**0.5] * 2)


def test_du_is_nan_below_two_records_and_zero_for_a_constant_history():
    probability = np.array([[np.nan, 0.4, 0.9], [np.nan, np.nan, 0.9], [np.nan, np.nan, 0.9]])
    actual = scores.score_history(probability, probability, 2)
    np.testing.assert_array_equal(actual["du"], [np.nan, np.nan, 0])
    np.testing.assert_allclose(actual["confidence"], [np.nan, 0.4, 0.9])


@given(st.lists(st.lists(st.integers(-1, 3), min_size=5, max_size=5), min_size=1, max_size=9))
def test_majority_class_ignores_unrecorded_epochs(predictions):
    predicted = np.array(predictions, np.int32)
    expected = [np.bincount(row[row >= 0]).argmax() if (row >= 0).any() else -1 for row in predicted.T]
    assert scores.find_majority_classes(predicted).tolist() == expected


def test_runs_are_averaged_across_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(scores, "CHUNK_VALUE_COUNT", 1)
    probability = np.random.default_rng(0).random((2, 4, 2500), np.float32)
    runs = [Dynamics(tmp_path, run_index) for run_index in range(2)]
    for run_index, epoch in np.ndindex(2, 4):
        records = create_empty_records(2500, FORWARD_FIELDS)
        records["probability"] = records["margin"] = probability[run_index, epoch]
        runs[run_index].write_epoch(epoch + 1, records)
    expected = np.mean([probability[:, :2].std(1, ddof=1), probability[:, 1:3].std(1, ddof=1)], axis=(0, 1))
    np.testing.assert_allclose(scores.compute_scores(runs, 2500, 2)["du"], expected, rtol=1e-5)
