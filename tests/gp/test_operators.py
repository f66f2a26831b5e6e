import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from neuroevo.gp import operators
from neuroevo.gp.operators import Variation
from neuroevo.gp.tree import Node, Primitives, check_tree, depth, levels

PRIMITIVES = Primitives(
    functions=(Node("u", 1), Node("v", 1), Node("f", 2), Node("g", 2), Node("t", 3)),
    draw_leaf=lambda generator: Node("abcd"[generator.integers(4)]),
)
ARITIES = {node.symbol: node.arity for node in PRIMITIVES.functions}


def parse(prefix):
    return tuple(Node(symbol, ARITIES.get(symbol, 0)) for symbol in prefix)


def outcomes(operator, *arguments):
    variation = Variation(PRIMITIVES, arguments[-1], np.random.default_rng(0))
    return {"".join(node.symbol for node in operator(variation, *arguments[:-1])) for _ in range(400)}


def leaf_levels(tree):
    return {level for node, level in zip(tree, levels(tree), strict=True) if node.arity == 0}


@pytest.mark.parametrize(
    ("method", "expected"), [("full", {3}), ("grow", {0, 1, 2, 3}), ("half_and_half", {0, 1, 2, 3})]
)
def test_where_each_initialisation_puts_its_leaves(method, expected):
    generator = np.random.default_rng(0)
    trees = [Variation(PRIMITIVES, 3, generator).initial_tree(method, 3) for _ in range(100)]
    assert set().union(*map(leaf_levels, trees)) == expected


def test_uniform_crossover_mixes_symbols_and_takes_unlike_subtrees_whole():
    # f(a, u(b)) with g(g(c, d), v(c))
    expected = {
        root + left + unary + leaf
        for root in "fg"
        for left in ("a", "gcd")
        for unary in "uv"
        for leaf in "bc"
    }
    assert outcomes(Variation.uniform_crossover, parse("faub"), parse("ggcdvc"), 2) == expected


def test_one_point_crossover_cuts_only_in_the_common_region():
    assert outcomes(Variation.one_point_crossover, parse("faub"), parse("ggcdvc"), 2) == {
        "fgcdub",
        "favc",
        "fauc",
    }


def test_subtree_crossover_shortens_a_branch_that_would_pass_the_limit():
    assert outcomes(Variation.subtree_crossover, parse("ua"), parse("vb"), 2) == {
        "vb",
        "b",
        "uvb",
        "ub",
    }
    assert outcomes(Variation.subtree_crossover, parse("ua"), parse("vb"), 1) == {"vb", "b", "ub"}


def test_point_mutation_changes_the_given_places_and_keeps_arities():
    found = outcomes(Variation.point_mutation, parse("faub"), [0, 3], 2)
    assert found == {"gaua", "gaub", "gauc", "gaud"}


def test_subtree_mutation_leaves_the_rest_alone():
    found = outcomes(Variation.subtree_mutation, parse("fuab"), [1], 2)
    assert all(child[0] == "f" and child[-1] == "b" for child in found)
    assert {len(child) for child in found} == {3, 4, 5, 6}


def test_insert_mutation_keeps_the_old_subtree_as_an_argument():
    found = outcomes(Variation.insert_mutation, parse("x"), [0], 1)
    assert all(child[0] in ARITIES and child.count("x") == 1 for child in found)
    assert {child.index("x") for child in found} == {1, 2, 3}
    assert outcomes(Variation.insert_mutation, parse("ux"), [0, 1], 1) == {"ux"}


def test_shrink_mutation_puts_an_argument_in_its_functions_place():
    assert outcomes(Variation.shrink_mutation, parse("ufavb"), [1, 2], 3) == {"ua", "uvb"}


def test_append_crossover_joins_a_part_where_there_is_room():
    assert outcomes(Variation.append_crossover, parse("fuab"), parse("vc"), 2) == {
        "fuafbc",
        "fuab",
    }
    assert outcomes(Variation.append_crossover, parse("gab"), parse("vc"), 2) == {
        "fgabc",
        "fgabvc",
    }


def test_append_mutation_keeps_the_tree_and_may_reuse_its_parts():
    found = outcomes(Variation.append_mutation, parse("ux"), [1], 4)
    assert all(child.startswith("fux") for child in found)
    assert {"fuxvx", "fuxa"} <= found


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(seed=st.integers(0, 10**6), max_depth=st.integers(1, 4))
def test_every_child_is_a_tree_within_the_depth_limit(seed, max_depth):
    generator = np.random.default_rng(seed)
    first, second = (
        Variation(PRIMITIVES, max_depth, generator).initial_tree("half_and_half", max_depth) for _ in range(2)
    )
    places = np.flatnonzero(generator.random(len(first)) < 0.4).tolist()
    offspring = [
        cross(Variation(PRIMITIVES, max_depth, generator), first, second)
        for cross in operators.CROSSOVERS.values()
    ]
    offspring += [
        mutate(Variation(PRIMITIVES, max_depth, generator), first, places)
        for mutate in operators.MUTATIONS.values()
    ]
    for child in offspring:
        check_tree(child)
        assert depth(child) <= max_depth
