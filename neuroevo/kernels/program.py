"""Stages of graphs and formulas, lowered to flat tables that a short loop runs.

Every value has a slot: slot 0 holds zero, the inputs that are read come next, and then the nodes. A node
adds its weighted sources to its bias, one after another, and applies its operation. A formula is nodes too.
Nodes stand in groups of `width`, none of which reads another of its group, so their sums run side by side.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from neuroevo.gp.formula import CONSTANT, VARIABLE
from neuroevo.gp.tree import Node, Tree, fold
from neuroevo.nets.activations import IDENTITY
from neuroevo.nets.graph import Graph
from neuroevo.nets.operations import FUNCTION_CODES
from neuroevo.nets.topology import depths, starts_of

NONE = -1


class Program(NamedTuple):
    """A table named `first_x` says where the entries of `x` begin, and has one more entry for their end."""

    n_inputs: int
    first_node: int  # the slot of the first node
    first_group: np.ndarray  # [stages + 1]
    first_read: np.ndarray  # [stages + 1]
    read: np.ndarray  # the inputs that each stage reads, in order
    slot: np.ndarray  # [inputs]; 0 for one that no stage reads
    first_carried: np.ndarray  # [stages + 1]
    carried: np.ndarray  # the slots that a stage computes, and a later one reads
    output: np.ndarray  # [stages, outputs]: the slots of the scores
    first_edge: np.ndarray  # [groups + 1]; a group's edges are [most edges of a node, width]
    source: np.ndarray  # a slot; where a node has fewer edges, slot 0
    weight: np.ndarray
    bias: np.ndarray  # [groups x width]
    operation: np.ndarray  # likewise: a position in OPERATIONS
    second: np.ndarray  # likewise: the slot of that operation's `b`

    @property
    def n_slots(self) -> int:
        return self.first_node + len(self.bias)


class Routing(NamedTuple):
    """What stands around a program: the guard, the pooling, and the rule by which a stage answers."""

    n_stages: int  # in the program
    last: int  # the number of the fallback; a row without an answer gets it too
    n_classes: int  # 0 in regression
    n_outputs: int
    n_values: int  # of one input
    n_bounds: int  # 1, or one for each value
    height: int  # of an image that is pooled; else 0, like the three below
    width: int
    pooled_height: int
    pooled_width: int
    pools_by_max: int
    low: np.ndarray  # [bounds]
    high: np.ndarray
    threshold: np.ndarray  # [last], in float64, as they were certified
    min_margin: np.ndarray
    macs: np.ndarray  # [last + 1]: of each stage, and of the fallback


# Any other table is int32.
TYPES = dict.fromkeys(("weight", "bias", "low", "high", "min_margin"), "float32")
TYPES |= {"threshold": "float64", "macs": "int64"}


class _Nodes:
    """All stages as one graph. Values are numbered inputs first, then nodes in the order of their making."""

    def __init__(self, n_inputs: int, n_outputs: int) -> None:
        self.n_inputs, self.n_outputs, self.count = n_inputs, n_outputs, n_inputs
        self.edges: list[Sequence[np.ndarray]] = []  # source, target, weight
        self.nodes: list[Sequence[np.ndarray]] = []  # bias, operation, second

    def _add(self, bias: np.ndarray, operation: np.ndarray | int, second: np.ndarray | int) -> np.ndarray:
        self.nodes.append(np.broadcast_arrays(bias, operation, second))
        self.count += len(bias)
        return np.arange(self.count - len(bias), self.count)

    def add_graph(self, graph: Graph) -> np.ndarray:
        number = np.r_[np.arange(self.n_inputs), self._add(graph.bias, graph.activation, NONE)]
        self.edges.append((number[graph.source], number[graph.target], graph.weight))
        return number[self.n_inputs :][: self.n_outputs]

    def add_formula(self, tree: Tree, variables: Sequence[np.ndarray]) -> np.ndarray:
        ones, largest = np.ones(self.n_outputs), np.finfo(np.float32).max.item()

        def visit(node: Node, arguments: list[np.ndarray]) -> np.ndarray:
            if node.symbol == VARIABLE:
                return variables[node.value]
            if node.symbol == CONSTANT:
                return self._add(ones * np.clip(node.value, -largest, largest), IDENTITY, NONE)
            made = self._add(0 * ones, FUNCTION_CODES[node.symbol], arguments[-1])
            self.edges.append((arguments[0], made, ones))
            return made

        return fold(tree, visit)


def lower(graphs: Sequence[Graph], stages: Sequence[tuple[Sequence[int], Tree]], width: int) -> Program:
    """A stage is the positions of the graphs that it reads, and its formula. A graph runs once."""
    n_inputs, n_outputs = (graphs[0].n_inputs, graphs[0].n_outputs) if graphs else (0, 0)
    made, ends, scores = _Nodes(n_inputs, n_outputs), [n_inputs], []
    outputs: dict[int, np.ndarray] = {}
    for reads, tree in stages:
        outputs |= {one: made.add_graph(graphs[one].pruned()) for one in reads if one not in outputs}
        scores.append(made.add_formula(tree, [outputs[one] for one in reads]))
        ends.append(made.count)
    empty = [np.zeros(0, np.int64)] * 3
    source, target, weight = map(np.concatenate, zip(empty, *made.edges, strict=True))
    bias, operation, second = map(np.concatenate, zip(empty, *made.nodes, strict=True))
    stage_of = np.repeat(np.arange(-1, len(stages)), np.diff([0, *ends]))

    # What each value is needed for: an edge, a second argument, or a stage's scores.
    binary = n_inputs + np.flatnonzero(second != NONE)
    needed, by = np.r_[source, second[second != NONE]], np.r_[target, binary]
    depth = depths(needed, by, made.count)[n_inputs:]
    needed, by = (
        np.r_[needed, np.ravel(scores).astype(np.int64)],
        np.r_[stage_of[by], np.repeat(np.arange(len(stages)), n_outputs)],
    )
    reading, read = np.divmod(np.unique((by * n_inputs + needed)[needed < n_inputs]), max(n_inputs, 1))
    carried = np.unique(needed[(needed >= n_inputs) & (stage_of[needed] < by)])

    degree = np.bincount(target - n_inputs, minlength=len(bias))
    place, first_group = _places(stage_of[n_inputs:], depth, degree, len(stages), width)
    inputs, n_places = np.unique(read), first_group[-1] * width
    slot = np.zeros(made.count + 1, np.int64)  # its last entry is for NONE
    slot[inputs], slot[n_inputs:-1] = 1 + np.arange(len(inputs)), 1 + len(inputs) + place
    first_edge = starts_of(width * _scattered(degree, place, n_places).reshape(-1, width).max(1, initial=0))

    order = np.lexsort((source, target))  # the order of a node's sum is thus the same at any width
    nodes = target[order] - n_inputs
    group, lane = np.divmod(place[nodes], width)
    entry = first_edge[group] + width * (np.arange(len(order)) - starts_of(degree)[nodes]) + lane
    tables = {
        "first_group": first_group,
        "first_read": np.searchsorted(reading, np.arange(len(stages) + 1)),
        "read": read,
        "slot": slot[:n_inputs],
        "first_carried": np.searchsorted(carried, ends),
        "carried": slot[carried],
        "output": slot[np.array(scores, np.int64)],
        "first_edge": first_edge,
        "source": _scattered(slot[source[order]], entry, first_edge[-1]),
        "weight": _scattered(weight[order], entry, first_edge[-1]),
        "bias": _scattered(bias, place, n_places),
        "operation": _scattered(operation, place, n_places),
        "second": _scattered(slot[second], place, n_places),
    }
    return Program(
        n_inputs,
        1 + len(inputs),
        **{name: one.astype(TYPES.get(name, "int32")) for name, one in tables.items()},
    )


def _places(
    stage: np.ndarray, depth: np.ndarray, degree: np.ndarray, n_stages: int, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each node's place among the groups, and each stage's first group.

    Nodes with equally many edges stand together: they need no padding, and the end of their loop is foreseen.
    """
    order = np.lexsort((-degree, depth, stage))
    n_depths = depth.max(initial=0) + 1
    layers, first, sizes = np.unique((stage * n_depths + depth)[order], return_index=True, return_counts=True)
    first_group = starts_of(-(-sizes // width))
    place = np.empty(len(order), np.int64)
    place[order] = np.arange(len(order)) + np.repeat(width * first_group[:-1] - first, sizes)
    return place, first_group[np.searchsorted(layers // n_depths, np.arange(n_stages + 1))]


def _scattered(values: np.ndarray, places: np.ndarray, size: int) -> np.ndarray:
    table = np.zeros(size, values.dtype)
    table[places] = values
    return table
