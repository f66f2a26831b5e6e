"""Small dense networks as graphs, against the networks themselves."""

import pytest
import torch
from torch import nn

from neuroevo import SparseNet
from neuroevo.cascade.models.custom import prepare
from neuroevo.cascade.models.settings import ModelSettings
from neuroevo.runtimes.sparse import unrolled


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
