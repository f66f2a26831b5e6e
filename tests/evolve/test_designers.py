"""What makes HyperNEAT, CGP, SANE and ESP what they are. test_contract.py has what all designers do."""

import math
import re
from dataclasses import replace
from pathlib import Path

import finer_resolution
import numpy as np
import pytest
import torch

from neuroevo import (
    CgpDesigner,
    EspDesigner,
    Evolution,
    Graph,
    HyperNeatDesigner,
    InputError,
    SaneDesigner,
    Settings,
    SparseNet,
)
from neuroevo.data.inputs import InputProfile
from neuroevo.evolve.hyperneat.substrate import BIAS_GAIN, STRETCH
from neuroevo.evolve.population import SearchSpace
from neuroevo.evolve.tuners.hybrid import HybridTuner
from neuroevo.evolve.tuners.mutation import MutationTuner

X = torch.randn(20, 3, generator=torch.Generator().manual_seed(0))


def population_of(designer, size=81, fitted=False, **others):
    space = SearchSpace(
        profile=InputProfile.unknown(3), n_outputs=1, population=size, generations=9, fitted=fitted, **others
    )
    return designer.population(space, np.random.default_rng(0))


def run(search, generations):
    for _ in range(generations):
        search.tell((search.ask()(X)[..., 0] - X[:, 0] * X[:, 1]).square().mean(1))
    return search


def neurons_of(graphs):
    """`[P, hidden]`: a neuron is known by its bias."""
    return graphs.bias.reshape(len(graphs), -1)[:, 1:]


# SANE and ESP


@pytest.mark.parametrize(("kind", "places"), [(SaneDesigner, 4), (EspDesigner, 1)])
def test_each_neuron_gets_its_trials_in_any_place_with_sane_and_in_its_own_with_esp(kind, places):
    teams = neurons_of(population_of(kind(hidden=4)).ask())[1:]
    neurons, trials = np.unique(teams, return_counts=True)
    assert trials.tolist() == [10] * 32 and all(len(set(team)) == 4 for team in teams)
    assert max((teams == neuron).any(0).sum() for neuron in neurons) == places
    assert len({tuple(team) for team in teams}) > 70


