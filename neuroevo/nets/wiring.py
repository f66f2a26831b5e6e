"""Layouts for pictures of a network: node by node, and as a summary of its layers."""

from collections import Counter
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from neuroevo.nets.activations import name_of_code
from neuroevo.nets.graph import Graph
from neuroevo.nets.topology import depths

# A network is drawn whole if it has at most this many edges, and this many nodes in a column.
WHOLE_EDGES = 120
WHOLE_COLUMN = 30
# Of a larger network, paths are drawn until they reach this many edges, or this many nodes in a column.
PATH_EDGES = 56
PATH_COLUMN = 20
SWEEPS = 4  # passes that reorder the nodes within their columns
MAX_HIDDEN_LAYERS = 3  # in the summary, a deeper network has several depths in one layer

# All the rest are in pixels.
WIDTH = 700
MIN_HEIGHT = 190
LEFT = 165  # margins
RIGHT = 140
TOP = 14
PITCH = 19  # between the nodes of a column
CLEARANCE = 13  # between an edge and a node that it passes
LOOP = 36  # the size of a delayed edge's loop
BENDS = np.outer(np.arange(0, 60, 6), [-1, 1]).ravel()  # the bends that are tried, smallest first
SIDE = 60  # the summary's left and right margin
THICKEST = 26  # the width of the band with the most edges
RISE = 30  # the height of an arc for each layer that it skips
BOX = 24  # half the height of a layer's box


class Dot(NamedTuple):
    """A node at its position in the picture."""

    role: str  # input, hidden or output
    name: str  # a hidden node is named after its activation
    x: float
    y: float


class Edge(NamedTuple):
    """An edge as a curve between two nodes."""

    source: Dot
    target: Dot
    weight: float
    width: float
    bend: float  # how far down its control points move
    delayed: bool

    @property
    def path(self) -> str:
        """The curve as an SVG path. A delayed edge within one column bulges to the left."""
        start, end = self.source, self.target
        x = (start.x + end.x) / 2 - LOOP * (start.x == end.x)
        loop = LOOP * (start == end)
        first = start.y + self.bend - loop
        second = end.y + self.bend + loop
        return f"M{start.x} {start.y}C{x:.1f} {first:.1f} {x:.1f} {second:.1f} {end.x} {end.y}"


class Wiring(NamedTuple):
    """The layout of a network's nodes and edges, and the size of the picture in pixels."""

    nodes: list[Dot]
    edges: list[Edge]
    width: int
    height: int


def wiring(graph: Graph, strength: np.ndarray, names: list[str]) -> Wiring:
    """Lay out a network node by node. Of a large network, only the strongest paths are included.

    Args:
        graph: a pruned graph.
        strength: `[edges]`, which sets the widths of the lines and chooses the paths.
        names: the labels of the inputs and then the outputs.
    """
    edges = np.arange(len(graph.source))
    outputs = graph.n_inputs + np.arange(graph.n_outputs)
    nodes = np.union1d(np.union1d(graph.source, graph.target), outputs)
    if len(edges) > WHOLE_EDGES or np.bincount(columns_of(graph, edges)[nodes]).max() > WHOLE_COLUMN:
        edges = strongest_paths(graph, strength)
        nodes = np.union1d(graph.source[edges], graph.target[edges]) if len(edges) else outputs[:PATH_COLUMN]
    source = graph.source[edges]
    target = graph.target[edges]
    column = columns_of(graph, edges)
    height = max(MIN_HEIGHT, PITCH * int(np.bincount(column[nodes]).max()))
    place = _places(nodes, column, source, target)

    def node(number: int) -> Dot:
        x = round(LEFT + (WIDTH - LEFT - RIGHT) * column[number] / column.max(), 1)
        y = round(TOP + height * place[number], 1)
        if number >= len(names):
            return Dot("hidden", name_of_code(graph.activation[number - graph.n_inputs]), x, y)
        return Dot("input" if number < graph.n_inputs else "output", names[number], x, y)

    drawn = {number: node(number) for number in nodes.tolist()}
    widths = 0.6 + 3.4 * np.sqrt(strength[edges] / (strength[edges].max(initial=0) or 1))
    lines = []
    centres = np.array([(dot.x, dot.y) for dot in drawn.values()])
    for index in np.argsort(widths):
        ends = drawn[source[index]], drawn[target[index]]
        weight, delayed = float(graph.weight[edges[index]]), bool(graph.delayed[edges[index]])
        # A delayed edge sags, so that it does not hide an edge between the same nodes.
        bend = LOOP / 2 * (ends[0].x != ends[1].x) if delayed else _bend(*ends, centres, height + 2 * TOP)
        lines.append(Edge(*ends, weight, round(widths[index], 2), bend, delayed))
    return Wiring(list(drawn.values()), lines, WIDTH, height + 2 * TOP)


def columns_of(graph: Graph, edges: np.ndarray) -> np.ndarray:
    """Return each node's column. Inputs are first and outputs last; hidden nodes go by depth on `edges`."""
    first_hidden = graph.n_inputs + graph.n_outputs
    hidden = np.intersect1d(graph.source[edges], first_hidden + np.arange(graph.n_hidden))
    edges = edges[~graph.delayed[edges]]
    # As if an input fed every hidden node, so that one with only a bias is drawn to the right of the inputs.
    source = np.r_[graph.source[edges], 0 * hidden]
    target = np.r_[graph.target[edges], hidden]
    column = depths(source, target, first_hidden + graph.n_hidden)
    column[graph.n_inputs : first_hidden] = column[hidden].max(initial=0) + 1
    return column


