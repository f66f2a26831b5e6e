"""A population of graphs in one set of arrays, which avoids a Python object for each member."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from neuroevo.core.errors import InputError
from neuroevo.nets.graph import EDGE_ARRAYS, NODE_ARRAYS, Graph, fill_delayed
from neuroevo.nets.topology import positions_of_runs, reaches, starts_of


@dataclass(frozen=True, eq=False)
class GraphBatch:
    """P graphs with the same inputs and outputs. Indexing or iterating gives `Graph` objects.

    Each array is the concatenation of the members' arrays, in which every member keeps its own node numbers.
    `edge_starts` and `node_starts` are `[P + 1]`: where each member begins, and where the last one ends.
    """

    n_inputs: int
    n_outputs: int
    edge_starts: np.ndarray
    node_starts: np.ndarray
    source: np.ndarray
    target: np.ndarray
    weight: np.ndarray
    bias: np.ndarray
    activation: np.ndarray
    delayed: np.ndarray = field(default_factory=lambda: np.zeros(0, dtype=bool))

    def __post_init__(self) -> None:
        fill_delayed(self)

    @classmethod
    def of(cls, graphs: Iterable[Graph]) -> "GraphBatch":
        """Collect graphs into a batch. A `GraphBatch` is returned as it is."""
        if isinstance(graphs, GraphBatch):
            return graphs
        members = list(graphs)
        for graph in members:
            if not isinstance(graph, Graph):
                kind = type(graph).__name__
                raise InputError(f"Expected a Graph, such as net.graph or nets.graphs[0], not a {kind}.")
        shapes = {(graph.n_inputs, graph.n_outputs) for graph in members}
        if len(shapes) != 1:
            raise InputError(
                f"A population needs at least one graph, all of one (inputs, outputs); got {sorted(shapes)}."
            )
        edge_starts = starts_of(np.array([len(graph.weight) for graph in members]))
        node_starts = starts_of(np.array([len(graph.bias) for graph in members]))
        n_inputs, n_outputs = shapes.pop()
        return cls(n_inputs, n_outputs, edge_starts, node_starts, **_joined(members))

    def followed_by(self, other: "GraphBatch") -> "GraphBatch":
        """Return a batch of these members and then those of `other`."""
        edge_starts = np.concatenate([self.edge_starts[:-1], len(self.weight) + other.edge_starts])
        node_starts = np.concatenate([self.node_starts[:-1], len(self.bias) + other.node_starts])
        return GraphBatch(self.n_inputs, self.n_outputs, edge_starts, node_starts, **_joined([self, other]))

    def __len__(self) -> int:
        return len(self.edge_starts) - 1

    def __getitem__(self, member: int) -> Graph:
        member = range(len(self))[member_index(member)]
        edges = slice(*self.edge_starts[member : member + 2])
        nodes = slice(*self.node_starts[member : member + 2])
        arrays = {name: array.copy() for name, array in self._indexed(edges, nodes).items()}
        return Graph(self.n_inputs, self.n_outputs, **arrays)

    def _indexed(self, edges: slice | np.ndarray, nodes: slice | np.ndarray) -> dict[str, np.ndarray]:
        of_edges = {name: getattr(self, name)[edges] for name in EDGE_ARRAYS}
        return of_edges | {name: getattr(self, name)[nodes] for name in NODE_ARRAYS}

    def __iter__(self) -> Iterator[Graph]:
        return (self[member] for member in range(len(self)))

    def take(self, members: np.ndarray) -> Self:
        """Return a batch of the members at these positions. A position may repeat."""
        edges, n_edges = positions_of_runs(self.edge_starts, members)
        nodes, n_nodes = positions_of_runs(self.node_starts, members)
        arrays: dict[str, Any] = self._indexed(edges, nodes)
        return replace(self, edge_starts=starts_of(n_edges), node_starts=starts_of(n_nodes), **arrays)

    def with_edges(self, kept: np.ndarray) -> Self:
        """Return a batch with all the nodes but only the edges for which the mask `kept` is true."""
        starts = np.searchsorted(np.flatnonzero(kept), self.edge_starts)
        return replace(self, edge_starts=starts, **{name: getattr(self, name)[kept] for name in EDGE_ARRAYS})

    def topologies(self) -> tuple[np.ndarray, ...]:
        """Return all the arrays except the weights and biases."""
        return self.edge_starts, self.node_starts, self.source, self.target, self.activation, self.delayed

    @property
    def sizes(self) -> np.ndarray:
        """`[P]`: each member's number of weights and biases, which measures the cost of running it."""
        return np.diff(self.edge_starts) + np.diff(self.node_starts)

    @cached_property
    def edge_owner(self) -> np.ndarray:
        """`[edges]`: the member to which each edge belongs."""
        return np.repeat(np.arange(len(self)), np.diff(self.edge_starts))

    @cached_property
    def node_owner(self) -> np.ndarray:
        """`[nodes]`: the member to which each output or hidden node belongs."""
        return np.repeat(np.arange(len(self)), np.diff(self.node_starts))

    def joint(self, member: np.ndarray, node: np.ndarray) -> np.ndarray:
        """Convert members' own node numbers to joint numbers.

        Joint numbers treat the batch as one graph: first the shared inputs, and then each member's nodes.
        """
        return node + (node >= self.n_inputs) * self.node_starts.take(member)

    @cached_property
    def joint_edges(self) -> tuple[np.ndarray, np.ndarray]:
        """The source and the target of each edge, in joint numbers."""
        return self.joint(self.edge_owner, self.source), self.joint(self.edge_owner, self.target)

    @property
    def joint_outputs(self) -> np.ndarray:
        """`[P * outputs]`: the joint numbers of all members' outputs."""
        return (self.n_inputs + self.node_starts[:-1, None] + np.arange(self.n_outputs)).ravel()

    @cached_property
    def _live_edges(self) -> np.ndarray:
        source, target = self.joint_edges
        outputs = np.zeros(self.n_inputs + len(self.bias), dtype=bool)
        outputs[self.joint_outputs] = True
        return reaches(source, target, outputs)[target]

    @cached_property
    def macs(self) -> np.ndarray:
        """`[P]`: each member's `Graph.macs`."""
        return np.diff(np.searchsorted(np.flatnonzero(self._live_edges), self.edge_starts))

    @cached_property
    def n_inputs_read(self) -> np.ndarray:
        """`[P]`: how many inputs each member's outputs depend on."""
        reads = self._live_edges & (self.source < self.n_inputs)
        read = np.zeros((len(self), self.n_inputs), dtype=bool)
        read[self.edge_owner[reads], self.source[reads]] = True
        return read.sum(axis=1)


def member_index(member: Any) -> int:
    """Return the position of one member as an int, or raise a TypeError that says what a position is."""
    try:
        return operator.index(member)
    except TypeError:
        raise TypeError(
            f"Take one member by its number, not by {member!r}. To slice, use list(nets)."
        ) from None


def _joined(parts: Sequence[Graph | GraphBatch]) -> dict[str, np.ndarray]:
    return {key: np.concatenate([getattr(part, key) for part in parts]) for key in EDGE_ARRAYS + NODE_ARRAYS}
