"""Rewriting one step of recurrent nets as a feed-forward net whose inputs and outputs include the state.

A net's state is the previous values of the nodes at which its delayed edges start, in the order of the nodes.
"""

from typing import NamedTuple

import numpy as np

from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.nets.topology import depths, stable_order, starts_of

STATE_LIMIT = 1e18  # states are clamped to this magnitude, so that exploding feedback gives no NaN
NONE = -1
# The slots that hold the constant 0, the constant 1 and the first input.
ZERO = 0
ONE = 1
FIRST_INPUT = 2


class StepValues(NamedTuple):
    """The edges of one step of a whole population, with all values in one numbering.

    First come each member's inputs and state, which are `width` values a member. Then come all members'
    nodes.
    """

    width: int
    source: np.ndarray  # [edges]
    target: np.ndarray
    results: np.ndarray  # [P, outputs + state]; NONE where a member's state is shorter than the longest

    @classmethod
    def of(cls, graphs: GraphBatch) -> "StepValues":
        """Number the values of these graphs, and make each delayed edge read from the state."""
        size = len(graphs)
        n_inputs = graphs.n_inputs
        owner = graphs.edge_owner
        delayed = graphs.delayed
        span = n_inputs + len(graphs.bias)
        # Each distinct source of a delayed edge gets a place in the state of its member, the `keeper`.
        kept, read = np.unique(owner[delayed] * span + graphs.source[delayed], return_inverse=True)
        keeper, node = np.divmod(kept, span)
        place = np.arange(len(kept)) - np.searchsorted(keeper, keeper)
        n_state = int(place.max(initial=-1)) + 1
        width = n_inputs + n_state
        first_node = size * width + graphs.node_starts[:-1]

        def value(member: np.ndarray, node: np.ndarray) -> np.ndarray:
            return node + np.where(node < n_inputs, member * width, first_node[member] - n_inputs)

        source = value(owner, graphs.source)
        source[delayed] = (keeper * width + n_inputs + place)[read]
        results = np.full((size, graphs.n_outputs + n_state), NONE)
        results[:, : graphs.n_outputs] = first_node[:, None] + np.arange(graphs.n_outputs)
        results[keeper, graphs.n_outputs + place] = value(keeper, node)
        return cls(width, source, value(owner, graphs.target), results)


def unrolled(graphs: GraphBatch) -> Graph:
    """Return one feed-forward graph from all members' inputs and states to their outputs and next states.

    The new outputs copy the members' nodes. So the edges are the members' edges followed by edges of weight
    1, and the nodes are the new outputs followed by the members' nodes.
    """
    step = StepValues.of(graphs)
    n_inputs = len(graphs) * step.width
    results = step.results.ravel()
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
    """The int32 tables that drive a compiled step. They refer to the module's weights and hold none.

    Members run in groups called parts. A part has a working array, whose entries are called slots. They hold
    0, 1, the members' inputs and states, and then the nodes. The nodes are sorted into runs of one depth and
    one activation. Within a run they are sorted by their number of edges, which helps the processor to
    predict where each sum ends. A bias is an edge from the slot that holds 1.
    """

    parts: np.ndarray  # [parts + 1, 2]: the first member and the first run
    runs: np.ndarray  # [runs + 1, 2]: the first node and the activation
    first_edge: np.ndarray  # [nodes + 1]
    edges: np.ndarray  # [edges + nodes, 2]: the weight's position in `numbers`, and the source's slot
    results: np.ndarray  # [P, outputs + state]: slots


def step_tables(graphs: GraphBatch, order: np.ndarray, part_slots: int) -> tuple[StepTables, int]:
    """Return the tables for these graphs, and the number of slots in the largest part.

    Args:
        graphs: the population.
        order: for each entry of the module's `numbers`, its position in the graphs' weights and then biases.
        part_slots: about how many slots a part should have. With 1, each net is a part of its own.
    """
    step = StepValues.of(graphs)
    size = len(graphs)
    n_nodes = len(graphs.bias)
    n_read = size * step.width
    members = np.arange(size)
    needs = members * step.width + graphs.node_starts[:-1]
    _, first_member, part_of = np.unique(needs // part_slots, return_index=True, return_inverse=True)
    first_member = np.append(first_member, size)
    part = part_of[graphs.node_owner]

    node = np.append(step.target - n_read, np.arange(n_nodes))
    degree = np.bincount(node)
    depth = depths(step.source, step.target, n_read + n_nodes)[n_read:]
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
    most_slots = int((first_slot + np.diff(part_starts)).max())
    return StepTables(*(table.astype(np.int32) for table in tables)), most_slots
