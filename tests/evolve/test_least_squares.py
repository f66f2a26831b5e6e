import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

import neuroevo
from neuroevo import Graph, SparseNet
from neuroevo.core.errors import InputError
from neuroevo.evolve.neat.designer import NeatDesigner
from neuroevo.evolve.tuners.black_box import CMATuner
from neuroevo.evolve.tuners.least_squares import RIDGE, SCORE, with_fitted_outputs
from neuroevo.train.sampler import Minibatch

X = torch.randn(200, 2, generator=torch.Generator().manual_seed(0))


def test_each_output_gets_scikit_learns_ridge_regression_on_its_own_sources():
    # Node 4 is relu(x0 - x1). Output 2 reads it and input 0, and output 3 reads input 1.
    graph = Graph.from_edges(2, 2, [0, 1, 4, 0, 1], [4, 4, 2, 2, 3], [1, -1, 9, 9, 9])
    y = (X[:, 0].abs() > X[:, 1]).long()
    found = SparseNet(with_fitted_outputs(graph, Minibatch(X, y)))(X).detach()
    for label, sources in enumerate([torch.stack([(X[:, 0] - X[:, 1]).relu(), X[:, 0]], 1), X[:, 1:]]):
        scaled = (sources / sources.std(0, correction=0)).numpy()
        expected = Ridge(RIDGE).fit(scaled, np.where(y == label, SCORE, -SCORE)).predict(scaled)
        np.testing.assert_allclose(found[:, label], expected, atol=1e-3)


def test_one_generation_with_it_beats_one_without(new_search):
    def loss(**tuner):
        tuner = CMATuner(evaluations=8, population_size=8, **tuner)
        return new_search(NeatDesigner(), tuner, population=2).step()["validation_loss"]

    assert loss(least_squares=True) < 0.6 * loss()


def test_a_fitness_has_no_targets_to_solve_for():
    with pytest.raises(InputError, match="least_squares needs rows"):
        neuroevo.Evolution(2, 1, tuner=CMATuner(least_squares=True)).ask()
