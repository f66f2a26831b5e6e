"""Turning a cascade's evolved stages into flat tables, which a short compiled loop can run.

Every value has a slot, which is its position in a working array. Slot 0 holds zero, the inputs that are read
come next, and then the nodes. A node adds its weighted sources to its bias, one after another, and applies
its operation. A stage's formula becomes nodes too. Nodes are arranged in groups of `width`. No node reads
another of its group, so their sums can be computed side by side.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from neuroevo.gp.formula import CONSTANT, VARIABLE
from neuroevo.gp.tree import Node, Tree, fold
from neuroevo.nets.activation_codes import IDENTITY
from neuroevo.nets.graph import Graph
from neuroevo.nets.operations import FUNCTION_CODES
from neuroevo.nets.topology import depths, starts_of

NONE = -1
BLOCK = 16  # the adjacent inputs that the CPU copies into their slots at once


class Program(NamedTuple):
    """The nodes and edges of all stages.

    An array named `first_x` says where the entries of `x` begin for each stage or group. Its last entry says
    where they end.
    """

    n_inputs: int
    first_node: int  # the slot of the first node
    first_group: np.ndarray  # [stages + 1]
    first_read: np.ndarray  # [stages + 1]
    read: np.ndarray  # the inputs that each stage reads, in order
    slot: np.ndarray  # [inputs]; 0 for one that no stage reads
    first_block: np.ndarray  # [stages + 1]
    block_start: np.ndarray  # the first input of each block. A stage's blocks cover the inputs that it reads.
    block_slot: np.ndarray  # [blocks x BLOCK]; 0 for an input that the stage does not read
    first_carried: np.ndarray  # [stages + 1]
    carried: np.ndarray  # the slots that a stage computes, and a later one reads
    output: np.ndarray  # [stages, outputs]: the slots of the scores
    first_edge: np.ndarray  # [groups + 1]; a group's edges are [most edges of a node, width]
    source: np.ndarray  # each edge's source slot. A node with fewer edges is padded with slot 0.
    weight: np.ndarray
    bias: np.ndarray  # [groups x width]
    operation: np.ndarray  # [groups x width]: a position in OPERATIONS
    group_operation: np.ndarray  # [groups]: the operation of all its nodes, or NONE if they differ
    second: np.ndarray  # [groups x width]: the slot of that operation's second argument

    @property
    def n_slots(self) -> int:
        """The size of the working array for one row."""
        return self.first_node + len(self.bias)


class Rule(IntEnum):
    """How the margin follows from a model's outputs. The GPU's kernels know only the first."""

    TOP_TWO = 0  # the best score less the second, or less "don't know"
    NEAREST_ZERO = 1  # the smallest size of any score
    PREDICTED_ERROR = 2  # exp(-x) of the output after the scores, or 1 if there is none
    GIVEN = 3  # the output after the scores


class Routing(NamedTuple):
    """Everything around a program: the range check, the pooling, and the rule by which a stage answers."""

    n_stages: int  # the stages that the program holds
    last: int  # the fallback's position, which is also the stage of a row without an answer
    n_classes: int  # the scores of a row; 0 in regression without a fallback
    rule: int
    n_outputs: int
    n_values: int  # in one row of the batch
    n_bounds: int  # 1, or one for each value
    height: int  # of the image if it is pooled. Otherwise this and the next three are 0.
    width: int
    pooled_height: int
    pooled_width: int
    pools_by_max: int
    low: np.ndarray  # [bounds]
    high: np.ndarray
    threshold: np.ndarray  # [last], in float64, as they were certified
    min_margin: np.ndarray
    macs: np.ndarray  # [last + 1]: of each stage, and of the fallback


# The types of the arrays. Any that is not listed is int32.
TYPES = dict.fromkeys(("weight", "bias", "low", "high", "min_margin"), "float32")
TYPES |= {"threshold": "float64", "macs": "int64"}


class _GraphBuilder:
    """Collects all stages into one graph. Inputs are numbered first, and then nodes as they are added."""

    def __init__(self, n_inputs: int, n_outputs: int) -> None:
        self.n_inputs = n_inputs
        self.n_outputs = n_outputs
        self.count = n_inputs
        self.edges: list[Sequence[np.ndarray]] = []  # source, target, weight
        self.nodes: list[Sequence[np.ndarray]] = []  # bias, operation, second

    def _add(self, bias: np.ndarray, operation: np.ndarray | int, second: np.ndarray | int) -> np.ndarray:
        self.nodes.append(np.broadcast_arrays(bias, operation, second))
        self.count += len(bias)
        return np.arange(self.count - len(bias), self.count)

    def add_graph(self, graph: Graph) -> np.ndarray:
        """Add a graph's nodes and edges, and return the numbers of its outputs."""
        number = np.r_[np.arange(self.n_inputs), self._add(graph.bias, graph.activation, NONE)]
        self.edges.append((number[graph.source], number[graph.target], graph.weight))
        return number[self.n_inputs :][: self.n_outputs]

    def add_formula(self, tree: Tree, variables: Sequence[np.ndarray]) -> np.ndarray:
        """Add the formula once for each output, and return the numbers of its results.

        `variables` holds, for each of the formula's variables, the outputs of the graph that it stands for.
        """
        ones = np.ones(self.n_outputs)
        largest = np.finfo(np.float32).max.item()

        def visit(node: Node, arguments: list[np.ndarray]) -> np.ndarray:
            if node.symbol == VARIABLE:
                return variables[node.value]
            if node.symbol == CONSTANT:
                return self._add(ones * np.clip(node.value, -largest, largest), IDENTITY, NONE)
            added = self._add(0 * ones, FUNCTION_CODES[node.symbol], arguments[-1])
            self.edges.append((arguments[0], added, ones))
            return added

        return fold(tree, visit)


