import json

import numpy as np
import pytest

from neuroevo.core.errors import InputError
from neuroevo.gp.tree import (
    Node,
    Primitives,
    children,
    depth,
    fold,
    from_json,
    levels,
    replace,
    subtree,
    to_json,
)

BESIDE, INTO = Node("+", 2), Node(">", 2)
A, B, C = Node("inputs", 0, (0, 3)), Node("neurons", 0, (4, "relu")), Node("inputs", 0, ((1, 2), 0.5))
TREE = (INTO, BESIDE, A, C, B)  # (A + C) > B


def test_the_shape_of_a_hand_built_tree():
    assert levels(TREE) == [0, 1, 2, 2, 1]
    assert (depth(TREE), depth((A,))) == (2, 0)
    assert (children(TREE), children(TREE, 1), children(TREE, 4)) == ([1, 4], [2, 3], [])
    assert subtree(TREE, 1) == (BESIDE, A, C)
    assert replace(TREE, 1, (B,)) == (INTO, B, B)


def test_fold_passes_arguments_from_left_to_right():
    def visit(node, arguments):
        return f"({node.symbol.join(arguments)})" if arguments else {A: "A", B: "B", C: "C"}[node]

    assert fold(TREE, visit) == "((A+C)>B)"


def test_json_keeps_tuples_and_takes_numpy_numbers():
    tree = (*TREE[:-1], Node("neurons", 0, (np.int64(4), "relu")))
    assert from_json(json.loads(json.dumps(to_json(tree)))) == TREE


@pytest.mark.parametrize(
    "nodes", [[], to_json(TREE[:-1]), to_json((*TREE, A)), [["+", 2]], [["+", -1, None]]]
)
def test_a_damaged_tree_is_refused(nodes):
    with pytest.raises(InputError, match="tree"):
        from_json(nodes)


def test_primitives_need_a_function():
    with pytest.raises(InputError, match="at least one function"):
        Primitives(functions=(), draw_leaf=lambda _: A)
