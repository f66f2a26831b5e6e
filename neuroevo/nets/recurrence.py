"""One step of nets with delayed edges, as a net without any, whose inputs and outputs include the state.

A net's state is the last values of its delayed edges' sources, in the order of their numbers.
"""

from typing import NamedTuple

import numpy as np

from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.nets.topology import depths, stable_order, starts_of

STATE_LIMIT = 1e18  # a state is held within this size, so that feedback that explodes gives no NaN
NONE = -1
ZERO, ONE, FIRST_INPUT = 0, 1, 2  # slots


class StepValues(NamedTuple):
    """Values are numbered: each member's inputs and state, `width` in all, and then all members' nodes."""

    width: int
    source: np.ndarray  # [edges]
    target: np.ndarray
    results: np.ndarray  # [P, outputs + state]; NONE where a member's state is shorter than the longest

    @classmethod
    def of(cls, graphs: GraphBatch) -> "StepValues":
        size, n_inputs, owner, late = len(graphs), graphs.n_inputs, graphs.edge_owner, graphs.delayed
        span = n_inputs + len(graphs.bias)
        kept, read = np.unique(owner[late] * span + graphs.source[late], return_inverse=True)
        keeper, node = np.divmod(kept, span)
        place = np.arange(len(kept)) - np.searchsorted(keeper, keeper)
        n_state = int(place.max(initial=-1)) + 1
        width = n_inputs + n_state
        first_node = size * width + graphs.node_starts[:-1]

        def value(member: np.ndarray, node: np.ndarray) -> np.ndarray:
            return node + np.where(node < n_inputs, member * width, first_node[member] - n_inputs)

        source = value(owner, graphs.source)
        source[late] = (keeper * width + n_inputs + place)[read]
        results = np.full((size, graphs.n_outputs + n_state), NONE)
        results[:, : graphs.n_outputs] = first_node[:, None] + np.arange(graphs.n_outputs)
        results[keeper, graphs.n_outputs + place] = value(keeper, node)
        return cls(width, source, value(owner, graphs.target), results)


def unrolled(graphs: GraphBatch) -> Graph:
    """All members as one graph, from each one's inputs and state to each one's outputs and next state.

    Its outputs copy the members' nodes, so its edges are the members' and then some of weight 1, and its
    nodes are those outputs and then the members'.
    """
    step = StepValues.of(graphs)
    n_inputs, results = len(graphs) * step.width, step.results.ravel()
    copied = np.flatnonzero(results != NONE)
    source = np.append(step.source, results[copied])
    return Graph(
        n_inputs,
        len(results),
        source + len(results) * (source >= n_inputs),
        np.append(step.target + len(results), n_inputs + copied),
        np.append(graphs.weight, np.ones(len(copied), np.float32)),
        np.append(np.zeros(len(results), np.float32), graphs.bias),
        np.append(np.zeros(len(results), np.uint8), graphs.activation),
    )


class StepTables(NamedTuple):
    """A step for a compiled loop, in int32. It reads the module's own numbers, so it is never out of date.

    Members run in parts. A part's slots hold 0, 1, its members' inputs and states, and then its nodes. These
    stand in runs of one depth and one activation, and within a run by their number of edges, so that a
    processor foresees where each sum ends. A bias is an edge from the slot that holds 1.
    """

    parts: np.ndarray  # [parts + 1, 2]: the first member and the first run
    runs: np.ndarray  # [runs + 1, 2]: the first node and the activation
    first_edge: np.ndarray  # [nodes + 1]
    edges: np.ndarray  # [edges + nodes, 2]: the place of its weight among the numbers, and its source's slot
    results: np.ndarray  # [P, outputs + state]: slots


def step_tables(graphs: GraphBatch, order: np.ndarray, part_slots: int) -> tuple[StepTables, int]:
    """The tables, and the slots of the largest part. `order` is that of the module's numbers."""
    step, size, n_nodes = StepValues.of(graphs), len(graphs), len(graphs.bias)
    n_read, members = size * step.width, np.arange(size)
    needs = members * step.width + graphs.node_starts[:-1]
    _, first_member, part_of = np.unique(needs // part_slots, return_index=True, return_inverse=True)
    first_member, part = np.append(first_member, size), part_of[graphs.node_owner]

    node = np.append(step.target - n_read, np.arange(n_nodes))
    degree, depth = np.bincount(node), depths(step.source, step.target, n_read + n_nodes)[n_read:]
    run = (part * (depth.max() + 1) + depth) * 256 + graphs.activation
    by_run = stable_order(run * (degree.max() + 1) + degree)
    place = np.argsort(by_run)
    first_node = np.flatnonzero(np.diff(run[by_run], prepend=-1))

    first_slot = FIRST_INPUT + np.diff(first_member) * step.width  # of each part's nodes
    part_starts = graphs.node_starts[first_member]
    slot = np.concatenate(
        [
            FIRST_INPUT + np.arange(n_read) - np.repeat(first_member[part_of] * step.width, step.width),
            first_slot[part] + place - part_starts[part],
            [ZERO],  # for NONE
        ]
    )
    sources = np.append(slot[step.source], np.full(n_nodes, ONE))
    tables = (
        np.stack([first_member, np.searchsorted(first_node, part_starts)], 1),
        np.stack([np.append(first_node, n_nodes), np.append(graphs.activation[by_run[first_node]], 0)], 1),
        starts_of(degree[by_run]),
        np.stack([np.argsort(order), sources], 1)[stable_order(place[node])],
        slot[step.results],
    )
    return StepTables(*(one.astype(np.int32) for one in tables)), int(
        (first_slot + np.diff(part_starts)).max()
    )
