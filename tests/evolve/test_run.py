"""`Evolution.run`, with a fitness that scores one net at a time."""

import os

import numpy as np
import pytest
import torch
from torch import nn

from neuroevo import Evolution, InputError, SparseNet

X = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]])
Y = torch.tensor([0.0, 1, 1, 0])


def xor(net):
    return (net(X)[:, 0] - Y).square().sum()


def test_members_are_modules_of_their_own():
    nets = Evolution(2, 1).ask()
    assert type(nets[-1]) is SparseNet
    torch.testing.assert_close(torch.stack([net(X) for net in nets]), nets(X))
    torch.testing.assert_close(nets[5](X), nets(X)[5])
    with pytest.raises(IndexError):
        nets[32]


def test_it_equals_a_loop_of_ask_and_tell_on_any_number_of_workers():
    looped = Evolution(2, 1)
    for _ in range(4):
        looped.tell([xor(net) for net in looped.ask()])
    for workers in (1, 2):
        search = Evolution(2, 1)
        search.run(xor, 64, workers)
        assert search.run(xor, 33, workers) is search.best
        np.testing.assert_equal(search.state_dict(), looped.state_dict())


def test_a_net_that_fails_may_give_one_nan_beside_several_objectives():
    search = Evolution(2, 1)
    search.run(lambda net: np.nan if net(X)[1] > 0 else [xor(net), net(X)[1, 0]], 64)
    assert len(search.front) > 1 and search.front.losses[:, 1].max() <= 0


def test_it_stops_at_a_target():
    search = Evolution(2, 1)
    assert xor(search.run(xor, 5000, target=0.1)) <= 0.1 and search.evaluations < 2500


def test_workers_are_other_processes_whose_noise_differs_and_repeats():
    def kept():
        search = Evolution.from_module(nn.Linear(2, 1), 12)
        noise = lambda: [np.random.rand(), torch.rand(())]  # noqa: E731, NPY002
        search.run(lambda net: {"loss": [os.getpid(), xor(net)], "measures": noise()}, 1, workers=2)
        return search.archive

    first = kept()
    assert os.getpid() not in first.losses[:, 0] and len(np.unique(first.measures)) == 24
    assert set(first.measures.flat) == set(kept().measures.flat)


@pytest.mark.parametrize(
    ("fitness", "workers", "error", "cause"),
    [
        (lambda net: 1 / 0, 2, ZeroDivisionError, "division"),
        (lambda net: os._exit(1), 2, InputError, "has died"),
        (lambda net: None, 1, InputError, "must return a loss"),
        (lambda net: {"reward": 1}, 1, InputError, "keys loss and measures"),
        (lambda net: [0] * (1 + (net(X)[1] > 0)), 1, InputError, "same number"),
        (3, 1, InputError, "must be a function"),
        (xor, 0, InputError, "workers"),
    ],
)
def test_a_failure_reaches_the_caller_and_the_search_can_go_on(fitness, workers, error, cause):
    search = Evolution(2, 1)
    with pytest.raises(error, match=cause):
        search.run(fitness, 1, workers)
    search.run(xor, 1)
    assert search.evaluations == 32
