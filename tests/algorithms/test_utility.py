import numpy as np
from scipy.special import expit, logit

from hf_coreset.algorithms.scores import score_history
from hf_coreset.algorithms.utility import Utility, estimate_difficulty


def test_first_epoch_jump_does_not_make_an_easy_row_uncertain():
    easy_row = [0.1, 0.99, 0.999, 0.999, 0.999]
    boundary_row = [0.5, 0.6, 0.5, 0.7, 0.8]
    probability = np.transpose([easy_row, boundary_row])
    scores = score_history(probability, logit(probability), window=2)
    uncertainty, _ = estimate_difficulty(scores, {})
    assert scores["du"][0] > scores["du"][1]
    assert uncertainty[0] < uncertainty[1]
    np.testing.assert_allclose(uncertainty**2, scores["du"] * expit(scores["aum"]) * (1 - expit(scores["aum"])))


def test_score_counts_in_proportion_to_its_reliability():
    rng = np.random.default_rng(0)
    scores = {"du": rng.random(50), "aum": rng.normal(size=50), "confidence": rng.random(50)}
    uncertainty, _ = estimate_difficulty(scores, {"du": 0.2, "aum": 0.9})
    closeness = expit(scores["aum"]) * (1 - expit(scores["aum"]))
    np.testing.assert_allclose(2 * np.log(uncertainty), 0.2 * np.log(scores["du"]) + 0.9 * np.log(closeness))
    for name in ("du", "el2n"):
        uncertainty, _ = estimate_difficulty({name: rng.random(50)}, {name: 0.0})
        assert (uncertainty == 1).all()


def test_utility_is_continuous_in_the_row_count():
    def compute_hard_row_utility(row_count):
        confidence = np.linspace(0.3, 1, row_count)
        utility = Utility.from_scores(1.1 - confidence, confidence, np.zeros(row_count))
        return utility.compute_values(0.2)[row_count // 10]

    values = np.array([compute_hard_row_utility(row_count) for row_count in range(1000, 20_000, 100)])
    assert np.abs(np.diff(values)).max() < 0.03 * np.ptp(values)
