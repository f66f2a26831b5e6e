import numpy as np
import pytest

from neuroevo.optim.strategy import WIDENING, Strategy


def around(mean, steps):
    return Strategy(mean, steps, np.random.default_rng(0))


def run(strategy, loss, generations):
    strategy.population_size = 20
    for _ in range(generations):
        strategy.tell(loss(strategy.ask()))
    return strategy


def test_it_learns_a_rotated_ellipsoid():
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(8, 8)))[0] * np.logspace(0, 3, 8)
    strategy = run(around(np.ones(8), np.ones(8)), lambda x: ((x @ turn) ** 2).sum(1), 200)
    assert np.abs(strategy.mean).max() < 1e-4


def test_steps_widen_on_a_plateau_but_only_so_far():
    strategy = run(around(np.zeros(3), np.ones(3)), lambda x: np.zeros(len(x)), 30)
    assert not strategy.mean.any() and strategy.steps == pytest.approx(WIDENING)


def test_an_heir_adds_its_parents_covariance_to_a_share_of_its_own():
    parent, heir = around(np.zeros(2), np.ones(2)), around(np.zeros(3), np.full(3, 2.0))
    parent.oppose(np.array([0]), np.array([1]), 3)
    heir.inherit(parent, np.array([0, 1]), np.array([2, 0]), 0.5)
    np.testing.assert_allclose(heir.shape @ heir.shape.T, [[10, 0, -9], [0, 4, 0], [-9, 0, 11]], atol=1e-9)