def strongest_paths(graph: Graph, strength: np.ndarray) -> np.ndarray:
    """Return the positions of the edges on some strong paths, few enough to draw.

    Paths are traced back from each output in turn. At each node they take the strongest edge not yet taken.
    """
    order = np.lexsort((-strength, graph.target))
    starts = np.searchsorted(graph.target[order], np.arange(graph.n_inputs + len(graph.bias) + 1))
    visits: Counter[int] = Counter()
    taken: set[int] = set()
    outputs = np.intersect1d(graph.target, graph.n_inputs + np.arange(graph.n_outputs))
    if len(outputs) > PATH_COLUMN:  # not all fit, so those with the strongest edges go first
        outputs = outputs[np.argsort(-np.bincount(graph.target, strength)[outputs], kind="stable")]
    for node in islice(cycle(outputs.tolist()), 4 * PATH_EDGES):
        while fan_in := starts[node + 1] - starts[node]:
            edge = order[starts[node] + visits[node] % fan_in]
            visits[node] += 1
            taken.add(edge)
            if graph.delayed[edge]:  # it may lead in a circle
                break
            node = graph.source[edge]
        edges = np.array(sorted(taken))
        nodes = np.union1d(graph.source[edges], graph.target[edges])
        if len(edges) >= PATH_EDGES or np.bincount(columns_of(graph, edges)[nodes]).max() >= PATH_COLUMN:
            break
    return np.array(sorted(taken), dtype=np.int64)


def _places(nodes: np.ndarray, column: np.ndarray, source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return each node's height from 0 to 1.

    Outputs keep their order. The other nodes move towards their neighbours, so that few edges cross.
    """
    place = np.zeros(len(column))
    columns = [nodes[column[nodes] == number] for number in np.unique(column[nodes])]
    for members in columns:
        place[members] = (np.arange(len(members)) + 0.5) / len(members)
    ends, others = np.concatenate([source, target]), np.concatenate([target, source])
    for members in columns[-2::-1] * SWEEPS:
        pull = np.bincount(ends, place[others], len(place))[members] / np.bincount(ends)[members]
        place[members[np.argsort(pull, kind="stable")]] = np.sort(place[members])
    return place


def _bend(start: Dot, end: Dot, centres: np.ndarray, height: int) -> float:
    """Return the smallest bend that keeps an edge clear of the nodes between its ends."""
    skipped = centres[(centres[:, 0] > start.x) & (centres[:, 0] < end.x)]
    if not len(skipped):
        return 0.0
    t = np.linspace(0, 1, 96)
    inner = 3 * t * (1 - t)  # the weight of a cubic's two control points together
    x = start.x + (end.x - start.x) * (inner / 2 + t**3)
    y = start.y + (end.y - start.y) * (inner * t + t**3) + BENDS[:, None] * inner
    gap = np.hypot(x[:, None] - skipped[:, 0], y[..., None] - skipped[:, 1]).min((1, 2))
    inside = ((y > 0) & (y < height)).all(1)
    return float(BENDS[(inside * np.minimum(gap, CLEARANCE)).argmax()])


class Layer(NamedTuple):
    """A box in the summary, which stands for all nodes of one or more depths."""

    name: str
    nodes: int
    inner: int  # edges between its own nodes
    x: float


class Band(NamedTuple):
    """All edges between two layers of the summary."""

    source: Layer
    target: Layer
    edges: int
    width: float
    rise: float  # of its arc above the layers, or below if negative; 0 between neighbours


class Depths(NamedTuple):
    """The layout of the summary, and the extent of the picture in pixels."""

    layers: list[Layer]
    bands: list[Band]
    width: int
    top: float
    height: float


def layers(graph: Graph) -> Depths:
    """Lay out a pruned graph as a few layers with bands between them. Only inputs that are read count."""
    column = columns_of(graph, np.arange(len(graph.source)))
    spans = np.array_split(np.arange(1, column.max()), min(MAX_HIDDEN_LAYERS, column.max() - 1) or 1)
    spans = [np.array([0]), *filter(len, spans), np.array([column.max()])]
    layer = np.repeat(np.arange(len(spans)), [len(span) for span in spans])[column]
    names = [f"depth {span[0]}" + f" to {span[-1]}" * (len(span) > 1) for span in spans[1:-1]]
    sizes = [len(graph.inputs_read), *np.bincount(layer)[1:].tolist()]
    joins = np.zeros((len(spans), len(spans)), dtype=int)
    np.add.at(joins, tuple(np.sort([layer[graph.source], layer[graph.target]], axis=0)), 1)

    places = np.linspace(SIDE, WIDTH - SIDE, len(spans)).round(1).tolist()
    boxes = list(map(Layer, ["input", *names, "output"], sizes, joins.diagonal().tolist(), places))
    bands = []
    for start, end in np.argwhere(np.triu(joins, 1)).tolist():
        # Arcs on one side nest, with the inputs' above and the others below, so their labels stay apart.
        rise = 0 if end == start + 1 else (BOX + RISE * (end - start - 1)) * (-1 if start else 1)
        width = 1.5 + THICKEST * joins[start, end] / joins.max()
        bands.append(Band(boxes[start], boxes[end], int(joins[start, end]), round(width, 1), rise))
    rises = [0, *(band.rise for band in bands)]
    top = max(max(rises), BOX) + 16
    bottom = max(-min(rises), BOX) + 16
    return Depths(boxes, bands, WIDTH, -top, top + bottom)
