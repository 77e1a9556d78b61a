"""A score or a strategy that is added to its registry works everywhere, without any other change."""

import numpy as np
import pytest
from scipy.stats import gmean
from transformers import Trainer

import hf_coreset
from hf_coreset.algorithms.scores import SCORE_NAMES, SCORES, ScoreDefinition
from hf_coreset.algorithms.strategies import STRATEGIES, Strategy
from tests.support import factories

pytestmark = pytest.mark.filterwarnings("ignore:The model performs near chance level")


def compute_final_margin(history):
    return history.margin[-1]


def compute_gradient_ratio(snapshot):
    return snapshot["grand"] / snapshot["el2n"]


def rank_easiest_first(candidates):
    return candidates.sort_descending(-candidates.hardness)


@pytest.fixture(autouse=True)
def register_definitions(monkeypatch):
    for score in (
        ScoreDefinition("final_margin", "Margin in the last epoch", compute_final_margin, low_is_hard=True),
        ScoreDefinition("gradient_ratio", "GraNd over EL2N", compute_gradient_ratio, snapshot_fields=("el2n", "grand")),
    ):
        monkeypatch.setitem(SCORES, score.name, score)
    strategy = Strategy("easiest", rank_easiest_first, (("final_margin",),), accepts_by=True)
    monkeypatch.setitem(STRATEGIES, strategy.name, strategy)


def test_registered_score_and_strategy_work_from_scoring_to_report(quick):
    scored = hf_coreset.score(factories.make_dataset(60), output_dir="run", scores=["final_margin"], **quick)
    margins = hf_coreset.load_dynamics("run")[0].read("margin")[-1]
    np.testing.assert_array_equal(factories.read_column(scored, "final_margin"), margins)
    assert set(SCORE_NAMES) & set(scored.column_names) == {"final_margin", "auto_priority"}

    expected = sorted(margins)[-15:]
    assert sorted(hf_coreset.select(scored, keep=0.25, by="final_margin")["final_margin"]) == expected
    assert sorted(hf_coreset.select(scored, keep=0.25, strategy="easiest")["final_margin"]) == expected
    assert sorted(hf_coreset.select("run", keep=0.25, strategy="easiest")["train"]["final_margin"]) == expected
    assert "Histogram of final_margin" in hf_coreset.report("run").read_text()


@pytest.mark.parametrize("name", ["final_margin", "gradient_ratio"])
def test_callback_records_what_a_registered_score_needs(name):
    dataset = factories.make_tensor_dataset(24)
    callback = hf_coreset.CoresetCallback(scores=[name])
    arguments = factories.make_training_arguments()
    Trainer(factories.make_resnet(), arguments, train_dataset=dataset, callbacks=[callback]).train()
    read_field = callback.dynamics.read
    expected = read_field("margin")[-1] if name == "final_margin" else gmean(read_field("grand") / read_field("el2n"))

    scored = callback.attach(dataset)
    assert set(SCORE_NAMES) & set(scored.column_names) - {"auto_priority"} == {name}
    np.testing.assert_allclose(factories.read_column(scored, name), expected, rtol=1e-5)
    assert len(callback.coreset(0.5, strategy="easiest", by=name)) == 12


def test_registered_score_is_computed_only_on_request(quick):
    assert "final_margin" not in hf_coreset.score(factories.make_dataset(30), output_dir="run", **quick).column_names


@pytest.mark.parametrize("name", ["aum", "auto_priority", "unknown"])
def test_score_that_cannot_be_requested_is_rejected_with_the_valid_names(name):
    with pytest.raises(hf_coreset.CoresetError, match="final_margin"):
        hf_coreset.CoresetCallback(scores=[name])
