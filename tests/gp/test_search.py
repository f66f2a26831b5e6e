import json

import numpy as np
import pytest

from neuroevo.core.errors import InputError
from neuroevo.gp.search import GPConfig, TreeSearch
from neuroevo.gp.tree import Node, Primitives, depth
from neuroevo.optim.adaptation import Adaptations

BLOCKS = Primitives(
    functions=(Node("+", 2), Node(">", 2)),
    draw_leaf=lambda generator: Node("block", 0, (int(generator.integers(12)), "relu")),
)
WANTED = {1, 2, 3, 5, 8}
ALL = {"self_configuration": True, "adaptive_mutation": True, "adaptive_size": True}


def block(number):
    return (Node("block", 0, (number, "relu")),)


def mismatches(trees):
    return [len({node.value[0] for node in tree if not node.arity} ^ WANTED) for tree in trees]


def build(seed=0, seeds=(), **settings):
    config = GPConfig(
        **{"population_size": 20, "max_depth": 4, "adaptations": Adaptations(**ALL), **settings}
    )
    return TreeSearch(BLOCKS, config, np.random.default_rng(seed), generations=30, seeds=seeds)


def run(search, generations):
    records = []
    for _ in range(generations):
        trees = search.ask()
        assert max(map(depth, trees)) <= search.config.max_depth
        search.tell(mismatches(trees))
        records.append(search.record())
    return records


@pytest.mark.parametrize("seed", range(3))
def test_it_finds_a_right_tree_and_never_loses_its_best(seed):
    search = build(seed, elite_share=0)
    best = [record["best_loss"] for record in run(search, 80)]
    assert best == sorted(best, reverse=True) and best[0] > best[-1] == 0


@pytest.mark.parametrize("stop", [0, 5])
@pytest.mark.parametrize("asked", [False, True])
def test_a_resumed_search_is_identical(stop, asked):
    whole, first, second = build(), build(), build(seed=1)
    records = run(first, stop)
    if asked:
        first.ask()
    second.load_state_dict(json.loads(json.dumps(first.state_dict(), default=np.ndarray.tolist)))
    assert records + run(second, 10 - stop) == run(whole, 10)
    assert second.population == whole.population


@pytest.mark.parametrize("switch", [None, *ALL])
def test_each_adaptation_moves_its_own_figure_only(switch):
    records = run(build(adaptations=Adaptations(**{name: name == switch for name in ALL})), 30)
    figures = dict(zip(ALL, ["crossover/uniform", "mutation_level", "population_size"], strict=True))
    for name, figure in figures.items():
        assert (len({record[figure] for record in records}) > 1) == (name == switch)
    for record in records:
        assert sum(value for key, value in record.items() if key.startswith("crossover/")) == pytest.approx(1)
        assert 10 <= record["population_size"] <= 20


def test_all_seeds_are_scored_and_tuned_trees_replace_those_asked_for():
    seeds = [block(0), block(1), block(2)]
    search = build(seeds=seeds, population_size=2)
    assert search.ask() == seeds
    search.tell([np.nan, 2, 1], [block(0), block(1), block(7)])
    assert search.population == [block(7), block(1)]


def test_the_node_penalty_ranks_but_is_not_reported():
    large = (Node("+", 2), *block(0), *block(1))
    search = build(seeds=[large, block(2)], population_size=2, node_penalty=0.1)
    search.ask()
    search.tell([1.0, 1.15])
    assert (search.best, search.best_loss) == (block(2), 1.15)


def test_distinct_losses_keeps_the_smallest_of_tied_trees():
    large = (Node("+", 2), *block(0), *block(0))
    search = build(seeds=[large, block(0), block(1)], population_size=3, distinct_losses=True)
    search.ask()
    search.tell([1.0, 1.0, 2.0])
    assert search.population == [block(0), block(1)]


def test_rescoring_forgets_the_old_losses_and_admits_a_champion():
    search = build(seeds=[block(0), block(1)], population_size=2)
    search.ask()
    search.tell([0, 1])
    search.rescore([9, 5, 7], extra=[block(2)])
    assert (search.population, search.losses.tolist()) == ([block(1), block(2)], [5, 7])


def test_it_runs_on_when_nothing_scores_and_nothing_new_is_left():
    only = Primitives(functions=(Node("+", 2),), draw_leaf=lambda _: Node("x"))
    search = TreeSearch(
        only, GPConfig(population_size=12, max_depth=1), np.random.default_rng(0), generations=3
    )
    for _ in range(3):
        search.tell(np.full(len(search.ask()), np.nan))
    assert search.best == (Node("x"),)


def test_misuse_is_named():
    search = build()
    with pytest.raises(RuntimeError, match="ask"):
        search.tell([0.0])
    trees = search.ask()
    with pytest.raises(InputError, match=r"\(20, 2\)"):
        search.tell(np.zeros((20, 2)))
    with pytest.raises(InputError, match="20 trees back"):
        search.tell(np.zeros(20), trees[1:])
    with pytest.raises(RuntimeError, match="after tell"):
        search.rescore([])
    with pytest.raises(InputError, match="raise max_depth"):
        build(seeds=[(Node("+", 2), Node("+", 2), *block(0) * 3)], max_depth=1)


@pytest.mark.parametrize(
    "settings",
    [
        {"population_size": 1},
        {"crossovers": []},
        {"mutations": ["hoist"]},
        {"selections": "rank"},
        {"elite_share": 2},
    ],
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        GPConfig(**settings)
