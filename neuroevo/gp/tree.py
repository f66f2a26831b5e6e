"""Trees over any set of primitives, stored as tuples of nodes in prefix order.

A tree is immutable and hashable, and a subtree is a slice. A lone leaf has depth 0.
"""

from collections.abc import Callable, Container, Sequence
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
        functions: the inner nodes. List first the one that combines independent parts, such as addition.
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
    """Return the position just after the subtree whose root is at `start`."""
    missing = 1
    while missing:
        missing += tree[start].arity - 1
        start += 1
    return start


def subtree(tree: Tree, start: int) -> Tree:
    """Return the subtree whose root is at `start`."""
    return tree[start : subtree_end(tree, start)]


def operand_spans(tree: Tree, joiners: Container[Node]) -> list[tuple[int, int]]:
    """Return the (start, end) of each subtree that the `joiners` at the top of the tree combine."""
    spans = []
    start = 0
    while start < len(tree):
        if tree[start] in joiners:
            start += 1
        else:
            end = subtree_end(tree, start)
            spans.append((start, end))
            start = end
    return spans


def replace(tree: Tree, start: int, branch: Tree) -> Tree:
    """Return the tree with `branch` in place of the subtree at `start`."""
    return tree[:start] + branch + tree[subtree_end(tree, start) :]


def children(tree: Tree, start: int = 0) -> list[int]:
    """Return the positions of the arguments of the node at `start`."""
    positions = [start + 1] if tree[start].arity else []
    while len(positions) < tree[start].arity:
        positions.append(subtree_end(tree, positions[-1]))
    return positions


def levels(tree: Tree) -> list[int]:
    """Return each node's distance from the root."""
    result = []
    pending = [0]
    for node in tree:
        level = pending.pop()
        result.append(level)
        if node.arity:
            pending += [level + 1] * node.arity
    return result


def depth(tree: Tree) -> int:
    """Return the greatest distance from the root to a leaf."""
    return max(levels(tree))


def fold(tree: Tree, visit: Callable[[Node, list[T]], T]) -> T:
    """Interpret a tree from the leaves up: `visit` gets each node with the results of its arguments."""
    stack: list[T] = []
    for node in reversed(tree):
        stack.append(visit(node, [stack.pop() for _ in range(node.arity)]))
    return stack[0]


def check_tree(tree: Tree) -> None:
    """Raise `InputError` unless the nodes form exactly one tree."""
    missing = 1
    for node in tree:
        if missing == 0 or not isinstance(node.arity, int) or node.arity < 0:
            raise InputError(f"The tree has a stray node, {node.symbol!r}.")
        missing += node.arity - 1
    if missing:
        raise InputError(f"The tree lacks {missing} of its arguments.")


def to_json(tree: Tree) -> list[list[Any]]:
    """Convert a tree to nested lists, with `[symbol, arity, value]` for each node."""
    return [[node.symbol, node.arity, _thaw(node.value)] for node in tree]


def from_json(nodes: Sequence[Sequence[Any]]) -> Tree:
    """Rebuild a tree from the result of `to_json`. Anything else raises `InputError`."""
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
