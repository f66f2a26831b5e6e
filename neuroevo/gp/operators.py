"""Initialisation, crossover and mutation of trees. Children stay within their parents' depth limit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from numpy.random import Generator

from neuroevo.gp.tree import (
    Node,
    Primitives,
    Tree,
    children,
    depth,
    levels,
    operand_spans,
    replace,
    subtree,
    subtree_end,
)

T = TypeVar("T")

INITIALISATIONS = ("full", "grow", "half_and_half")
_BRANCH_CHANCE = 0.6  # the probability that a grown tree puts a function where it could put a leaf
_MUTATION_DEPTH = 2  # the depth of the branches that subtree mutation grows


def pick(options: Sequence[T], generator: Generator) -> T:
    """Choose one option at random. This is several times faster than `generator.choice`."""
    return options[int(generator.random() * len(options))]


def _common_region(first: Tree, second: Tree) -> list[tuple[int, int]]:
    """Return the pairs of positions, in prefix order, whose ancestors have equal arities in both trees."""
    places = []
    left = 0
    right = 0
    while left < len(first):
        places.append((left, right))
        if first[left].arity == second[right].arity:
            left, right = left + 1, right + 1
        else:
            left, right = subtree_end(first, left), subtree_end(second, right)
    return places


@dataclass(frozen=True)
class Variation:
    """The genetic operators for one set of primitives, one depth limit and one random generator.

    A crossover takes two parents. A mutation takes a tree and `places`, the positions of the nodes to change.
    """

    primitives: Primitives
    max_depth: int
    generator: Generator

    def initial_tree(self, method: str, room: int) -> Tree:
        """Draw a tree that is at most `room` deep, by one of `INITIALISATIONS`.

        A full tree has every leaf at that depth, and a grown tree may end sooner. `half_and_half` draws one
        of those two methods, and a depth.
        """
        if method == "half_and_half":
            method = pick(("full", "grow"), self.generator)
            room = pick(range(1, room + 1), self.generator)
        return self._grown(room, 1.0 if method == "full" else _BRANCH_CHANCE)

    def _grown(self, room: int, branch_chance: float = _BRANCH_CHANCE) -> Tree:
        nodes = []
        pending = [room]
        while pending:
            room = pending.pop()
            if room > 0 and self.generator.random() < branch_chance:
                nodes.append(pick(self.primitives.functions, self.generator))
                pending += [room - 1] * nodes[-1].arity
            else:
                nodes.append(self.primitives.draw_leaf(self.generator))
        return tuple(nodes)

    def no_crossover(self, first: Tree, second: Tree) -> Tree:
        """Return the first parent, so that only mutation acts."""
        return first

    def subtree_crossover(self, first: Tree, second: Tree) -> Tree:
        """Put any subtree of the second parent anywhere in the first."""
        cut = pick(range(len(first)), self.generator)
        room = self.max_depth - levels(first)[cut]
        branch = subtree(second, pick(range(len(second)), self.generator))
        # The branch is shortened and the child is never rejected, so crossover works at the depth limit.
        while len(branch) > room + 1 and depth(branch) > room:
            branch = subtree(branch, pick(children(branch), self.generator))
        return replace(first, cut, branch)

    def one_point_crossover(self, first: Tree, second: Tree) -> Tree:
        """Cut both parents at one place below the root, in the region where their shapes agree."""
        places = _common_region(first, second)
        cut, donated = pick(places[1:] or places, self.generator)
        return replace(first, cut, subtree(second, donated))

    def uniform_crossover(self, first: Tree, second: Tree) -> Tree:
        """Choose a parent at each common position. Take its node if the arities agree, else its subtree."""
        child: list[Node] = []
        for left, right in _common_region(first, second):
            donor, place = (first, left) if self.generator.random() < 0.5 else (second, right)
            if first[left].arity == second[right].arity:
                child.append(donor[place])
            else:
                child += subtree(donor, place)
        return tuple(child)

    def append_crossover(self, first: Tree, second: Tree) -> Tree:
        """Keep all of the first parent, and join a subtree of the second to it."""
        return self._append(first, subtree(second, pick(range(len(second)), self.generator)))

    def point_mutation(self, tree: Tree, places: Sequence[int]) -> Tree:
        """Change the nodes at `places` and keep the shape."""
        nodes = list(tree)
        for place in places:
            node = tree[place]
            if node.arity:
                functions = self.primitives.functions
                others = [other for other in functions if other.arity == node.arity and other != node]
                nodes[place] = pick(others or [node], self.generator)
            elif self.primitives.vary_leaf:
                nodes[place] = self.primitives.vary_leaf(node, self.generator)
            else:
                nodes[place] = self.primitives.draw_leaf(self.generator)
        return tuple(nodes)

    def subtree_mutation(self, tree: Tree, places: Sequence[int]) -> Tree:
        """Grow new branches at `places`."""
        level = levels(tree)
        # From the back, so that a replacement never moves a place still to come.
        for place in sorted(places, reverse=True):
            room = min(_MUTATION_DEPTH, self.max_depth - level[place])
            tree = replace(tree, place, self._grown(room))
        return tree

    def insert_mutation(self, tree: Tree, places: Sequence[int]) -> Tree:
        """Make the subtrees at `places` arguments of new functions, where the depth limit leaves room."""
        level = levels(tree)
        for place in sorted(places, reverse=True):
            kept = subtree(tree, place)
            room = self.max_depth - level[place] - 1
            if depth(kept) <= room:
                tree = replace(tree, place, self._wrap(kept, min(_MUTATION_DEPTH, room)))
        return tree

    def shrink_mutation(self, tree: Tree, places: Sequence[int]) -> Tree:
        """Replace the functions at `places` by one of their arguments: the reverse of insertion."""
        for place in sorted(places, reverse=True):
            if tree[place].arity:
                tree = replace(tree, place, subtree(tree, pick(children(tree, place), self.generator)))
        return tree

    def append_mutation(self, tree: Tree, places: Sequence[int]) -> Tree:
        """Keep the tree, and join new parts to it: random ones, or ones built on the subtrees at `places`."""
        for source in [subtree(tree, place) for place in places]:
            if self.generator.random() < 0.5:
                part = self._wrap(source, 1)
            else:
                part = self._grown(min(_MUTATION_DEPTH + 1, self.max_depth - 1))
            tree = self._append(tree, part)
        return tree

    def _wrap(self, kept: Tree, room: int) -> Tree:
        """Return a random function of `kept` and of new arguments that are at most `room` deep."""
        function = pick(self.primitives.functions, self.generator)
        arguments = [self._grown(room) for _ in range(function.arity - 1)]
        arguments.insert(pick(range(function.arity), self.generator), kept)
        return sum(arguments, (function,))

    def _append(self, tree: Tree, part: Tree) -> Tree:
        """Join `part` to the top-level operand where the result is shallowest, if it fits the limit."""
        joiner = self.primitives.joiner
        if joiner is None:
            return tree
        level = levels(tree)
        height = depth(part)
        spans = operand_spans(tree, (joiner,))
        options = [(1 + max(*level[start:end], level[start] + height), start, end) for start, end in spans]
        reached, start, end = min(options)
        if reached > self.max_depth:
            return tree
        return (*tree[:start], joiner, *tree[start:end], *part, *tree[end:])


CROSSOVERS: dict[str, Callable[[Variation, Tree, Tree], Tree]] = {
    "none": Variation.no_crossover,
    "subtree": Variation.subtree_crossover,
    "one_point": Variation.one_point_crossover,
    "uniform": Variation.uniform_crossover,
    "append": Variation.append_crossover,
}
MUTATIONS: dict[str, Callable[[Variation, Tree, Sequence[int]], Tree]] = {
    "point": Variation.point_mutation,
    "subtree": Variation.subtree_mutation,
    "insert": Variation.insert_mutation,
    "shrink": Variation.shrink_mutation,
    "append": Variation.append_mutation,
}