@pytest.mark.parametrize("kind", [SaneDesigner, EspDesigner])
def test_neurons_are_judged_by_their_nets_and_the_best_quarter_breed_by_one_point_crossover(kind):
    population = population_of(kind(hidden=2, mutation=0, trials=500), size=4001)
    before, graphs = population.neurons.copy(), population.ask()
    first = graphs.weight.reshape(len(graphs), 2, -1)[..., 0]
    population.tell(graphs, first.sum(1))
    for old, new in zip(before, population.neurons, strict=True):
        ranked, half = old[old[:, 0].argsort()], len(old) // 2
        assert set(new[:half, 0]) == set(ranked[:half, 0])
        comes_from = new[half:, None] == ranked[: half // 2]
        assert (comes_from.sum(1) == 1).all()
        assert max(np.count_nonzero(np.diff(genes)) for genes in comes_from.argmax(1)) == 1


def test_offspring_are_mutated():
    population = population_of(SaneDesigner(mutation=0.5))
    before = population.neurons.copy()
    population.tell(population.ask(), np.arange(81.0))
    assert 0.2 < 1 - np.isin(population.neurons, before).mean() < 0.3


def test_esp_refills_its_subpopulations_around_the_best_net_only_when_it_stagnates():
    population = population_of(EspDesigner(stagnation=3, power=1e-4))

    def distance_after(winner):
        graphs = population.ask()
        population.tell(graphs, np.arange(81) != winner)
        return np.abs(neurons_of(population.ask()) - neurons_of(graphs)[winner]).max()

    assert min(distance_after(winner) for winner in (0, 0, 5, 0, 0)) > 0.01
    assert 0 < distance_after(0) < 0.001


@pytest.mark.parametrize("kind", [SaneDesigner, EspDesigner, CgpDesigner])
def test_offspring_inherit_what_a_tuner_fitted(kind):
    population = population_of(kind(), fitted=True)
    graphs = population.ask()
    population.tell(replace(graphs, weight=np.full_like(graphs.weight, 7)), np.arange(81.0))
    assert (population.ask().take(np.arange(1, 81)).weight == 7).mean() > 0.5


@pytest.mark.parametrize(
    ("name", "recurrent"), [("sane", False), ("esp", True), ("cgp", False), ("cgp", True)]
)
def test_a_search_starts_from_an_earlier_winner(name, recurrent):
    winner = run(Evolution(3, 1, name, recurrent), 5).best
    first = SparseNet(Evolution(3, 1, name, recurrent, seed=1, start=winner).ask().graphs[0])
    torch.testing.assert_close(*(net.step(X, net.step(X)[1])[0] for net in (first, winner)))
    chain = Graph.from_edges(3, 1, [0, 4, 5, 6, 7, 8], [4, 5, 6, 7, 8, 3], np.ones(6), "tanh")
    with pytest.raises(InputError, match=f"designer={name} can start only"):
        Evolution(3, 1, name, start=chain)


# CGP


def test_a_cgp_net_computes_what_its_grid_says_with_only_the_active_nodes():
    population = population_of(CgpDesigner(rows=3, columns=4, arity=3, changes=9), size=20)
    functions = {0: lambda z: z, 1: torch.relu, 4: torch.tanh}
    for member, graph in enumerate(population.ask()):
        grid, visited = population._asked.take(member), set()

        def value(node, grid=grid, visited=visited):
            if node < 3:
                return X[:, node]
            visited.add(own := node - 3)
            sources = zip(grid.source[own][grid.on[own]], grid.weight[own][grid.on[own]], strict=True)
            first = dict(reversed(list(sources)))
            total = sum((weight * value(source) for source, weight in first.items()), torch.zeros(20))
            return functions[grid.activation[own]](total + grid.bias[own])

        torch.testing.assert_close(SparseNet(graph)(X)[:, 0], value(3))
        assert len(graph.bias) == len(visited) < 13


def test_cgp_nodes_read_no_further_than_levels_back():
    population = population_of(CgpDesigner(rows=2, columns=5, levels_back=2, changes=20))
    population.tell(population.ask(), np.zeros(81))
    population.ask()
    source = population._asked.source[:, 1:]
    back = np.arange(10)[:, None] // 2 - (source - 4) // 2
    assert set(back[source >= 3]) == {1, 2}


def test_an_equally_good_cgp_offspring_replaces_its_parent_so_inactive_genes_drift():
    def drift(offspring_loss):
        population = population_of(CgpDesigner(changes=1, power=0), size=10)
        population.tell(graphs := population.ask(), np.arange(10.0))
        before, net = population.parent, SparseNet(graphs[0])
        for _ in range(15):
            graphs = population.ask()
            same = [torch.equal(SparseNet(graph)(X), net(X)) for graph in graphs][1:]
            population.tell(graphs, [0, *np.where(same, offspring_loss, 9)])
        assert torch.equal(SparseNet(population.ask()[0])(X), net(X))
        return (population.parent.source != before.source).sum()

    assert drift(1e-9) == 0 < drift(0)


# HyperNEAT


def test_each_weight_is_the_cppns_value_for_two_coordinates_and_a_weak_one_is_no_edge():
    places = [[-1, 0.5], [0.25, 0], [1, -1]]
    population = population_of(HyperNeatDesigner(inputs=places, outputs=[[0, 1]], hidden=0), size=30)
    graphs, edges = population.ask(), 0
    for graph, cppn in zip(graphs, map(SparseNet, population._cppns), strict=True):
        asked = [[*place, 0, 1, math.dist(place, (0, 1))] for place in (*places, (0, 0))]
        values = torch.nn.functional.softshrink(cppn(STRETCH * torch.tensor(asked)).detach(), 0.2)
        assert graph.source.tolist() == values[:3, 0].nonzero().flatten().tolist()
        assert graph.weight == pytest.approx(values[graph.source, 0].numpy() / 3**0.5, abs=1e-5)
        assert graph.bias == pytest.approx(BIAS_GAIN * values[3, 1].item(), abs=1e-5)
        edges += graph.macs
    assert 30 < edges < 90


def test_a_finer_substrate_gives_the_same_answers_for_the_same_picture():
    def pictures(side):
        row, column = torch.meshgrid(*[(torch.arange(side) + 0.5) / side] * 2, indexing="ij")
        return torch.stack([row, column, (3 * row * column).sin()])

    search = Evolution(144, 2, HyperNeatDesigner(inputs=[12, 12]), population=10)
    search.tell(-search.ask()(pictures(12)).std(1).sum(1))
    expected = search.best(pictures(12))
    torch.testing.assert_close(search.population.redrawn()(pictures(12)), expected)
    finer = search.population.redrawn(inputs=[36, 36])(pictures(36))
    assert (finer - expected).abs().max() < 0.1 * expected.abs().max()


def test_the_example_evolved_at_one_resolution_works_at_a_finer_one():
    share, edges = finer_resolution.hits(finer_resolution.evolve(0), 18)
    assert share > 0.9 and edges > 81**2  # chance is 1 in 9


def test_an_image_gives_the_substrate_its_shape(new_search):
    search = new_search(HyperNeatDesigner(), HybridTuner(), shape=(1, 2, 4))
    assert search.population.layers.inputs.tolist() == [
        [x, y] for y in (-0.5, 0.5) for x in (-0.75, -0.25, 0.25, 0.75)
    ]


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda: HyperNeatDesigner(inputs=[[0, 1], [0]]), "must be a shape"),
        (lambda: HyperNeatDesigner(inputs="28x28"), "must be a shape"),
        (lambda: HyperNeatDesigner(inputs=[[0, 2]]), "between -1 and 1"),
        (lambda: HyperNeatDesigner(hidden=[10**5, 10**5]), "the limit"),
        (lambda: Evolution(5, 1, HyperNeatDesigner(inputs=[2, 2])), "places 4 nodes, but the nets have 5"),
        (lambda: Evolution(10_000, 10_000, "hyperneat"), "smaller population or substrate"),
        (lambda: Evolution(3, 1, CgpDesigner(rows=1000, columns=1000)), "smaller population or grid"),
        (lambda: Evolution(3, 1, "hyperneat").population.redrawn(), "no fittest CPPN"),
        (lambda: run(Evolution(3, 1, "hyperneat"), 1).population.redrawn([2, 2]), "as many axes"),
        (lambda: Settings(designer="esp", tuner=MutationTuner(power=1)), "designer.power"),
    ],
)
def test_misuse_is_named(attempt, cause):
    with pytest.raises(InputError, match=cause):
        attempt()


def test_the_manual_runs():
    page, names = Path(__file__).parents[2] / "docs/designers.md", {}
    for code in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
        exec(code, names)
    assert names["finer"].graph.n_inputs == 32 * 32
