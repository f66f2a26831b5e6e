"""What is particular to PGPE. The contract tests cover the rest."""

import numpy as np
import pytest

from neuroevo.optim import PGPE, pgpe


@pytest.mark.parametrize("size", [2000, 20_000])
def test_samples_are_mirrored_uncorrelated_and_of_the_given_size(size):
    steps = np.linspace(0.5, 2, size)
    samples = (PGPE(np.ones(size), steps, np.random.default_rng(0), 22).ask() - 1) / steps
    np.testing.assert_allclose(samples[:10], -samples[10:20], atol=1e-5)
    np.testing.assert_allclose(samples[:10] @ samples[:10].T / size, np.eye(10), atol=0.12)


def test_on_a_slope_the_mean_moves_downhill_at_the_clipped_speed(monkeypatch):
    monkeypatch.setattr(pgpe, "GROWTH", 1)
    optimiser = PGPE(np.zeros(9), np.ones(9), np.random.default_rng(0), 400)
    moves = []
    for _ in range(4):
        before = optimiser.mean
        optimiser.tell(optimiser.ask()[:, 0])
        moves.append(optimiser.mean - before)
    # A sample is 3 away, so the top speed is 0.2, and each step adds half of that to 0.9 of the last.
    assert np.linalg.norm(moves, axis=1) == pytest.approx([0.1, 0.19, 0.2, 0.2], rel=0.03)
    assert moves[-1][0] < -0.19


@pytest.mark.parametrize("step", [0.01, 3.0])
def test_steps_that_are_too_small_or_too_large_find_their_scale(step):
    optimiser = PGPE(np.zeros(50), np.full(50, step), np.random.default_rng(0), 42)
    for _ in range(250):
        optimiser.tell(np.square(optimiser.ask() - 0.5).sum(1))
    assert np.abs(optimiser.mean - 0.5).max() < 0.02
