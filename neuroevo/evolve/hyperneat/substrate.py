"""The substrate of HyperNEAT: where the nodes of a net lie, and the net that a CPPN draws between them."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from neuroevo.core.errors import InputError
from neuroevo.evolve.coded.base import fully_connected
from neuroevo.evolve.templates import Template, check_edges
from neuroevo.nets.activation_codes import IDENTITY
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.modules import PopulationNet

MAX_NODES = 1_000_000
MAX_AXES = 8
QUERIED_VALUES = 2**24  # the most CPPN outputs that are computed in one call
STRETCH = 4  # coordinates are multiplied by this, so that even the first CPPNs tell neighbours apart
BIAS_GAIN = 0.03  # larger biases would drown out small inputs


def coordinates(name: str, layout: Any) -> np.ndarray:
    """Convert a number of nodes, a shape or an array of coordinates to `[nodes, axes]` coordinates.

    The cells of a shape tile the range from -1 to 1, so every resolution covers the same area. The last axis
    of the shape becomes the first coordinate, so that a line, a grid and a stack of grids agree on the axes
    that they share. `name` is used in error messages.
    """
    try:
        given = np.atleast_1d(layout)
    except ValueError:  # rows of unequal lengths
        given = np.zeros(0)
    if given.ndim == 1 and given.dtype.kind in "iu" and 0 < len(given) <= MAX_AXES and given.min() >= 0:
        if (nodes := math.prod(given.tolist())) > MAX_NODES:
            raise InputError(f"{name} has {nodes:,} nodes; the limit is {MAX_NODES:,}.")
        cells = np.indices(given.tolist()).reshape(len(given), nodes).T
        return ((2 * cells + 1) / np.maximum(given, 1) - 1)[:, ::-1]
    if given.ndim != 2 or given.dtype.kind not in "iuf" or not 0 < given.shape[1] <= MAX_AXES:
        raise InputError(
            f"{name} must be a shape such as [28, 28], or a list of up to {MAX_AXES} coordinates for each "
            "node, such as [[-1, 0], [1, 0]]."
        )
    if not (np.abs(given) <= 1).all():
        raise InputError(f"The coordinates in {name} must lie between -1 and 1. Scale them.")
    return given.astype(np.float64)


class Layers(NamedTuple):
    """The `[nodes, axes]` coordinates of each layer, in the order in which `Graph` numbers its nodes."""

    inputs: np.ndarray
    outputs: np.ndarray
    hidden: np.ndarray

    @property
    def axes(self) -> int:
        """The most axes that any layer has."""
        return max(layer.shape[1] for layer in self)


class Substrate:
    """All possible edges between the layers, with the inputs that a CPPN gets for each.

    A CPPN reads the coordinates of two nodes and their distance. It has one output for each pair of connected
    layers, and one for the biases of each layer. For a bias, the first node is the origin.

    Args:
        layers: Where the nodes lie.
        usable: The inputs that may be read.
        activation: The activation of the hidden nodes.
        recurrent: Whether there are delayed edges.
        nets: How many nets will be drawn at once.
        evolved: The layers on which the CPPNs were evolved.
    """

    def __init__(
        self, layers: Layers, usable: np.ndarray, activation: int, recurrent: bool, nets: int, evolved: Layers
    ) -> None:
        ends = np.cumsum([len(layer) for layer in layers])
        nodes = [usable, np.arange(*ends[:2]), np.arange(*ends[1:])]
        has_hidden = len(evolved.hidden) > 0
        memory = 2 if has_hidden else 1
        # The pairs of connected layers, where 0 is the inputs, 1 the outputs and 2 the hidden nodes.
        links = [(0, 1)] + [(0, 2), (2, 1)] * has_hidden + [(memory, memory)] * recurrent
        counts = [len(nodes[source]) * len(nodes[target]) for source, target in links]
        check_edges("hyperneat", nets, sum(counts), "a smaller population or substrate")
        source, target = np.hstack([fully_connected(nodes[start], nodes[end]) for start, end in links])
        delayed = np.repeat([start == end for start, end in links], counts)
        codes = np.repeat([IDENTITY, activation], [len(layers.outputs), len(layers.hidden)])
        self.template = Template(len(layers.inputs), len(layers.outputs), source, target, delayed, codes)

        # In a finer layer each node contributes less, so that the sums stay as they were evolved.
        gains = [len(evolved[start]) ** 0.5 / max(len(layers[start]), 1) for start, _ in links]
        gains += [BIAS_GAIN] * (1 + has_hidden)
        counts += [len(layer) for layer in layers[1 : 2 + has_hidden]]
        self.n_outputs = len(counts)
        self._output = np.repeat(np.arange(len(counts)), counts)
        self._gain = np.repeat(np.array(gains, dtype=np.float32), counts)
        places = np.vstack([np.pad(layer, ((0, 0), (0, evolved.axes - layer.shape[1]))) for layer in layers])
        places = places.astype(np.float32)
        start = np.pad(places[source], ((0, len(codes)), (0, 0)))
        end = np.vstack([places[target], places[ends[0] :]])
        distance = np.linalg.norm(end - start, axis=1, keepdims=True)
        self.queries = torch.from_numpy(np.hstack([start, end, distance]) * STRETCH)

    @torch.no_grad()
    def drawn_by(self, cppns: GraphBatch, threshold: float) -> GraphBatch:
        """Return the net that each CPPN draws.

        An output within `threshold` of 0 gives no edge. Beyond that, the weight grows from 0.
        """
        net = PopulationNet(cppns)
        values = np.empty((len(cppns), len(self.queries)), dtype=np.float32)
        rows = max(QUERIED_VALUES // (len(cppns) * self.n_outputs), 1)
        for begin in range(0, len(self.queries), rows):
            span = slice(begin, begin + rows)
            wanted = torch.from_numpy(self._output[span]).expand(len(cppns), 1, -1)
            values[:, span] = net(self.queries[span]).mT.gather(1, wanted)[:, 0].numpy()
        numbers = self._gain * (values - values.clip(-threshold, threshold))
        weight, bias = np.split(numbers, [len(self.template.source)], axis=1)
        return self.template.filled(weight, bias, weight != 0)
