from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from neuroevo import Graph, PopulationNet
from neuroevo.data.inputs import profile_inputs
from neuroevo.evolve.neat import variation
from neuroevo.evolve.neat.designer import NeatPopulation, Phases
from neuroevo.evolve.neat.genomes import Genomes, edges_of, innovation, merge, nodes_of, number_of
from neuroevo.evolve.neat.settings import NeatSettings
from neuroevo.evolve.neat.species import Distances, Species, allot
from neuroevo.evolve.population import SearchSpace
from neuroevo.nets.topology import depths

BUSY = {"add_edge": 0.9, "add_node": 0.7, "delete_edge": 0.3, "delete_node": 0.1, "toggle": 0.3}


def neat(population=20, fitted=False, seed=0, inputs=3, **options):
    profile = profile_inputs(torch.rand(50, inputs, generator=torch.Generator().manual_seed(0)))
    space = SearchSpace(profile=profile, n_outputs=2, population=population, generations=20, fitted=fitted)
    return NeatPopulation(NeatSettings(**options), space, np.random.default_rng(seed))


def genome(genes):
    """Four inputs and two outputs; `genes` maps (source, target) to a weight."""
    source, target = np.array(list(genes), dtype=np.int64).reshape(-1, 2).T
    edges = merge(edges_of(np.zeros_like(source), source, target, np.array(list(genes.values()))))
    nodes = np.union1d([4, 5], np.r_[source, target][np.r_[source, target] > 5])
    return Genomes(4, 2, 1, edges, nodes_of(np.zeros_like(nodes), nodes, 0))


def distances(genomes, other, settings):
    return Distances(genomes, settings).to(other)


def genes_of(genomes):
    edges = genomes.edges
    return dict(
        zip(zip(edges.source.tolist(), edges.target.tolist(), strict=True), edges.weight, strict=True)
    )


def test_every_first_genome_has_one_neuron_joined_to_all_inputs_and_outputs():
    for graph in neat().ask():
        assert set(zip(graph.source, graph.target, strict=True)) == {(0, 5), (1, 5), (2, 5), (5, 3), (5, 4)}


def test_innovation_numbers_are_distinct_and_rise_with_the_newest_node():
    source, target = np.nonzero(~np.eye(40, dtype=bool))
    numbers = innovation(source, target)
    assert len(set(numbers)) == len(numbers)
    assert (np.diff(np.maximum(source, target)[numbers.argsort()]) >= 0).all()


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.booleans(), st.booleans(), st.sampled_from([1, 3, 80]))
def test_any_breeding_gives_valid_graphs_within_the_limits(seed, fitted, phased, inputs):
    limits = {"max_hidden": 5, "max_edges": 70, "max_depth": 3}
    designer = neat(12, fitted, seed, inputs, phased=phased, initial_hidden=1, **limits, **BUSY)
    rng = np.random.default_rng(seed)
    for _ in range(12):
        designer.tell(designer.ask(), rng.integers(3, size=12))  # many ties
        assert (np.diff(designer.genomes.edges.key) > 0).all()
    for graph in designer.ask():
        Graph.from_edges(inputs, 2, graph.source, graph.target, graph.weight, bias=graph.bias)
        assert graph.n_hidden <= 5 and len(graph.weight) <= 70
        assert depths(graph.source, graph.target, inputs + len(graph.bias)).max() <= 4


def test_splitting_an_edge_gives_one_node_number_everywhere_and_keeps_the_function():
    designer = neat(30, activations=["identity"])
    before = designer.genomes
    after = designer.growth.split_edges(before, np.ones(30, dtype=int))
    disabled = number_of(after.edges.key[~after.edges.enabled])
    newest = number_of(after.nodes.key[after.node_starts[1:] - 1])
    assert len(set(zip(disabled, newest[after.n_hidden == 2], strict=True))) == len(set(disabled)) > 1
    x = torch.rand(5, 3)
    torch.testing.assert_close(PopulationNet(after.graphs())(x), PopulationNet(before.graphs())(x))


def test_growth_for_a_fitting_tuner_keeps_the_function_and_follows_the_gradient():
    designer = neat(4, fitted=True, inputs=100)
    before, x = designer.genomes, torch.rand(5, 100)
    sprouted = designer.growth.sprout_nodes(before, np.full(4, 3))
    grown = designer.growth.add_edges(before, np.full(4, 20), lambda member, source, target: -1.0 * source)
    for after in (sprouted, grown):
        torch.testing.assert_close(PopulationNet(after.graphs())(x), PopulationNet(before.graphs())(x))
    assert (sprouted.n_hidden > before.n_hidden).all()
    assert (grown.n_edges == before.n_edges + 20).all()
    assert grown.edges.source[grown.edges.weight == 0].max() < 40


def test_crossover_takes_unmatched_genes_from_the_fitter_parent_or_on_a_tie_from_both():
    fitter, other = genome({(0, 4): 1, (1, 4): 1}), genome({(0, 4): 2, (2, 6): 2, (6, 5): 2})
    rng = np.random.default_rng(0)
    children = [genes_of(variation.crossover(fitter, other, np.array([False]), rng)) for _ in range(20)]
    assert {tuple(child.items()) for child in children} == {(((0, 4), w), ((1, 4), 1)) for w in (1, 2)}
    tied = variation.crossover(fitter, other, np.array([True]), rng)
    assert set(genes_of(tied)) == {(0, 4), (1, 4), (2, 6), (6, 5)}
    assert tied.n_hidden == 1


