"""The page's drawings of the evolved networks, and its maps of the inputs that they read."""

import math
from collections import Counter
from dataclasses import replace
from itertools import cycle, product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from neuroevo.cascade.outputs import Tagging
from neuroevo.cascade.signature import Signature
from neuroevo.nets.graph import Graph
from neuroevo.nets.modules import SparseNet
from neuroevo.nets.operations import NAMES
from neuroevo.nets.wiring import layers, wiring
from neuroevo.report.page.charts import COLOURS, heat_map, thinned
from neuroevo.report.result import Result
from neuroevo.runtimes.model import run_batched

SAMPLE_ROWS = 256
# Each activation gets a shape and a colour. The first two colours are reserved for the signs of weights.
MARKS = list(product(("dot", "square", "diamond"), COLOURS[2:7]))
MAX_BARS = 12


def networks(result: Result) -> dict[str, Any] | None:
    """Return the drawings of the cascade's sparse networks, or None if it has none."""
    signature = result.cascade.signature
    graphs = {name: model.pruned() for name, model in result.cascade.members if isinstance(model, Graph)}
    if not graphs:
        return None
    x = run_batched(signature.pooled, thinned(result.splits.validation.x, SAMPLE_ROWS))
    if signature.featurizer:  # it gives huge features to the rows that fail the range check
        x = x[result.cascade.guard(x)]
    outputs = [*signature.classes, "don't know"][: signature.n_outputs] if signature.classes else ["value"]
    if spec := signature.spec:
        names = signature.classes or [f"output {number}" for number in range(spec.n_scores)]
        outputs = (
            [f"all {names[spec.usual]}"]
            if isinstance(spec, Tagging)
            else [*names, "log error"][: signature.n_outputs]
        )
    drawn = drawings(graphs, x, [*input_names(result), *outputs], image_shape(signature))
    return drawn | {"pictured": _pictured(signature), "varies_over": "validation rows"}


def drawings(
    graphs: dict[str, Graph], x: Tensor, names: list[str], shape: tuple[int, ...] | None
) -> dict[str, Any]:
    """Return the values for the template.

    Args:
        graphs: The networks by name, without unused nodes.
        x: A sample of their inputs, `[N, ...]`.
        names: The names of the inputs, and then of the outputs.
        shape: The channels, height and width of the input, or None for a vector.
    """
    drawn = []
    for name, graph in graphs.items():
        strength = strengths(graph, x)
        nodes = wiring(graph, strength, names)
        drawn.append(
            {
                "name": name,
                "edges": len(graph.source),
                "hidden": graph.n_hidden,
                "activations": _activations(graph),
                "wiring": nodes,
                "layers": layers(graph) if len(nodes.edges) < len(graph.source) else None,
                "map": input_map(graph, strength, shape, names),
            }
        )
    used = sum(map(_activations, graphs.values()), Counter[str]())
    marks = {name: mark for (name, _), mark in zip(used.most_common(), cycle(MARKS))}
    return {"networks": drawn, "marks": marks}


def _pictured(signature: Signature) -> str:
    """Return the caption for the map of an input that has a height and a width."""
    if _is_spectrum(signature):
        return "The signal's spectrum, with time from left to right and the lowest band on top."
    shape = signature.pooled_shape
    if len(shape) == 3 and (signature.pooling or signature.pooling_macs):
        return f"The image, pooled to {shape[1]} by {shape[2]}."
    return "The image's pixels."


def _is_spectrum(signature: Signature) -> bool:
    return signature.featurizer is not None and signature.featurizer.frames is not None


def _activations(graph: Graph) -> Counter[str]:
    return Counter(NAMES[code] for code in graph.activation[graph.n_outputs :])


def image_shape(signature: Signature) -> tuple[int, ...] | None:
    """Return the channels, height and width that the evolved networks see, or None for a vector."""
    return signature.pooled_shape if len(signature.pooled_shape) == 3 else None


def input_names(result: Result) -> list[str]:
    """Return a name for each input of the evolved networks."""
    signature = result.cascade.signature
    if shape := image_shape(signature):
        down, across = ("band", "frame") if _is_spectrum(signature) else ("row", "col")
        return [
            f"{down} {row}, {across} {column}" + f", ch {channel}" * (shape[0] > 1)
            for channel, row, column in np.ndindex(shape)
        ]
    if featurizer := signature.featurizer:
        parts: Any = zip(featurizer.names, featurizer.parts, strict=True)
        made = [f"{name}, feature {index}" for name, part in parts for index in range(math.prod(part.shape))]
        return made or ["nothing"]
    named = signature.encoding.features if signature.encoding else result.splits.task.features
    return list(named) or [f"x{index}" for index in range(signature.n_inputs)]


def most_read(result: Result) -> np.ndarray:
    """Return the indices of the inputs that any network reads, those with the most edges first."""
    n_inputs = result.cascade.signature.n_inputs
    edges = np.zeros(n_inputs)
    for _, model in result.cascade.members:
        if isinstance(model, Graph):
            edges += np.bincount(model.source, minlength=n_inputs)[:n_inputs]
    return np.argsort(-edges, kind="stable")[: np.count_nonzero(edges)]


@torch.no_grad()
def strengths(graph: Graph, x: Tensor) -> np.ndarray:
    """Return `[edges]` strengths: each absolute weight, times the standard deviation of its source.

    The deviation is taken over the rows `x`. Weights alone would mislead, as they depend on the units of the
    inputs.
    """
    x = x.flatten(1).cpu()
    nodes = SparseNet(replace(graph, n_outputs=len(graph.bias)))(x)
    spread = torch.cat([x, nodes], 1).double().std(0, correction=0).nan_to_num(0).numpy()
    return np.abs(graph.weight) * spread[graph.source]


def input_map(
    graph: Graph, strength: np.ndarray, shape: tuple[int, ...] | None, names: list[str]
) -> dict[str, Any]:
    """Return what the page shows of the inputs that a network reads.

    An image gets a heat map of its pixels. A vector gets bars for its strongest inputs and, if it is long, a
    heat map too.
    """
    n = graph.n_inputs
    carried = np.bincount(graph.source, strength, n)[:n]
    read = np.isin(np.arange(n), graph.source)
    shares = carried / (carried.sum() or 1)
    if shape:
        picture = heat_map(shares.reshape(shape).sum(0), read.reshape(shape).max(0))
        return {"read": read.sum(), "inputs": n, "picture": picture, "bars": None}
    width = round((4 * n) ** 0.5)
    cells = np.pad(shares, (0, -n % width), constant_values=np.nan).reshape(-1, width)
    order = np.lexsort((-shares, ~read))[:MAX_BARS]
    return {
        "read": read.sum(),
        "inputs": n,
        "picture": heat_map(cells, np.resize(read, cells.shape)) if n > MAX_BARS else None,
        "bars": [(names[index], shares[index] if read[index] else None) for index in order],
    }
