"""The compiled copy, the slim copy, and the views that they learn from."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from neuroevo import SparseNet
from neuroevo.cascade.models.custom import prepare
from neuroevo.cascade.models.settings import ModelSettings
from neuroevo.compress.slim import Shrunk, Skipped, slimmed
from neuroevo.data.log import collated
from neuroevo.runtimes.unrolling import unrolled
from neuroevo.train.distillation import distil, divergence
from neuroevo.train.views import views_of


def frozen(model, x, **settings):
    return prepare(ModelSettings(model=model, **settings), (), x)


SMALL = {
    "perceptron": (
        lambda: [nn.Linear(6, 9), nn.BatchNorm1d(9), nn.ReLU(True), nn.Dropout(), nn.Linear(9, 3)],
        (6,),
    ),
    "softmax": (
        lambda: [nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 9), nn.Sigmoid(), nn.Linear(9, 3), nn.Softmax(1)],
        (6,),
    ),
    "one probability": (lambda: [nn.Linear(6, 9), nn.ReLU(), nn.Linear(9, 1), nn.Sigmoid()], (6,)),
    "one logit": (lambda: [nn.Linear(6, 9), nn.ReLU(), nn.Linear(9, 1)], (6,)),
    "linear": (lambda: [nn.Linear(6, 3)], (6,)),
    "convolution": (
        lambda: [nn.Conv2d(1, 4, 3), nn.ReLU(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(36, 3)],
        (1, 8, 8),
    ),
}


@pytest.mark.parametrize("name", SMALL)
def test_a_chain_of_layers_becomes_a_graph_with_its_scores(name):
    torch.manual_seed(0)
    layers, shape = SMALL[name]
    x = 2 + torch.randn(200, *shape)
    model = frozen(nn.Sequential(*layers()), x)
    expected = model(x[100:])
    graph = unrolled(model, x[:100], expected.shape[1] + 1)
    found = SparseNet(graph)(x[100:].flatten(1))
    torch.testing.assert_close(found[:, :-1].log_softmax(1), expected.log_softmax(1), atol=1e-4, rtol=0)
    assert (found.argmin(1) == expected.shape[1]).all()  # it never says "don't know"
    assert graph.macs <= 2 * model.macs


@pytest.mark.parametrize(
    "middle", [nn.GELU(), nn.LayerNorm(9), nn.Sequential(nn.ReLU(), nn.MaxPool1d(3, 1, 1))]
)
def test_any_other_network_gets_no_graph(middle):
    torch.manual_seed(0)
    assert unrolled(nn.Sequential(nn.Linear(6, 9), middle, nn.Linear(9, 3)), torch.randn(50, 6), 3) is None


@pytest.mark.parametrize("cheap", [0, 0.03])
def test_a_slim_copy_is_small_learns_and_leaves_the_model_alone(pictures, cheap, monkeypatch):
    monkeypatch.setattr("neuroevo.compress.slim.CHEAP", cheap)
    model, x, copier = pictures
    before, fallback = copy.deepcopy(model.state_dict()), frozen(model, x)
    twin, macs = slimmed(fallback, x[:32])
    assert macs < fallback.macs / 7 and isinstance(twin.model, Shrunk) == (not cheap)
    assert 1 <= sum(isinstance(one, Skipped) for one in twin.modules()) <= 3
    start = divergence(twin(x), copier.scores).item()
    distil(twin, ((x[n % 10 :: 10], copier.scores[n % 10 :: 10]) for n in range(40)), 40, 0.01)
    assert divergence(twin(x), copier.scores) < start / 2
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not model.training and all(one.grad is None for one in model.parameters())


def test_a_model_that_cannot_shrink_gets_no_slim_copy():
    x = torch.rand(20, 1, 24, 24)
    assert slimmed(frozen(nn.Sequential(nn.Flatten(), nn.Linear(576, 3)), x), x) is None


@pytest.mark.parametrize("shape", [(2, 300), (3, 24, 24)])
def test_views_begin_with_the_rows_and_are_the_same_whenever_they_are_fetched(shape):
    x = torch.rand(10, *shape)
    views = views_of(x, 50, np.random.default_rng(0))
    whole = collated(views)
    assert torch.equal(whole[:10], x) and len(whole.flatten(1).unique(dim=0)) > 40
    torch.testing.assert_close(collated(views[[33, 2]]), whole[[33, 2]])
