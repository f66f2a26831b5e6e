"""Selection prefers what it should: low losses, small nets, steep new edges."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from neuroevo import Graph, GraphBatch, SparseNet, Tuned, Tuner
from neuroevo.evolve.components import DESIGNERS
from neuroevo.evolve.front import Front
from neuroevo.evolve.neat.designer import NeatDesigner
from neuroevo.evolve.tuners.hybrid import HybridTuner
from neuroevo.evolve.tuners.mutation import MutationTuner


@pytest.fixture
def evaluator(new_search):
    return new_search(NeatDesigner(), HybridTuner()).evaluator


def net(gain, idle=0):
    """Class k shows in input k, so a gain of 3 is about the best. Each idle neuron adds two edges."""
    hidden = np.arange(11, 11 + idle)
    source, target = np.r_[0, 1, 2, hidden * 0 + 7, hidden], np.r_[8, 9, 10, hidden, hidden * 0 + 8]
    return Graph.from_edges(8, 3, source, target, np.r_[[gain] * 3, [1e-6] * 2 * idle])


@pytest.mark.parametrize("name", ["neat", "ga", "gp"])
def test_a_population_grows_or_stays_small_as_its_losses_ask(new_search, name):
    def mean_size(sign):
        population = new_search(DESIGNERS[name](), HybridTuner(), population=20).population
        for _ in range(8):
            graphs = GraphBatch.of(population.ask())
            population.tell(graphs, 1000.0 + sign * graphs.macs)
        return graphs.macs.mean()

    assert mean_size(-1) > 1.2 * mean_size(+1)


def test_only_the_best_of_a_species_breed(new_search):
    designer = NeatDesigner(survival=0.25, compatibility=1e9, species=0)
    population = new_search(designer, HybridTuner(), population=20).population
    graphs, losses = population.ask(), np.random.default_rng(0).permutation(20)
    # Each member's biases are its loss, so an offspring shows whose genes it has.
    population.tell(replace(graphs, bias=np.repeat(losses, np.diff(graphs.node_starts))), losses)
    assert {bias for graph in population.ask() for bias in graph.bias[:3]} == {0, 1, 2, 3, 4}


def test_fitness_is_the_loss_plus_the_price_of_edges_and_of_inputs(evaluator):
    evaluator.fitness = replace(evaluator.fitness, mac_penalty=0.01, input_penalty=0.5)
    x, y = evaluator.validation
    loss = F.cross_entropy(SparseNet(net(3))(x), y).item()
    found = evaluator.penalized_losses(GraphBatch.of([net(3), net(3, idle=5)]), evaluator.validation)
    assert found == pytest.approx([loss + 0.03 + 1.5, loss + 0.13 + 2], abs=1e-4)


def test_the_front_keeps_the_best_of_each_size_if_it_beats_all_smaller_ones(evaluator):
    front = Front()
    for offered in (
        [net(0.1), net(0.5, 3)],
        [net(-1), net(1), net(2, 3), net(1.5, 9)],
        [net(0.5), net(1, 3)],
    ):
        graphs = GraphBatch.of(offered)
        front.offer(
            graphs, evaluator.penalized_losses(graphs, evaluator.sampler.plain(np.arange(99))), evaluator
        )
    assert [(graph.macs, graph.weight.max()) for graph in front.champions()] == [(3, 1), (9, 2)]


def test_the_front_believes_the_validation_rows_and_not_the_training_rows(evaluator):
    x, y = evaluator.validation
    evaluator.validation, front = evaluator.validation._replace(x=-x), Front()
    for gain in (1, -1, 2):
        front.offer(GraphBatch.of([net(gain)]), np.array([-gain]), evaluator)
    assert (SparseNet(front.champions()[0])(-x).argmax(1) == y).float().mean() > 0.9


def test_a_search_adds_the_edges_that_its_tuner_finds_steepest(new_search):
    def added_from(favourite):
        class Pointing(Tuner):
            def tune(self, generation, evaluator, rng):
                return Tuned(generation.graphs, lambda member, source, target: 1.0 * (source == favourite))

        search = new_search(
            NeatDesigner(add_edge=1, add_node=0, batch_share=0.05), Pointing(), population=100
        )
        population = search.population
        edges = population.genomes.edges  # the first genomes have every edge, so most must go
        kept = (edges.source >= 8) | (edges.source == 7)
        population.genomes = replace(population.genomes, edges=edges._make(part[kept] for part in edges))
        search.step()
        return np.bincount(population.ask().source)[:7]

    for favourite in (2, 5):
        counts = added_from(favourite)
        assert counts[favourite] > 1.5 * np.delete(counts, favourite).max()


def test_the_last_tuning_is_undone_where_the_validation_rows_disagree(evaluator):
    evaluator.validation = evaluator.validation._replace(x=-evaluator.validation.x)
    tuner, champion = HybridTuner(polish=2, cma_evaluations=64), GraphBatch.of([net(-1)])
    finished = tuner.finish(champion, evaluator, np.random.default_rng(0))
    assert torch.equal(*(SparseNet(batch[0])(evaluator.validation.x) for batch in (finished, champion)))


def test_a_search_ends_with_its_tuners_last_tuning(new_search):
    def loss(evaluations):
        tuner = HybridTuner(steps=1, polish=0, cma_evaluations=evaluations)
        search = new_search(NeatDesigner(initial_hidden=1), tuner, population=2, generations=1)
        search.step()
        return search.evaluator.validation_losses(GraphBatch.of(search.champions())).min()

    assert loss(320) < 0.9 * loss(0)


def test_random_selection_tells_the_designer_the_same_losses_in_another_order(new_search):
    told = {}
    for selection in ("fitness", "random"):
        search = new_search(NeatDesigner(), MutationTuner(), population=20, selection=selection)
        search.population.tell = lambda _, losses, __, key=selection: told.setdefault(key, losses)
        search.step()
    assert sorted(told["random"]) == sorted(told["fitness"])
    assert (told["random"] != told["fitness"]).mean() > 0.5
