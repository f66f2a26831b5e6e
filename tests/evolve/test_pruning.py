from dataclasses import replace

import numpy as np
import torch

from neuroevo import Graph, SparseNet
from neuroevo.data.inputs import profile_inputs
from neuroevo.evolve.components import SearchSpace
from neuroevo.evolve.neat.designer import Neat
from neuroevo.evolve.neat.settings import NeatSettings
from neuroevo.evolve.pruning import halvings, strongest
from neuroevo.evolve.tuners.hybrid import HybridTuner
from neuroevo.nets.topology import depths

TUNER = HybridTuner(steps=20, learning_rate=0.05, polish=1, cma_evaluations=0)


def test_the_edge_that_is_least_felt_is_cut_and_leaves_its_mean_behind(evolution):
    # Output 8 reads inputs 0 and 1, and hidden node 11, which is 5 + a thousandth of input 2.
    # So the largest weight, 100, swings by 0.1, and the two smaller ones by 1 and 2.
    graph = Graph.from_edges(8, 3, [0, 1, 11, 2], [8, 8, 8, 11], [1, 2, 100, 1e-3], bias=[-500, 0, 0, 5])
    cut = strongest(graph, 2, evolution(NeatSettings(), TUNER).evaluator, np.random.default_rng(0))
    assert (cut.source.tolist(), cut.weight.tolist(), cut.n_hidden) == ([0, 1], [1, 2], 0)
    np.testing.assert_allclose(cut.bias, 0, atol=0.01)


def test_each_halving_is_half_as_large_and_still_works(evolution):
    search = evolution(NeatSettings(initial_hidden=32), TUNER, population=2, generations=2)
    search.step()
    best, (x, y) = search.front.champions()[-1], search.evaluator.validation
    smaller = list(halvings(best, 10, TUNER, search.evaluator, np.random.default_rng(0)))
    sizes = np.array([best.macs, *(graph.macs for graph in smaller)])
    assert 3 <= len(smaller) < 10 and (sizes[1:] <= sizes[:-1] / 2).all()
    assert (SparseNet(smaller[2])(x).argmax(1) == y).float().mean() > 0.75  # chance is 0.33


def test_on_large_data_the_first_genome_has_two_layers_and_starts_to_prune_when_full():
    rng = np.random.default_rng(0)
    profile = profile_inputs(torch.tensor(rng.random((50, 100))))
    brief = SearchSpace(profile=profile, n_outputs=3, population=2, generations=2, fitted=True, large=True)
    designer = Neat(NeatSettings(max_edges=4000), brief, rng)
    graph = designer.ask()[0]
    assert np.bincount(depths(graph.source, graph.target, 203)).tolist() == [100, 75, 25, 3]
    designer.tell(designer.ask(), np.arange(2.0))
    assert designer.record()["phase"] == "prune"
    assert Neat(NeatSettings(), replace(brief, large=False), rng).ask()[0].n_hidden == 16
