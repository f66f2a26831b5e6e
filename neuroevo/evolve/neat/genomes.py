"""A population of NEAT genomes as two sorted tables, one of edge genes and one of node genes.

The key of a gene holds the index of its genome in the high bits, and the gene's number in the low bits. One
binary search can then match genes across the whole population.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.topology import positions_of_runs, stable_order, starts_of

NUMBER_BITS = 44
DELAYED = 1 << (NUMBER_BITS - 1)  # the bit that a delayed edge has in its innovation number


class Edges(NamedTuple):
    """A table of edge genes, with one entry per gene in each array."""

    key: np.ndarray  # the genome's index and the innovation number
    source: np.ndarray  # node numbers, which stay the same throughout a search
    target: np.ndarray
    weight: np.ndarray
    enabled: np.ndarray

    @property
    def delayed(self) -> np.ndarray:
        return self.key & DELAYED > 0


class Nodes(NamedTuple):
    """A table of the genes of outputs and hidden nodes."""

    key: np.ndarray  # the genome's index and the node number; inputs have no genes
    bias: np.ndarray
    activation: np.ndarray


Table = TypeVar("Table", Edges, Nodes)


def innovation(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the innovation numbers of edges. An edge has the same number in every genome, and edges of newer
    nodes have higher ones.
    """
    newer = np.maximum(source, target)
    return newer * newer + np.where(source > target, newer + target, source)


def key_of(genome: np.ndarray, number: np.ndarray) -> np.ndarray:
    """Combine the indices of genomes and the numbers of genes into keys."""
    return (genome << NUMBER_BITS) | number


def genome_of(key: np.ndarray) -> np.ndarray:
    """Return the index of the genome in each key."""
    return key >> NUMBER_BITS


def number_of(key: np.ndarray) -> np.ndarray:
    """Return the number of the gene in each key."""
    return key & ((1 << NUMBER_BITS) - 1)


def edges_of(
    genome: np.ndarray,
    source: np.ndarray,
    target: np.ndarray,
    weight: np.ndarray,
    delayed: np.ndarray | bool = False,
) -> Edges:
    """Create enabled edge genes. The table is not sorted."""
    key = key_of(genome, innovation(source, target) | delayed * DELAYED)
    return Edges(key, source, target, weight.astype(np.float32), np.ones(len(key), dtype=bool))


def nodes_of(genome: np.ndarray, number: np.ndarray, activation: int | np.ndarray) -> Nodes:
    """Create node genes with a bias of 0. The table is not sorted."""
    codes = np.broadcast_to(activation, number.shape).astype(np.uint8)
    return Nodes(key_of(genome, number), np.zeros(len(number), dtype=np.float32), codes)


def pick(table: Table, rows: np.ndarray) -> Table:
    """Return some rows of a table. `rows` are indices or a mask."""
    rows = np.flatnonzero(rows) if rows.dtype == bool else rows
    return type(table)(*(column.take(rows) for column in table))


def merge(first: Table, *others: Table) -> Table:
    """Join tables into one sorted table. Of genes with the same key, that of the earliest table stays."""
    joined = type(first)(*(np.concatenate(columns) for columns in zip(first, *others, strict=True)))
    order = np.argsort(joined.key, kind="stable")
    return pick(joined, order[np.diff(joined.key.take(order), prepend=-1) > 0])


