"""Scoring a population: members do not affect each other, and the data stays on its device."""

import numpy as np
import pytest
import torch

from neuroevo import Graph, PopulationNet
from neuroevo.evolve.objectives import CLASS_OBJECTIVES, CascadeCost, ObjectiveSettings, SquaredError
from neuroevo.nets.activations import NAMES

INPUTS, CLASSES = 6, tuple("abcde")
SCORINGS = [*CLASS_OBJECTIVES, "cascade_cost", "squared_error"]


def objective_for(scoring, dont_know=True):
    settings = ObjectiveSettings(min_margin=0.01, max_unknown=0.1, class_weights={"a": 2.0})
    if scoring == "squared_error":
        return SquaredError()
    if scoring == "cascade_cost":
        return CascadeCost(CLASSES, dont_know, settings, 0.3)
    return CLASS_OBJECTIVES[scoring](CLASSES, dont_know, settings)


def population(size, n_outputs, most_hidden=40):
    """Two hidden layers of any activations, with skip edges."""
    rng, graphs = np.random.default_rng(0), []
    for n_hidden in rng.integers(most_hidden // 2, most_hidden, size):
        layer = np.r_[np.zeros(INPUTS), np.full(n_outputs, 3), rng.integers(1, 3, n_hidden)]
        source, target = np.nonzero((layer[:, None] < layer) & (rng.random((len(layer),) * 2) < 0.5))
        weight, bias = rng.normal(0, 0.4, len(source)), rng.normal(size=n_outputs + n_hidden)
        names = list(rng.choice(NAMES, n_hidden))
        graphs.append(Graph.from_edges(INPUTS, n_outputs, source, target, weight, names, bias))
    return graphs


def rows_for(objective, count):
    rng = torch.Generator().manual_seed(0)
    y = torch.randint(len(CLASSES), (count,), generator=rng)
    return torch.randn(count, INPUTS, generator=rng), y.float() if objective.n_outputs == 1 else y


@pytest.mark.parametrize("n_rows", [1, 37, 1031])
@pytest.mark.parametrize("dont_know", [False, True])
@pytest.mark.parametrize("scoring", SCORINGS)
@torch.no_grad()
def test_outputs_and_losses_are_the_same_bits_in_any_company(scoring, dont_know, n_rows):
    objective = objective_for(scoring, dont_know)
    graphs, (x, y) = population(75, objective.n_outputs), rows_for(objective, n_rows)
    outputs = PopulationNet(graphs)(x)
    losses = objective(outputs, y)
    for members in ([0], [74], [40], [9, 3], list(range(1, 75, 2))):
        apart = PopulationNet([graphs[member] for member in members])(x)
        assert torch.equal(apart, outputs[members])
        assert torch.equal(objective(apart, y), losses[members])