def lower(graphs: Sequence[Graph], stages: Sequence[tuple[Sequence[int], Tree]], width: int) -> Program:
    """Build the program for some stages. A graph that several stages read is computed only once.

    Args:
        graphs: the evolved nets, all with the same inputs and outputs.
        stages: for each stage, the positions of the graphs that it reads and the formula that combines them.
        width: the number of nodes in a group.
    """
    n_inputs, n_outputs = (graphs[0].n_inputs, graphs[0].n_outputs) if graphs else (0, 0)
    builder = _GraphBuilder(n_inputs, n_outputs)
    ends = [n_inputs]
    scores = []
    outputs: dict[int, np.ndarray] = {}
    for reads, tree in stages:
        outputs |= {
            index: builder.add_graph(graphs[index].pruned()) for index in reads if index not in outputs
        }
        scores.append(builder.add_formula(tree, [outputs[index] for index in reads]))
        ends.append(builder.count)
    empty = [np.zeros(0, np.int64)] * 3
    source, target, weight = map(np.concatenate, zip(empty, *builder.edges, strict=True))
    bias, operation, second = map(np.concatenate, zip(empty, *builder.nodes, strict=True))
    stage_of = np.repeat(np.arange(-1, len(stages)), np.diff([0, *ends]))

    # A node needs the sources of its edges, and its operation's second argument.
    needed = np.r_[source, second[second != NONE]]
    by_node = np.r_[target, n_inputs + np.flatnonzero(second != NONE)]
    depth = depths(needed, by_node, builder.count)[n_inputs:]
    # A stage needs whatever its nodes need, and its scores.
    needed = np.r_[needed, np.ravel(scores).astype(np.int64)]
    by_stage = np.r_[stage_of[by_node], np.repeat(np.arange(len(stages)), n_outputs)]
    reading, read = np.divmod(np.unique((by_stage * n_inputs + needed)[needed < n_inputs]), max(n_inputs, 1))
    carried = np.unique(needed[(needed >= n_inputs) & (stage_of[needed] < by_stage)])

    degree = np.bincount(target - n_inputs, minlength=len(bias))
    place, first_group = _places(stage_of[n_inputs:], depth, degree, len(stages), width)
    inputs = np.unique(read)
    n_places = first_group[-1] * width
    slot = np.zeros(builder.count + 1, np.int64)  # its last entry is for NONE
    slot[inputs] = 1 + np.arange(len(inputs))
    slot[n_inputs:-1] = 1 + len(inputs) + place
    first_edge = starts_of(width * _scattered(degree, place, n_places).reshape(-1, width).max(1, initial=0))

    order = np.lexsort((source, target))  # so a node adds its edges in the same order at any width
    nodes = target[order] - n_inputs
    group, lane = np.divmod(place[nodes], width)
    entry = first_edge[group] + width * (np.arange(len(order)) - starts_of(degree)[nodes]) + lane
    tables = {
        "first_group": first_group,
        "first_read": np.searchsorted(reading, np.arange(len(stages) + 1)),
        "read": read,
        "slot": slot[:n_inputs],
        **_blocks([read[reading == number] for number in range(len(stages))], slot[:n_inputs]),
        "first_carried": np.searchsorted(carried, ends),
        "carried": slot[carried],
        "output": slot[np.array(scores, np.int64)],
        "first_edge": first_edge,
        "source": _scattered(slot[source[order]], entry, first_edge[-1]),
        "weight": _scattered(weight[order], entry, first_edge[-1]),
        "bias": _scattered(bias, place, n_places),
        "operation": _scattered(operation, place, n_places),
        "group_operation": _common_values(operation, place // width, first_group[-1]),
        "second": _scattered(slot[second], place, n_places),
    }
    typed = {name: table.astype(TYPES.get(name, "int32")) for name, table in tables.items()}
    return Program(n_inputs, 1 + len(inputs), **typed)


def _places(
    stage: np.ndarray, depth: np.ndarray, degree: np.ndarray, n_stages: int, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each node's position among the groups, and each stage's first group.

    Nodes with equally many edges are put together. They need no padding, and their loops are easy to predict.
    """
    order = np.lexsort((-degree, depth, stage))
    n_depths = depth.max(initial=0) + 1
    layers, first, sizes = np.unique((stage * n_depths + depth)[order], return_index=True, return_counts=True)
    first_group = starts_of(-(-sizes // width))
    place = np.empty(len(order), np.int64)
    place[order] = np.arange(len(order)) + np.repeat(width * first_group[:-1] - first, sizes)
    return place, first_group[np.searchsorted(layers // n_depths, np.arange(n_stages + 1))]


def _blocks(reads: Sequence[np.ndarray], slot: np.ndarray) -> dict[str, np.ndarray]:
    """Cover the sorted inputs that each stage reads with as few blocks as possible. Return their tables."""
    first_block = [0]
    starts: list[int] = []
    slots = [slot[:0]]
    for read in reads:
        own_slot = _scattered(slot[read], read, len(slot))
        while len(read) and len(slot) >= BLOCK:
            start = min(read[0], len(slot) - BLOCK)
            starts.append(start)
            slots.append(own_slot[start : start + BLOCK])
            read = read[np.searchsorted(read, start + BLOCK) :]
        first_block.append(len(starts))
    return {
        "first_block": np.array(first_block),
        "block_start": np.array(starts),
        "block_slot": np.concatenate(slots),
    }


def _common_values(values: np.ndarray, group: np.ndarray, n_groups: int) -> np.ndarray:
    """Return for each group the value that all its members have, or NONE."""
    common = _scattered(values.astype(np.int64), group, n_groups)
    common[group[values != common[group]]] = NONE
    return common


def _scattered(values: np.ndarray, places: np.ndarray, size: int) -> np.ndarray:
    table = np.zeros(size, values.dtype)
    table[places] = values
    return table