def distinct(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the same as `np.unique(numbers, return_inverse=True)`, by a faster sort."""
    order = stable_order(numbers)
    ordered = numbers.take(order)
    firsts = np.flatnonzero(np.diff(ordered, prepend=-1) > 0)
    inverse = np.empty_like(order)
    inverse[order] = np.repeat(np.arange(len(firsts)), np.diff(firsts, append=len(order)))
    return ordered[firsts], inverse


def find(ordered: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each wanted value in the sorted array `ordered`, and whether it is there at all."""
    if not len(ordered):
        return np.zeros(len(wanted), dtype=np.int64), np.zeros(len(wanted), dtype=bool)
    place = np.minimum(np.searchsorted(ordered, wanted), len(ordered) - 1)
    return place, ordered.take(place) == wanted


@dataclass(frozen=True, eq=False)
class Genomes:
    """A batch of `size` genomes. Operations return a new batch and leave this one unchanged."""

    n_inputs: int
    n_outputs: int
    size: int
    edges: Edges
    nodes: Nodes

    @cached_property
    def edge_owner(self) -> np.ndarray:
        """The genome that each edge gene belongs to."""
        return genome_of(self.edges.key)

    @cached_property
    def node_owner(self) -> np.ndarray:
        """The genome that each node gene belongs to."""
        return genome_of(self.nodes.key)

    @cached_property
    def edge_starts(self) -> np.ndarray:
        """The `[size + 1]` offsets of the genomes in the table of edges."""
        return np.searchsorted(self.edges.key, np.arange(self.size + 1) << NUMBER_BITS)

    @cached_property
    def node_starts(self) -> np.ndarray:
        """The `[size + 1]` offsets of the genomes in the table of nodes."""
        return np.searchsorted(self.nodes.key, np.arange(self.size + 1) << NUMBER_BITS)

    @cached_property
    def n_edges(self) -> np.ndarray:
        return np.diff(self.edge_starts)

    @property
    def n_hidden(self) -> np.ndarray:
        return np.diff(self.node_starts) - self.n_outputs

    @property
    def hidden(self) -> np.ndarray:
        """The rows of `nodes` that are hidden nodes."""
        return np.flatnonzero(number_of(self.nodes.key) >= self.n_inputs + self.n_outputs)

    def take(self, members: np.ndarray) -> Self:
        """Return the genomes with these indices, which may repeat."""

        def taken(table: Table, starts: np.ndarray) -> Table:
            rows, counts = positions_of_runs(starts, members)
            picked = pick(table, rows)
            moved = np.repeat((np.arange(len(members)) - members) << NUMBER_BITS, counts)
            return picked._replace(key=picked.key + moved)

        edges = taken(self.edges, self.edge_starts)
        nodes = taken(self.nodes, self.node_starts)
        return replace(self, size=len(members), edges=edges, nodes=nodes)

    def member(self, genome: int) -> Self:
        """Return one genome. It shares memory with this batch, so it is faster than `take`."""

        def cut(table: Table, starts: np.ndarray) -> Table:
            key, *others = (column[starts[genome] : starts[genome + 1]] for column in table)
            return type(table)(number_of(key), *others)

        edges = cut(self.edges, self.edge_starts)
        nodes = cut(self.nodes, self.node_starts)
        return replace(self, size=1, edges=edges, nodes=nodes)

    def followed_by(self, other: Self) -> Self:
        """Return these genomes and then those of `other`."""
        shift = self.size << NUMBER_BITS
        edges = merge(self.edges, other.edges._replace(key=other.edges.key + shift))
        nodes = merge(self.nodes, other.nodes._replace(key=other.nodes.key + shift))
        return replace(self, size=self.size + other.size, edges=edges, nodes=nodes)

    def local(self, genome: np.ndarray, node: np.ndarray) -> np.ndarray:
        """Return the number that each node has in the graph of its genome, or -1 if the genome lacks it."""
        local = node.copy()
        own = np.flatnonzero(node >= self.n_inputs + self.n_outputs)
        genome = genome.take(own)
        place, found = find(self.nodes.key, key_of(genome, node.take(own)))
        local[own] = np.where(found, self.n_inputs + place - self.node_starts.take(genome), -1)
        return local

    def graphs(self) -> GraphBatch:
        """Return the nets that the genomes describe. Disabled edges are left out."""
        rows = np.flatnonzero(self.edges.enabled)
        owner = self.edge_owner.take(rows)
        return GraphBatch(
            self.n_inputs,
            self.n_outputs,
            np.searchsorted(rows, self.edge_starts),
            self.node_starts,
            self.local(owner, self.edges.source.take(rows)),
            self.local(owner, self.edges.target.take(rows)),
            self.edges.weight.take(rows),
            self.nodes.bias,
            self.nodes.activation,
            self.edges.delayed.take(rows),
        )

    def with_numbers(self, graphs: GraphBatch) -> Self:
        """Return these genomes with the weights and biases of `graphs`, a tuned result of `graphs()`."""
        weight = self.edges.weight.copy()
        weight[self.edges.enabled] = graphs.weight
        edges = self.edges._replace(weight=weight)
        return replace(self, edges=edges, nodes=self.nodes._replace(bias=graphs.bias))

    def state_dict(self) -> dict[str, Any]:
        shape = [self.n_inputs, self.n_outputs, self.size]
        return {"shape": shape, "edges": self.edges._asdict(), "nodes": self.nodes._asdict()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        n_inputs, n_outputs, size = state["shape"]
        return cls(n_inputs, n_outputs, size, Edges(**state["edges"]), Nodes(**state["nodes"]))


def lowest(owner: np.ndarray, priority: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Choose, for each genome g, the `counts[g]` of its candidates that have the lowest `priority`.

    `owner` gives the genome of each candidate. The result holds the indices of the chosen candidates.
    """
    wanted = np.flatnonzero((counts > 0).take(owner))
    by_priority = wanted[np.argsort(priority[wanted], kind="stable")]
    order = by_priority[stable_order(owner[by_priority])]
    ends = starts_of(np.bincount(owner[order], minlength=len(counts)))[:-1] + counts
    return order[np.arange(len(order)) < ends[owner[order]]]