def test_deletions_take_the_weakest_and_leave_no_loose_ends():
    start, counts = genome({(0, 4): 3, (1, 6): 2, (6, 5): -0.1, (2, 7): 1, (7, 4): 1}), np.array([1])
    expected = {(0, 4), (2, 7), (7, 4)}
    assert (
        set(genes_of(variation.drop_dead_ends(variation.delete_edges(start, counts, True, None)))) == expected
    )
    assert set(genes_of(variation.delete_nodes(start, counts, True, None))) == expected


def test_toggle_and_activation_change_touch_one_gene():
    start, counts, rng = genome({(0, 6): 1, (6, 4): 1}), np.array([1]), np.random.default_rng(0)
    assert variation.toggle_edges(start, counts, rng).edges.enabled.sum() == 1
    assert variation.change_activations(start, counts, [4], rng).nodes.activation.tolist() == [0, 0, 4]


def test_distance_by_hand():
    # One match, 0.5 apart; (1, 4) and (2, 4) are disjoint; the two genes of node 6 are excess.
    small, large = genome({(0, 4): 1, (2, 4): 1}), genome({(0, 4): 1.5, (1, 4): 1, (0, 6): 1, (6, 5): 1})
    weights = NeatSettings(excess_weight=1, disjoint_weight=10, difference_weight=100)
    assert distances(small, large, weights) == distances(large, small, weights) == 2 / 4 + 20 / 4 + 50


@pytest.mark.parametrize(("first", "expected"), [({(0, 4): 1}, 2), ({}, 1)])
def test_genomes_that_share_no_gene_are_a_finite_distance_apart(first, expected):
    own, other = genome(first), genome({(1, 5): 1})
    assert distances(own, other, NeatSettings()) == distances(other, own, NeatSettings()) == expected


def test_each_genome_joins_the_first_species_whose_founder_is_near():
    designer, rng = neat(60, phased=False, **BUSY), np.random.default_rng(0)
    for _ in range(8):
        designer.tell(designer.ask(), rng.random(60))
    genomes, settings = designer.genomes, NeatSettings(compatibility=0.5, species=0)

    def distance(own, other):
        shared = own.keys() & other.keys()
        gap = sum(abs(own[edge] - other[edge]) for edge in shared) / max(len(shared), 1)
        return len(own.keys() ^ other.keys()) / max(len(own), len(other), 1) + 0.4 * gap

    founders, expected = [], []
    for genes in (genes_of(genomes.take(np.array([member]))) for member in range(60)):
        near = [distance(genes, founder) <= 0.5 for founder in founders]
        expected.append(near.index(True) if any(near) else len(founders))
        founders += [] if any(near) else [genes]
    assert 5 < len(founders) < 55
    assert Species(settings).update(genomes, np.arange(60.0)).tolist() == expected


def test_sharing_allots_by_mean_fitness_not_by_head_count():
    species = Species(NeatSettings())
    species.idle = np.zeros(2)
    # Ranks 5 to 1: the lone best has mean 5 and the crowd 2.5. One place is the champion's own.
    assert species.offspring(np.array([0, 1, 1, 1, 1]), 31).tolist() == [21, 10]
    assert allot(np.ones(3), 10).tolist() == [4, 3, 3]


def test_the_population_is_exact_with_a_threshold_near_zero():
    designer, rng = neat(compatibility=1e-9, species=0, **BUSY), np.random.default_rng(0)
    counts = []
    for _ in range(15):
        designer.tell(designer.ask(), rng.random(20))
        counts.append(designer.record()["species"])
        assert len(designer.ask()) == 20
    assert counts[0] == 20


def test_the_champion_survives_when_its_species_stagnates_and_others_die():
    designer = neat(stagnation=2, compatibility=0.2, species=0, **BUSY)
    champion = designer.ask()[7]
    for _ in range(10):
        graphs = designer.ask()
        losses = [0 if np.array_equal(graph.vector, champion.vector) else 1 for graph in graphs]
        assert 0 in losses
        designer.tell(graphs, np.array(losses))
    assert designer.settled[0]
    assert designer.species.idle.max() >= 2


def test_phases_by_hand():
    phases, seen = Phases(margin=0.5, patience=2, floor=10), []
    for complexity in (12, 15, 16, 14, 14, 13, 13, 13.5, 19, 20):
        phases.update(complexity)
        seen.append(int(phases.pruning))
    assert seen == [0, 0, 1, 1, 1, 1, 1, 0, 0, 1]


def test_pruning_only_deletes_and_growing_only_adds():
    for pruning in (False, True):
        designer = neat(initial_hidden=4, **BUSY)
        designer.phases = replace(designer.phases, pruning=pruning)
        start = designer.genomes.n_edges[0]
        designer.tell(designer.ask(), np.arange(20))
        assert set(np.sign(designer.genomes.n_edges - start)) == {0, -1 if pruning else 1}
