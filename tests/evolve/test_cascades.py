"""Recipes, the cost of a whole cascade, and the GA that minimises it."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import neuroevo
from neuroevo import Graph
from neuroevo.cascade.cost import MacCost
from neuroevo.cascade.harm import disagreement_chance
from neuroevo.core.ranks import Ranks
from neuroevo.evolve.conv.cascades import LEVELS, LONGER, CascadeEvolution, Genes
from neuroevo.evolve.conv.ladder import Recipe, Rung
from neuroevo.evolve.conv.search import ConvDesigner
from neuroevo.evolve.search import SearchSettings
from neuroevo.evolve.serving import Serving
from neuroevo.evolve.tuners.hybrid import HybridTuner
from neuroevo.runtimes.cost import Cost
from neuroevo.train.pruning import strongest
from neuroevo.train.trainer import NodeStatistics

LADDER = [SimpleNamespace(macs=64_000), SimpleNamespace(macs=500)]


def two_scores(lead):
    return torch.tensor(np.c_[lead, np.zeros(len(lead))], dtype=torch.float32)


def serving(teacher=None, **changes):
    given = {"cost": MacCost(), "last_resort": Cost(1000), "disagreement": 0.01, "max_stages": 3}
    return Serving(**given | changes, teacher=lambda: teacher, features=lambda inputs: Cost(10 * len(inputs)))


def linear(n_inputs):
    return Graph.from_edges(4, 2, range(n_inputs), [4] * n_inputs, [1] * n_inputs)


def test_the_modelled_chance_of_disagreement_is_the_true_one():
    rng = np.random.default_rng(0)
    lead = rng.uniform(0, 20, 20_000)
    chance = disagreement_chance(two_scores(lead), two_scores(0.8 * lead + rng.logistic(0, 0.5, len(lead))))
    close = lead < 3
    np.testing.assert_allclose(chance[close], 1 / (1 + np.exp(1.6 * lead[close])), rtol=0.2)


def test_a_cascade_costs_its_features_once_its_stages_and_the_rows_that_it_must_defer():
    """A rate of 0.05 x ln(1 + exp(-t)) disagrees above a margin of t, and t / 20 of the rows lie below it."""
    rng = np.random.default_rng(0)
    lead = rng.uniform(0, 20, 20_000)
    own, scores = serving(two_scores(lead + rng.logistic(size=len(lead)))), two_scores(lead)
    rates = [0.05 * np.log1p(np.exp(-threshold)) for threshold in (1, 3)]
    assert own.costs([linear(2)], [scores], rates) == pytest.approx([22 + 50, 22 + 150], rel=0.1)
    exact = own.teacher()
    assert own.costs([linear(2), linear(3)], [scores, exact], rates[1:])[0] == pytest.approx(32.5, abs=2)
    assert own.costs([linear(2)], [scores * np.nan], rates) == [np.inf] * 2


def test_each_stage_takes_the_place_of_the_nearest_rung():
    recipe = Recipe((Rung(10, 0.2), Rung(230, 0.9)))
    assert recipe.rungs(1600, 4) == [Rung(800), Rung(400), Rung(230, 0.9), Rung(10, 0.2)]


def test_the_shaping_genes_decide_which_edges_go():
    # Inputs 0 and 1 feed node 4, and input 2 alone feeds node 5; each feeds output 3, as input 0 does.
    graph = Graph.from_edges(3, 1, [0, 1, 2, 4, 5, 0], [4, 4, 5, 3, 3, 3], [1.0, 1.1, 1.2, 1.3, 1.4, 1.05])
    alike = SimpleNamespace(statistics=lambda *_: NodeStatistics(np.ones(6), np.zeros(6), np.ones(6)))

    def lost(recipe):
        kept = strongest(graph, 5, alike, None, recipe._factors).weight
        return np.setdiff1d(graph.weight, kept).tolist()

    assert lost(Recipe()) == pytest.approx([1.0])
    assert lost(Recipe(favour=(1, 0, 0, 0, 0))) == pytest.approx([1.05])
    assert lost(Recipe(thrift=2)) == pytest.approx([1.2])
    assert Recipe(inputs=np.array([True, False, False])).narrowed(graph).inputs_read.tolist() == [0]


def test_genomes_span_every_count_of_stages_and_keep_the_most_important_frames():
    genes = Genes(LADDER, serving(frames=np.arange(12) % 4), np.array([1, 1000, 10, 100.0]))
    recipes = list(map(genes.recipe, genes.coding.decode(genes.coding.sample(200, np.random.default_rng(0)))))
    assert {len(recipe.stages) for recipe in recipes} == {1, 2, 3}
    assert {(recipe.stages[0].edges >= 500, recipe.stages[-1].edges <= 64_000) for recipe in recipes} == {
        (True, True)
    }
    kept = {tuple(np.unique(np.flatnonzero(recipe.inputs) % 4)) for recipe in recipes}
    assert kept == {(1,), (1, 3), (1, 2, 3), (0, 1, 2, 3)}


def evolution(trial, selects=True, seed=0):
    evaluator = SimpleNamespace(ranks=Ranks())
    made = CascadeEvolution(LADDER, None, None, evaluator, serving(), 12, 12, selects, seed, 100)
    made.trial = lambda recipe, length: trial(recipe, length) / np.array(LEVELS)
    return made


def test_selection_finds_cheaper_cascades_than_as_many_random_trials():
    def cost(recipe, _):
        return (
            1 + np.square(np.array(recipe.favour) - 0.5).sum() + abs(len(recipe.stages) - 2) + recipe.thrift
        )

    found = {}
    for selects in (True, False):
        for seed in range(4):
            search, rng = evolution(cost, selects, seed), np.random.default_rng(seed)
            rows = [search.step(rng) for _ in range(12)]
            assert rows[-1]["fitness"] == cost(search.winner, 1) == 2 * rows[-1]["front 0.02"]
            found.setdefault(selects, []).append(rows[-1]["fitness"] - 1)
    assert np.mean(found[True]) < 0.6 * np.mean(found[False])


def test_only_the_best_quarter_race_on_and_none_left_behind_outranks_them():
    lengths = []

    def cost(recipe, length):
        lengths.append(length)
        return recipe.thrift if length == 1 else 10 - recipe.thrift

    costs = evolution(cost).race([Recipe((Rung(1),), thrift=thrift) for thrift in (5, 2, 8, 1, 7, 6, 4, 3)])[
        :, 0
    ]
    assert lengths == [1] * 8 + [LONGER] * 2 and costs == pytest.approx([9, 8, 9, 9, 9, 9, 9, 9])
    assert costs.argsort()[:2].tolist() == [1, 3]


class EarlyTone(nn.Module):
    """Whether a clip's first eighth is loud. It is slow enough for its spectrum to be worth making."""

    def __init__(self):
        super().__init__()
        self.ballast = nn.Conv1d(1, 64, 64)

    def forward(self, x):
        lead = 3 * x[:, 0, :64].square().mean(1).log() + 0 * self.ballast(x).relu().mean((1, 2))
        return torch.stack([lead, -lead], 1)


def test_evolution_pays_only_for_the_frames_that_matter(tmp_path):
    draws = torch.Generator().manual_seed(0)
    x = torch.randn(900, 1, 512, generator=draws)
    x[:, :, :64] *= torch.where(torch.rand(900, 1, 1, generator=draws) < 0.5, 4, 0.25)
    settings = neuroevo.Settings(
        device="cpu",
        copies=False,
        designer=ConvDesigner(max_edges=4_000),
        search=SearchSettings(population=8, generations=2, halvings=2),
        tuner=HybridTuner(steps=20, polish=20, batch_size=64),
    )
    options = {"max_disagreement": 0.05, "settings": settings, "verbose": False, "run_dir": tmp_path / "run"}
    cascade = neuroevo.fit_cascade(x, fallback=(model := EarlyTone()), **options)
    kept = cascade.featurizer.parts[0].settings["kept"]
    assert len(kept) <= 16 and min(kept) < 4  # of 32
    found = neuroevo.load(tmp_path / "run", fallback=model).predict(x)
    assert (found.stage == 0).float().mean() > 0.8 and (
        found.label == model(x).argmax(1)
    ).float().mean() > 0.95
