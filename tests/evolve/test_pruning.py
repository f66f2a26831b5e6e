from dataclasses import replace

import numpy as np
import torch

from neuroevo import Graph, GraphBatch, SparseNet
from neuroevo.data.inputs import profile_inputs
from neuroevo.evolve.neat.designer import NeatDesigner
from neuroevo.evolve.population import SearchSpace
from neuroevo.evolve.tuners.hybrid import HybridTuner
from neuroevo.nets.topology import depths
from neuroevo.train.pruning import strongest

TUNER = HybridTuner(steps=20, learning_rate=0.05, polish=1, cma_evaluations=0)


def test_the_edge_that_is_least_felt_is_cut_and_leaves_its_mean_behind(new_search):
    # Output 8 reads inputs 0 and 1, and hidden node 11, which is 5 + a thousandth of input 2.
    # So the largest weight, 100, swings by 0.1, and the two smaller ones by 1 and 2.
    graph = Graph.from_edges(8, 3, [0, 1, 11, 2], [8, 8, 8, 11], [1, 2, 100, 1e-3], bias=[-500, 0, 0, 5])
    cut = strongest(graph, 2, new_search(NeatDesigner(), TUNER).evaluator.trainer, np.random.default_rng(0))
    assert (cut.source.tolist(), cut.weight.tolist(), cut.n_hidden) == ([0, 1], [1, 2], 0)
    np.testing.assert_allclose(cut.bias, 0, atol=0.01)


def test_each_round_of_pruning_halves_the_net_and_retrains_it(new_search):
    search = new_search(NeatDesigner(initial_hidden=32), TUNER, population=2, generations=1, halvings=10)
    search.step()
    nets, (x, y) = [search.front.champions()[-1]], search.evaluator.validation
    for _ in range(10):
        search.step()
        if (graph := Graph(**search.state_dict()["pruned"])).macs != nets[-1].macs:
            nets.append(graph)
    sizes = np.array([graph.macs for graph in nets])
    assert 5 <= len(nets) < 10 and (sizes[1:] <= sizes[:-1] / 2).all()
    assert (SparseNet(nets[3])(x).argmax(1) == y).float().mean() > 0.75  # chance is 0.33
    cut = strongest(nets[0], nets[4].macs, search.evaluator.trainer, np.random.default_rng(0))
    retrained, untrained = search.evaluator.validation_losses(GraphBatch.of([nets[4], cut]))
    assert retrained < untrained / 2
    assert search.champions()[0].macs == sizes[-1]


def test_on_large_data_the_first_genome_has_two_layers_and_starts_to_prune_when_full():
    rng = np.random.default_rng(0)
    profile = profile_inputs(torch.tensor(rng.random((50, 100))))
    space = SearchSpace(profile=profile, n_outputs=3, population=2, generations=2, fitted=True, large=True)
    designer = NeatDesigner(max_edges=4000).population(space, rng)
    graph = designer.ask()[0]
    assert np.bincount(depths(graph.source, graph.target, 203)).tolist() == [100, 75, 25, 3]
    designer.tell(designer.ask(), np.arange(2.0))
    assert designer.record()["phase"] == "prune"
    assert NeatDesigner().population(replace(space, large=False), rng).ask()[0].n_hidden == 16
