"""Trees over any set of primitives, stored as tuples of nodes in prefix order.

A tree is immutable and hashable, and a subtree is a slice. A lone leaf has depth 0.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from neuroevo.core.errors import InputError

T = TypeVar("T")


class Node(NamedTuple):
    """A function of `arity` arguments, or a leaf, whose `value` is a number, a string or a tuple of them."""

    symbol: str
    arity: int = 0
    value: Any = None


Tree = tuple[Node, ...]


@dataclass(frozen=True, kw_only=True)
class Primitives:
    """What trees are made of. Any function must accept any subtree as an argument.

    Attributes:
        functions: the inner nodes. List first the one that sets parts side by side, such as addition.
        draw_leaf: makes a random leaf.
        vary_leaf: makes a leaf near a given one, for point mutation; without it a new leaf is drawn.
    """

    functions: tuple[Node, ...]
    draw_leaf: Callable[[np.random.Generator], Node]
    vary_leaf: Callable[[Node, np.random.Generator], Node] | None = None

    def __post_init__(self) -> None:
        if not self.functions or any(node.arity < 1 for node in self.functions):
            raise InputError("Trees need at least one function, and every function at least one argument.")

    @property
    def joiner(self) -> Node | None:
        """The first function of two arguments, with which the `append` operators add a part to a tree."""
        return next((node for node in self.functions if node.arity == 2), None)


def subtree_end(tree: Tree, start: int) -> int:
    """The position just past the subtree whose root is at `start`."""
    missing = 1
    while missing:
        missing += tree[start].arity - 1
        start += 1
    return start


def subtree(tree: Tree, start: int) -> Tree:
    return tree[start : subtree_end(tree, start)]


def replace(tree: Tree, start: int, branch: Tree) -> Tree:
    """The tree with `branch` in place of the subtree at `start`."""
    return tree[:start] + branch + tree[subtree_end(tree, start) :]


def children(tree: Tree, start: int = 0) -> list[int]:
    """The positions of the arguments of the node at `start`."""
    positions = [start + 1] if tree[start].arity else []
    while len(positions) < tree[start].arity:
        positions.append(subtree_end(tree, positions[-1]))
    return positions


def levels(tree: Tree) -> list[int]:
    """Each node's distance from the root."""
    found, pending = [], [0]
    for node in tree:
        level = pending.pop()
        found.append(level)
        if node.arity:
            pending += [level + 1] * node.arity
    return found


def depth(tree: Tree) -> int:
    return max(levels(tree))


def fold(tree: Tree, visit: Callable[[Node, list[T]], T]) -> T:
    """Interpret a tree from the leaves up: `visit` gets each node with the results of its arguments."""
    stack: list[T] = []
    for node in reversed(tree):
        stack.append(visit(node, [stack.pop() for _ in range(node.arity)]))
    return stack[0]


def check_tree(tree: Tree) -> None:
    """Refuse a sequence of nodes that is not exactly one tree."""
    missing = 1
    for node in tree:
        if missing == 0 or not isinstance(node.arity, int) or node.arity < 0:
            raise InputError(f"The tree has a stray node, {node.symbol!r}.")
        missing += node.arity - 1
    if missing:
        raise InputError(f"The tree lacks {missing} of its arguments.")


def to_json(tree: Tree) -> list[list[Any]]:
    return [[node.symbol, node.arity, _thaw(node.value)] for node in tree]


def from_json(nodes: Sequence[Sequence[Any]]) -> Tree:
    if any(not isinstance(node, list | tuple) or len(node) != 3 for node in nodes):
        raise InputError("A saved tree must be a list of [symbol, arity, value] entries.")
    tree = tuple(Node(symbol, arity, _freeze(value)) for symbol, arity, value in nodes)
    check_tree(tree)
    return tree


def _thaw(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_thaw(part) for part in value]
    return value.item() if isinstance(value, np.generic) else value


def _freeze(value: Any) -> Any:
    return tuple(_freeze(part) for part in value) if isinstance(value, list) else value
