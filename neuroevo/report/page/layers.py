"""A large network depth by depth: how many nodes stand at each, and how many edges join each pair."""

from typing import NamedTuple

import numpy as np

from neuroevo.nets.graph import Graph
from neuroevo.report.page.wiring import WIDTH, columns_of

MAX_HIDDEN = 3  # deeper networks have several depths in one layer
SIDE, THICKEST, RISE, BOX = 60, 26, 30, 24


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
    spans = np.array_split(np.arange(1, column.max()), min(MAX_HIDDEN, column.max() - 1) or 1)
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
