"""The parts of the lineage that a critic guides. Their NumPy gradients are checked against autograd."""

import numpy as np
import pytest
import torch

from neuroevo import SparseNet
from neuroevo.control import replay
from neuroevo.control.actor import Actor
from neuroevo.control.critic import ACTION_GAIN, NORM_EPSILON, WIDTH, Critic
from neuroevo.control.dense import BETAS, TrainedArrays
from neuroevo.control.playing import Trajectory
from neuroevo.control.policy import InputScaling

UNSCALED = InputScaling(np.zeros(1, np.float32), np.ones(1, np.float32))


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def shaken(net, rng):
    """Give the net random weights, and return them as tensors that need gradients."""
    for weights, averages in zip(net.weights, net.averages, strict=True):
        weights[:] = averages[:] = 0.3 * normal(rng, *weights.shape)
    return [torch.tensor(weights, requires_grad=True) for weights in net.weights]


def test_the_critics_gradients_are_those_of_autograd():
    rng = np.random.default_rng(0)
    critic = Critic(5, 2, rng)
    weights = shaken(critic, rng)
    x, actions, targets = normal(rng, 9, 5), normal(rng, 9, 2), 3 * normal(rng, 9)
    acted = torch.tensor(actions, requires_grad=True)
    inputs = torch.cat([torch.tensor(x), ACTION_GAIN * acted, torch.ones(9, 1)], 1)
    first = torch.rms_norm(inputs @ weights[0], [WIDTH], eps=NORM_EPSILON).relu()
    values = ((first @ weights[1] + weights[2]).relu() @ weights[3] + weights[4])[..., 0]
    (slopes,) = torch.autograd.grad(values.sum(), acted, retain_graph=True)
    np.testing.assert_allclose(critic.slopes(x, actions), slopes, atol=1e-4)
    sum(torch.nn.functional.huber_loss(twin, torch.tensor(targets)) for twin in values).backward()
    critic.set_gradients(x, actions, targets)
    for gradient, weight in zip(critic.gradients, weights, strict=True):
        np.testing.assert_allclose(gradient, weight.grad, atol=1e-4)


def test_the_actors_gradients_and_its_graph_are_those_of_the_same_net():
    rng = np.random.default_rng(0)
    actor = Actor(3, 4, 2, rng)
    weights = shaken(actor, rng)
    x, upstream = normal(rng, 9, 3), normal(rng, 9, 2)
    rows = torch.tensor(x)
    outputs = rows @ weights[0] + (rows @ weights[1] + weights[4]).relu() @ weights[2] + weights[3]
    outputs.backward(torch.tensor(upstream))
    actor.set_gradients(x, actor.forward(x)[1], upstream)
    for gradient, weight in zip(actor.gradients, weights, strict=True):
        np.testing.assert_allclose(gradient, weight.grad, atol=1e-5)
    scaling = InputScaling(np.float32([1, -2, 3]), np.float32([2, 0.5, 4]))
    net = SparseNet(actor.graph(scaling, 100, 0, rng))
    np.testing.assert_allclose(net(x * scaling.scale + scaling.centre), outputs.detach(), atol=0.02)
    assert 0 < actor.graph(scaling, 7, 0.3, rng).macs <= 7


def test_a_step_is_that_of_pytorchs_adam():
    rng = np.random.default_rng(0)
    net = TrainedArrays([np.zeros((2, 3))])
    (weight,) = shaken(net, rng)
    adam = torch.optim.Adam([weight], 0.1, BETAS)
    for _ in range(5):
        net.gradients[0][:] = gradient = normal(rng, 2, 3)
        weight.grad = torch.tensor(gradient)
        net.step(0.1, averaging=1)
        adam.step()
    np.testing.assert_allclose(net.averages[0], weight.detach(), atol=1e-5)


@pytest.mark.parametrize("terminated", [True, False])
def test_a_drawn_step_looks_ahead_within_its_episode_also_in_a_full_ring(terminated, monkeypatch):
    monkeypatch.setattr(replay, "MAX_ROWS", 20)
    store = replay.Replay(1, 1)
    for first in (0, 100, 200):  # each input is its own time, and each reward is that too
        times = first + np.arange(9.0)
        store.add(Trajectory(times[:, None], -times[:-1, None], times[:-1], terminated))
    store.add(Trajectory(np.full((2, 1), np.nan), np.zeros((1, 1)), np.zeros(1), False))
    drawn = store.sample(400, UNSCALED, np.random.default_rng(0))
    assert set(drawn.inputs[:, 0]) == {7, *range(100, 108), *range(200, 208)}
    for (time,), (action,), reward, (later,), weight in zip(*drawn, strict=True):
        ahead = int(min(replay.LOOKAHEAD, 8 - time % 100))
        assert (action, later) == (-time, time + ahead)
        assert reward == pytest.approx(sum((time + step) * 0.99**step for step in range(ahead)))
        assert weight == pytest.approx(0 if terminated and later % 100 == 8 else 0.99**ahead)
    assert store.scaling().centre == pytest.approx(103.5)
