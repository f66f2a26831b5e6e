from dataclasses import replace

import numpy as np
import torch

from neuroevo import Graph, SparseNet
from neuroevo.data.inputs import profile_inputs
from neuroevo.evolve.neat.designer import Neat
from neuroevo.evolve.neat.settings import NeatSettings
from neuroevo.evolve.roles import Brief
from neuroevo.evolve.thinning import halvings, strongest
from neuroevo.evolve.tuners.hybrid import HybridTuner
from neuroevo.nets.topology import depths

TUNER = HybridTuner(steps=20, learning_rate=0.05, polish=1, cma_evaluations=0)


def test_a_layer_of_small_weights_is_not_emptied():
    # Into the hidden node: 30, 20, 10, which score 1, 4/13 and 1/14. Out of it: 0.1, which scores 1.
    graph = Graph.from_edges(3, 1, [0, 1, 2, 4], [4, 4, 4, 3], [10, -30, 20, 0.1])
    assert strongest(graph, 3).weight.tolist() == [-30, 20, np.float32(0.1)]
    assert strongest(graph, 2).weight.tolist() == [-30, np.float32(0.1)]


def test_each_halving_is_half_as_large_and_still_works(evolution):
    search = evolution(NeatSettings(initial_hidden=32), TUNER, population=2, generations=2)
    search.step()
    best, (x, y) = search.front.champions()[-1], search.arena.validation
    smaller = list(halvings(best, 10, TUNER, search.arena, np.random.default_rng(0)))
    sizes = np.array([best.macs, *(graph.macs for graph in smaller)])
    assert 3 <= len(smaller) < 10 and (sizes[1:] <= sizes[:-1] / 2).all()
    assert (SparseNet(smaller[2])(x).argmax(1) == y).float().mean() > 0.75  # chance is 0.33


def test_on_large_data_the_first_genome_has_two_layers_and_starts_to_prune_when_full():
    rng = np.random.default_rng(0)
    profile = profile_inputs(torch.tensor(rng.random((50, 100))))
    brief = Brief(profile=profile, n_outputs=3, population=2, generations=2, fitted=True, large=True)
    designer = Neat(NeatSettings(max_edges=4000), brief, rng)
    graph = designer.ask()[0]
    assert np.bincount(depths(graph.source, graph.target, 203)).tolist() == [100, 75, 25, 3]
    designer.tell(designer.ask(), np.arange(2.0))
    assert designer.record()["phase"] == "prune"
    assert Neat(NeatSettings(), replace(brief, large=False), rng).ask()[0].n_hidden == 16
