"""Laying out a network node by node or, if it is large, by its strongest paths and depth by depth."""

from collections import Counter
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from neuroevo.nets.activations import NAMES
from neuroevo.nets.graph import Graph
from neuroevo.nets.topology import depths

WHOLE_EDGES, WHOLE_COLUMN = 120, 30  # a network is drawn whole up to this many edges, and nodes in a column
PATH_EDGES, PATH_COLUMN = 56, 20  # no more paths are added from here on
WIDTH, LEFT, RIGHT, TOP, PITCH, MIN_HEIGHT = 700, 165, 140, 14, 19, 190
SWEEPS, CLEARANCE, LOOP = 4, 13, 36
BENDS = np.outer(np.arange(0, 60, 6), [-1, 1]).ravel()
MAX_HIDDEN_LAYERS = 3  # deeper networks have several depths in one layer
SIDE, THICKEST, RISE, BOX = 60, 26, 30, 24


class Dot(NamedTuple):
    role: str  # input, hidden or output
    name: str  # a hidden node's is its activation
    x: float
    y: float


class Edge(NamedTuple):
    source: Dot
    target: Dot
    weight: float
    width: float
    bend: float  # how far down its control points move
    delayed: bool

    @property
    def path(self) -> str:
        """In SVG. Within a column, where only a delayed edge stays, it bulges to the left."""
        start, end = self.source, self.target
        x, loop = (start.x + end.x) / 2 - LOOP * (start.x == end.x), LOOP * (start == end)
        first, second = start.y + self.bend - loop, end.y + self.bend + loop
        return f"M{start.x} {start.y}C{x:.1f} {first:.1f} {x:.1f} {second:.1f} {end.x} {end.y}"


class Wiring(NamedTuple):
    nodes: list[Dot]
    edges: list[Edge]
    width: int
    height: int


def wiring(graph: Graph, strength: np.ndarray, names: list[str]) -> Wiring:
    """`graph` is pruned, and `names` are of its inputs and then its outputs."""
    edges, outputs = np.arange(len(graph.source)), graph.n_inputs + np.arange(graph.n_outputs)
    nodes = np.union1d(np.union1d(graph.source, graph.target), outputs)
    if len(edges) > WHOLE_EDGES or np.bincount(columns_of(graph, edges)[nodes]).max() > WHOLE_COLUMN:
        edges = strongest_paths(graph, strength)
        nodes = np.union1d(graph.source[edges], graph.target[edges]) if len(edges) else outputs[:PATH_COLUMN]
    source, target, column = graph.source[edges], graph.target[edges], columns_of(graph, edges)
    height = max(MIN_HEIGHT, PITCH * int(np.bincount(column[nodes]).max()))
    place = _places(nodes, column, source, target)

    def node(number: int) -> Dot:
        x = round(LEFT + (WIDTH - LEFT - RIGHT) * column[number] / column.max(), 1)
        y = round(TOP + height * place[number], 1)
        if number >= len(names):
            return Dot("hidden", NAMES[graph.activation[number - graph.n_inputs]], x, y)
        return Dot("input" if number < graph.n_inputs else "output", names[number], x, y)

    drawn = {number: node(number) for number in nodes.tolist()}
    widths = 0.6 + 3.4 * np.sqrt(strength[edges] / (strength[edges].max(initial=0) or 1))
    lines, centres = [], np.array([(one.x, one.y) for one in drawn.values()])
    for index in np.argsort(widths):
        ends = drawn[source[index]], drawn[target[index]]
        weight, delayed = float(graph.weight[edges[index]]), bool(graph.delayed[edges[index]])
        # A delayed edge sags, so that it does not hide an edge between the same nodes.
        bend = LOOP / 2 * (ends[0].x != ends[1].x) if delayed else _bend(*ends, centres, height + 2 * TOP)
        lines.append(Edge(*ends, weight, round(widths[index], 2), bend, delayed))
    return Wiring(list(drawn.values()), lines, WIDTH, height + 2 * TOP)


def columns_of(graph: Graph, edges: np.ndarray) -> np.ndarray:
    """`[nodes]`: 0 for the inputs, a hidden node's depth along `edges`, and the last for the outputs."""
    first_hidden = graph.n_inputs + graph.n_outputs
    hidden = np.intersect1d(graph.source[edges], first_hidden + np.arange(graph.n_hidden))
    edges = edges[~graph.delayed[edges]]
    # As if an input fed every hidden node, so that one with only a bias stands to the right of the inputs.
    source, target = np.r_[graph.source[edges], 0 * hidden], np.r_[graph.target[edges], hidden]
    column = depths(source, target, first_hidden + graph.n_hidden)
    column[graph.n_inputs : first_hidden] = column[hidden].max(initial=0) + 1
    return column


def strongest_paths(graph: Graph, strength: np.ndarray) -> np.ndarray:
    """The edges of paths back from each output in turn, each along the strongest edge not yet taken."""
    order = np.lexsort((-strength, graph.target))
    starts = np.searchsorted(graph.target[order], np.arange(graph.n_inputs + len(graph.bias) + 1))
    visits: Counter[int] = Counter()
    taken: set[int] = set()
    outputs = np.intersect1d(graph.target, graph.n_inputs + np.arange(graph.n_outputs))
    if len(outputs) > PATH_COLUMN:  # of many classes a log shows only some, whose outputs vary the most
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
    """Heights in 0..1. Outputs keep their order; others move towards their neighbours, so few edges cross."""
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
    """The least that keeps an edge clear of the nodes that it skips, which it would seem to join."""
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
    name: str
    nodes: int
    inner: int  # edges between its own nodes
    x: float


class Band(NamedTuple):
    source: Layer
    target: Layer
    edges: int
    width: float
    rise: float  # of its arc above the layers, or below if negative; 0 between neighbours


class Depths(NamedTuple):
    layers: list[Layer]
    bands: list[Band]
    width: int
    top: float
    height: float


def layers(graph: Graph) -> Depths:
    """`graph` is pruned. Inputs count only if they are read."""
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
    top, bottom = max(max(rises), BOX) + 16, max(-min(rises), BOX) + 16
    return Depths(boxes, bands, WIDTH, -top, top + bottom)
