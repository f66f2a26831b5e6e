"""Initialisation, crossover and mutation. Given parents within the depth limit, every child is within it."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from numpy.random import Generator

from neuroevo.gp.tree import Node, Primitives, Tree, children, depth, levels, replace, subtree, subtree_end

T = TypeVar("T")

INITIALISATIONS = ("full", "grow", "half_and_half")
_BRANCH_CHANCE = 0.6  # that a grown tree puts a function where it could put a leaf
_MUTATION_DEPTH = 2  # of the branches that subtree mutation grows


def pick(options: Sequence[T], generator: Generator) -> T:
    """One of the options at random; several times faster than `generator.choice`."""
    return options[int(generator.random() * len(options))]


def full_tree(primitives: Primitives, max_depth: int, generator: Generator) -> Tree:
    """A tree with every leaf at `max_depth`."""
    return _random_tree(primitives, max_depth, 1.0, generator)


def grown_tree(primitives: Primitives, max_depth: int, generator: Generator) -> Tree:
    """A tree whose branches may stop before `max_depth`."""
    return _random_tree(primitives, max_depth, _BRANCH_CHANCE, generator)


def initial_tree(method: str, primitives: Primitives, max_depth: int, generator: Generator) -> Tree:
    """A tree by one of INITIALISATIONS. Half and half also draws the depth, from 1 to `max_depth`."""
    if method == "half_and_half":
        method, max_depth = pick(("full", "grow"), generator), pick(range(1, max_depth + 1), generator)
    return (full_tree if method == "full" else grown_tree)(primitives, max_depth, generator)


def _random_tree(primitives: Primitives, max_depth: int, branch_chance: float, generator: Generator) -> Tree:
    nodes, pending = [], [max_depth]
    while pending:
        room = pending.pop()
        if room > 0 and generator.random() < branch_chance:
            nodes.append(pick(primitives.functions, generator))
            pending += [room - 1] * nodes[-1].arity
        else:
            nodes.append(primitives.draw_leaf(generator))
    return tuple(nodes)


def no_crossover(
    first: Tree, second: Tree, primitives: Primitives, max_depth: int, generator: Generator
) -> Tree:
    return first


def subtree_crossover(
    first: Tree, second: Tree, primitives: Primitives, max_depth: int, generator: Generator
) -> Tree:
    """Put any subtree of the second parent anywhere in the first."""
    cut = pick(range(len(first)), generator)
    room = max_depth - levels(first)[cut]
    branch = subtree(second, pick(range(len(second)), generator))
    # Shortening the branch, where others reject the child, keeps crossover working at the limit.
    while len(branch) > room + 1 and depth(branch) > room:
        branch = subtree(branch, pick(children(branch), generator))
    return replace(first, cut, branch)


def one_point_crossover(
    first: Tree, second: Tree, primitives: Primitives, max_depth: int, generator: Generator
) -> Tree:
    """Cut both parents at one place below the root, in the region where their shapes agree."""
    places = _common_region(first, second)
    cut, donated = pick(places[1:] or places, generator)
    return replace(first, cut, subtree(second, donated))


def uniform_crossover(
    first: Tree, second: Tree, primitives: Primitives, max_depth: int, generator: Generator
) -> Tree:
    """Draw a donor at each common place: its symbol where the arities agree, else its whole subtree."""
    child: list[Node] = []
    for left, right in _common_region(first, second):
        donor, place = (first, left) if generator.random() < 0.5 else (second, right)
        if first[left].arity == second[right].arity:
            child.append(donor[place])
        else:
            child += subtree(donor, place)
    return tuple(child)


def append_crossover(
    first: Tree, second: Tree, primitives: Primitives, max_depth: int, generator: Generator
) -> Tree:
    """Keep all of the first parent, and set a subtree of the second beside it."""
    return _append(first, subtree(second, pick(range(len(second)), generator)), primitives, max_depth)


def _common_region(first: Tree, second: Tree) -> list[tuple[int, int]]:
    """The pairs of positions, in prefix order, whose ancestors have equal arities in both trees."""
    places, left, right = [], 0, 0
    while left < len(first):
        places.append((left, right))
        if first[left].arity == second[right].arity:
            left, right = left + 1, right + 1
        else:
            left, right = subtree_end(first, left), subtree_end(second, right)
    return places


def point_mutation(
    tree: Tree, places: Sequence[int], primitives: Primitives, max_depth: int, generator: Generator
) -> Tree:
    """Change the nodes at `places` and keep the shape."""
    nodes = list(tree)
    for place in places:
        node = tree[place]
        if node.arity:
            others = [other for other in primitives.functions if other.arity == node.arity and other != node]
            nodes[place] = pick(others or [node], generator)
        elif primitives.vary_leaf:
            nodes[place] = primitives.vary_leaf(node, generator)
        else:
            nodes[place] = primitives.draw_leaf(generator)
    return tuple(nodes)


def subtree_mutation(
    tree: Tree, places: Sequence[int], primitives: Primitives, max_depth: int, generator: Generator
) -> Tree:
    """Grow new branches at `places`."""
    level = levels(tree)
    # From the back, so that a replacement never moves a place still to come.
    for place in sorted(places, reverse=True):
        room = min(_MUTATION_DEPTH, max_depth - level[place])
        tree = replace(tree, place, grown_tree(primitives, room, generator))
    return tree


def insert_mutation(
    tree: Tree, places: Sequence[int], primitives: Primitives, max_depth: int, generator: Generator
) -> Tree:
    """Make the subtrees at `places` arguments of new functions, where the depth limit leaves room."""
    level = levels(tree)
    for place in sorted(places, reverse=True):
        kept, room = subtree(tree, place), max_depth - level[place] - 1
        if depth(kept) <= room:
            tree = replace(tree, place, _wrap(kept, primitives, min(_MUTATION_DEPTH, room), generator))
    return tree


def shrink_mutation(
    tree: Tree, places: Sequence[int], primitives: Primitives, max_depth: int, generator: Generator
) -> Tree:
    """Replace the functions at `places` by one of their arguments: the reverse of insertion."""
    for place in sorted(places, reverse=True):
        if tree[place].arity:
            tree = replace(tree, place, subtree(tree, pick(children(tree, place), generator)))
    return tree


def append_mutation(
    tree: Tree, places: Sequence[int], primitives: Primitives, max_depth: int, generator: Generator
) -> Tree:
    """Keep the tree, and set beside it new parts: random ones, or built on the subtrees at `places`."""
    for source in [subtree(tree, place) for place in places]:
        if generator.random() < 0.5:
            part = _wrap(source, primitives, 1, generator)
        else:
            part = grown_tree(primitives, min(_MUTATION_DEPTH + 1, max_depth - 1), generator)
        tree = _append(tree, part, primitives, max_depth)
    return tree


def _wrap(kept: Tree, primitives: Primitives, room: int, generator: Generator) -> Tree:
    """A random function of `kept` and of new arguments that are at most `room` deep."""
    function = pick(primitives.functions, generator)
    arguments = [grown_tree(primitives, room, generator) for _ in range(function.arity - 1)]
    arguments.insert(pick(range(function.arity), generator), kept)
    return sum(arguments, (function,))


def _append(tree: Tree, part: Tree, primitives: Primitives, max_depth: int) -> Tree:
    """Join `part` to the operand of the tree's top joins that leaves the most room, if any leaves enough."""
    joiner = primitives.joiner
    if joiner is None:
        return tree
    level, part_depth = levels(tree), depth(part)
    options, start = [], 0
    while start < len(tree):
        if tree[start] == joiner:
            start += 1
        else:
            end = subtree_end(tree, start)
            options.append((1 + max(*level[start:end], level[start] + part_depth), start, end))
            start = end
    reached, start, end = min(options)
    return (*tree[:start], joiner, *tree[start:end], *part, *tree[end:]) if reached <= max_depth else tree


CROSSOVERS: dict[str, Callable[[Tree, Tree, Primitives, int, Generator], Tree]] = {
    "none": no_crossover,
    "subtree": subtree_crossover,
    "one_point": one_point_crossover,
    "uniform": uniform_crossover,
    "append": append_crossover,
}
MUTATIONS: dict[str, Callable[[Tree, Sequence[int], Primitives, int, Generator], Tree]] = {
    "point": point_mutation,
    "subtree": subtree_mutation,
    "insert": insert_mutation,
    "shrink": shrink_mutation,
    "append": append_mutation,
}
