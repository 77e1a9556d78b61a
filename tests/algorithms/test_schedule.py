import pytest

from hf_coreset import CoresetError
from hf_coreset.algorithms.schedule import Schedule, plan_schedule


@pytest.mark.parametrize(
    ("epochs", "window", "score_epochs"),
    [(3, 2, (1, 2, 3)), (4, 2, (1, 2, 3)), (10, 5, (3, 5, 8)), (11, 10, (3, 6, 9)), (200, 10, (5, 10, 15))],
)
def test_default_schedule_depends_on_epochs(epochs, window, score_epochs):
    assert plan_schedule(epochs, ["du", "el2n"], None, None) == Schedule(window, score_epochs)


@pytest.mark.parametrize(
    ("epochs", "score_epoch", "expected"),
    [(1, None, (1,)), (2, None, (1, 2)), (9, 0, (0,)), (9, 4, (4,)), (9, [7, 2, 7], (2, 7))],
)
def test_score_epochs_are_distinct_and_ascending(epochs, score_epoch, expected):
    assert plan_schedule(epochs, ["el2n"], None, score_epoch).score_epochs == expected


@pytest.mark.parametrize(
    ("epochs", "window", "score_epoch", "message"),
    [(2, None, None, "at least 3"), (5, 5, None, "window"), (5, None, 6, "score_epoch"), (5, None, [2, 6], "not 6")],
)
def test_schedule_that_exceeds_the_epochs_is_rejected(epochs, window, score_epoch, message):
    with pytest.raises(CoresetError, match=message):
        plan_schedule(epochs, ["du", "el2n"], window, score_epoch)
