import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from neuroevo.optim.adaptation import AdaptiveMutation, AdaptiveSize, SelfConfiguration

PARENTS = np.ones(10)


def offspring(better=0, equal=0):
    return np.array([0.0] * better + [1.0] * equal + [np.nan] * (10 - better - equal))


def test_self_configuration_by_hand():
    rule = SelfConfiguration("abcd", generations=10)
    # Each gives up 2 / (4 * 10). Variant d had no offspring, and a's NaN outweighs its best child.
    choices, losses = np.array([0, 0, 1, 1, 2]), np.array([0.0, np.nan, 1.0, 2.0, 3.0])
    rule.update(choices, losses)
    np.testing.assert_allclose(rule.probabilities, [0.2, 0.4, 0.2, 0.2])
    for _ in range(10):
        rule.update(choices, losses)
    assert rule.record("x") == pytest.approx({"x/a": 0.075, "x/b": 0.775, "x/c": 0.075, "x/d": 0.075})
    drawn = np.bincount(rule.draw(20_000, np.random.default_rng(0))) / 20_000
    np.testing.assert_allclose(drawn, rule.probabilities, atol=0.01)


def test_rewards_count_by_their_mean_and_equals_share():
    rule = SelfConfiguration("abcd", generations=10)
    rule.reward(np.array([0, 0, 1, 2, 2, 2]), np.array([0.0, 6.0, 3.0, 2.5, 2.5, 2.5]))
    np.testing.assert_allclose(rule.probabilities, [0.3, 0.3, 0.2, 0.2])


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(
    st.lists(st.lists(st.tuples(st.integers(0, 2), st.floats()), max_size=5), max_size=6), st.integers(1, 20)
)
def test_probabilities_sum_to_one_above_the_floor(updates, generations):
    rule = SelfConfiguration("abc", generations)
    for pairs in updates:
        rule.update(np.array([c for c, _ in pairs], dtype=int), np.array([loss for _, loss in pairs]))
        assert rule.probabilities.sum() == pytest.approx(1)
        assert rule.probabilities.min() >= 0.1 - 1e-12


@pytest.mark.parametrize(("better", "equal", "exponent"), [(0, 0, -0.08), (2, 0, 0), (3, 4, 0.2)])
def test_the_mutation_rate_follows_the_share_of_unharmed_offspring(better, equal, exponent):
    rule = AdaptiveMutation(generations=100)
    assert rule.rate(50) == 1 / 50
    rule.update(offspring(better, equal), PARENTS)
    assert rule.rate(50) == pytest.approx(math.exp(exponent) / 50)


def test_the_mutation_rate_has_limits():
    rule = AdaptiveMutation(generations=10)
    for losses, rate in [(offspring(), 1 / 800), (PARENTS, 8 / 100)]:
        for _ in range(30):
            rule.update(losses, PARENTS)
        assert rule.rate(100) == rate
    assert rule.rate(3) == 0.5


def test_the_population_shrinks_while_success_is_common_and_then_grows_back():
    rule, sizes = AdaptiveSize(100), []
    for better in [2] * 8 + [0] * 15:
        rule.update(offspring(better), PARENTS)
        sizes.append(rule.size)
    # The moving mean, 0.2 * 0.9^k, passes 0.1 at the seventh failure.
    assert sizes == [95, 90, 85, 80, 75, 70, 65, 65] + [65] * 6 + [70, 75, 80, 85, 90, 95, 100, 100, 100]
