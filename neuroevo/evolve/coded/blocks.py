"""Networks that are written as trees of blocks, and searched by genetic programming (GP).

A leaf is a block of inputs or of neurons. `A + B` puts two parts side by side. `A > B` connects the nodes of
A that feed nothing to the neurons of B that no neuron feeds.
"""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from neuroevo.core.errors import check_range
from neuroevo.evolve.coded.base import Blueprint, CodedPopulation, fully_connected
from neuroevo.evolve.loop import GraphDesigner
from neuroevo.evolve.population import Population, SearchSpace
from neuroevo.gp.search import GPOperators, TreeSearch
from neuroevo.gp.tree import Node, Primitives, Tree, fold
from neuroevo.nets.activations import ACTIVATIONS

BESIDE = Node("+", 2)
INTO = Node(">", 2)
INPUTS = "inputs"  # a leaf whose value is a tuple of inputs
NEURONS = "neurons"  # a leaf whose value is (count, activation, label)
LABELS = 2**12  # a block has one of this many labels, by which its neurons inherit weights
MAX_BLOCK = 64


@dataclass(kw_only=True)
class BlocksDesigner(GraphDesigner):
    """Evolves trees that combine blocks of inputs and neurons, by genetic programming."""

    max_neurons: int = 8  # the most neurons in one block
    gp: GPOperators = field(default_factory=lambda: GPOperators(max_depth=4))
    name = "gp"
    selects_inputs = True

    def __post_init__(self) -> None:
        check_range("designer.max_neurons", self.max_neurons, 1, MAX_BLOCK)
        check_range("designer.gp.max_depth", self.gp.max_depth, 1, 7)

    def population(self, space: SearchSpace, rng: np.random.Generator) -> Population:
        return BlocksPopulation(self, space, rng)


def decode(tree: Tree, n_inputs: int, n_outputs: int) -> Blueprint:
    """Convert a tree to the structure of a net.

    Neurons that nothing feeds read all the inputs in the tree. Nodes that feed nothing then feed the outputs.
    """
    first = n_inputs + n_outputs
    activation: list[int] = []
    tag: list[int] = []
    seen: Counter[int] = Counter()

    def visit(node: Node, parts: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
        """Return the nodes and the `[2, edges]` edges of a subtree, given those of its `parts`."""
        none = np.zeros((2, 0), dtype=np.int64)
        if node.symbol == INPUTS:
            return np.array(node.value, dtype=np.int64), none
        if node.symbol == NEURONS:
            count, code, label = node.value
            # Crossover may duplicate a block, and each duplicate needs its own neurons.
            tag.extend((seen[label] * LABELS + label) * MAX_BLOCK + np.arange(count))
            seen[label] += 1
            activation.extend([code] * count)
            return first + np.arange(len(tag) - count, len(tag)), none
        (left, left_edges), (right, right_edges) = parts
        edges = [left_edges, right_edges]
        if node == INTO:
            fed = right_edges[1, right_edges[0] >= first]
            unfed = np.setdiff1d(right[right >= first], fed)
            edges.append(fully_connected(np.setdiff1d(left, left_edges[0]), unfed))
        return np.union1d(left, right), np.concatenate(edges, axis=1)

    nodes, edges = fold(tree, visit)
    unfed = np.setdiff1d(nodes[nodes >= first], edges[1])
    edges = np.hstack([edges, fully_connected(nodes[nodes < first], unfed)])
    unread = np.setdiff1d(nodes, edges[0])
    edges = np.hstack([edges, fully_connected(unread, n_inputs + np.arange(n_outputs))])
    source, target = np.unique(edges, axis=1)
    return Blueprint(source, target, np.array(activation, dtype=np.int64), np.array(tag, dtype=np.int64))


class BlocksPopulation(CodedPopulation):
    """The trees of a `BlocksDesigner`."""

    saved = (*CodedPopulation.saved, "_stale")

    def __init__(self, settings: BlocksDesigner, space: SearchSpace, rng: np.random.Generator) -> None:
        super().__init__(space, rng)
        self.max_neurons = settings.max_neurons
        self.search = TreeSearch(
            Primitives(functions=(BESIDE, INTO), draw_leaf=self._draw_leaf, vary_leaf=self._vary_leaf),
            settings.gp.sized(space.population),
            rng,
            generations=space.generations,
        )
        self._stale = False  # whether the rows have changed since the kept trees were scored

    def _draw_leaf(self, rng: np.random.Generator) -> Node:
        if rng.random() < 0.6:
            size = rng.integers(1, max(4, len(self.space.profile.usable) // 8) + 1)
            return Node(INPUTS, 0, tuple(np.unique(self.space.profile.draw(int(size), rng)).tolist()))
        value = rng.integers([1, 0, 0], [self.max_neurons + 1, len(ACTIVATIONS), LABELS])
        return Node(NEURONS, 0, tuple(value.tolist()))

    def _vary_leaf(self, leaf: Node, rng: np.random.Generator) -> Node:
        if leaf.symbol == NEURONS:
            count, activation, label = leaf.value
            if rng.integers(2) == 0:
                count = int(rng.integers(1, self.max_neurons + 1))
            else:
                activation = int(rng.integers(len(ACTIVATIONS)))
            return leaf._replace(value=(count, activation, label))
        inputs = rng.permutation(leaf.value)
        step = max(1, len(leaf.value) // 8)
        if len(inputs) > 1 and rng.random() < 0.5:
            return leaf._replace(value=tuple(np.sort(inputs[step:]).tolist()))
        return leaf._replace(value=tuple(np.union1d(inputs, self.space.profile.draw(step, rng)).tolist()))

    def _propose(self) -> list[Blueprint]:
        trees = self.search.population if self._stale else self.search.ask()
        return [decode(tree, self.space.n_inputs, self.space.n_outputs) for tree in trees]

    def _learn(self, losses: np.ndarray) -> None:
        (self.search.rescore if self._stale else self.search.tell)(losses)
        self._stale = False

    def refresh(self, keep_best: bool) -> None:
        super().refresh(keep_best)
        self._stale = True
