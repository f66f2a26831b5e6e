import numpy as np
import pytest
from scipy import stats

from neuroevo.measure.scores import class_scores, value_scores, wilson


def test_counts_and_two_class_rates_by_hand():
    predicted, target = np.array([1, 1, 1, 0, 0, 0, 0, -1]), np.array([1, 1, 0, 0, 0, 1, 1, 1])
    scores = class_scores(predicted, target, ("well", "ill"), "ill")
    assert [scores[name] for name in ("correct", "wrong", "deferred")] == [4, 3, 1]
    assert (scores["accuracy"], scores["completeness"]) == (5 / 8, 7 / 8)
    assert scores["rates"] == {"positive": "ill", "tpr": 2 / 4, "tnr": 2 / 3, "ppv": 2 / 3, "npv": 2 / 4}
    assert scores["recall"] == {"well": 2 / 3, "ill": 2 / 5}


@pytest.mark.parametrize("hits", [0, 7, 100])
def test_the_interval_is_wilsons(hits):
    assert wilson(hits, 100) == pytest.approx(
        stats.binomtest(hits, 100).proportion_ci(method="wilson"), abs=1e-6
    )


def test_the_rmse_interval_matches_theory_and_widens_for_a_dependent_series():
    noise = np.random.default_rng(0).normal(size=5000)
    low, high = value_scores(noise, np.zeros(5000), ordered=False)["error_interval"]
    assert high - low == pytest.approx(2 * 1.96 / np.sqrt(2 * 5000), rel=0.15)
    low, high = value_scores(noise[:100].repeat(50), np.zeros(5000), ordered=True)["error_interval"]
    assert high - low > 0.1


def test_copies_of_a_row_do_not_narrow_an_interval():
    rng = np.random.default_rng(0)
    target, predicted, copy = rng.integers(2, size=80), rng.integers(2, size=80), np.arange(80).repeat(16)
    once = class_scores(predicted, target, ("a", "b"))["error_interval"]
    assert class_scores(predicted[copy], target[copy], ("a", "b"), None, copy)["error_interval"] == (
        pytest.approx(once)
    )
    faultless = class_scores(target[copy], target[copy], ("a", "b"), None, copy)["error_interval"]
    assert faultless == pytest.approx(class_scores(target, target, ("a", "b"))["error_interval"])
    once = value_scores(predicted * 1.0, target, False)["error_interval"]
    assert value_scores(predicted[copy] * 1.0, target[copy], False, copy)["error_interval"] == pytest.approx(
        once
    )
