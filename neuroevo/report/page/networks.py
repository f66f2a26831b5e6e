"""The small networks on the page: a drawing of each, the inputs that it reads, and what each edge carries."""

import math
from collections import Counter
from dataclasses import replace
from itertools import cycle, product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from neuroevo.cascade.signature import Signature
from neuroevo.data.featurizer import Spectrum
from neuroevo.nets.activations import NAMES
from neuroevo.nets.graph import Graph
from neuroevo.nets.modules import SparseNet
from neuroevo.nets.wiring import layers, wiring
from neuroevo.report.page.charts import COLOURS, heat_map
from neuroevo.report.result import Result
from neuroevo.runtimes.model import run_batched

SAMPLE_ROWS = 256
# One for each activation. The first two colours are kept for the signs of weights.
MARKS = list(product(("dot", "square", "diamond"), COLOURS[2:7]))
MAX_BARS = 12


def networks(result: Result) -> dict[str, Any] | None:
    signature, validation = result.cascade.signature, result.splits.validation.x
    graphs = {name: model.pruned() for name, model in result.cascade.members if isinstance(model, Graph)}
    if not graphs:
        return None
    x = run_batched(signature.pooled, validation[:: -(-len(validation) // SAMPLE_ROWS)])
    if signature.featurizer:  # it marks the rows that no net gets with huge features
        x = x[result.cascade.guard(x)]
    outputs = [*signature.classes, "don't know"][: signature.n_outputs] if signature.classes else ["value"]
    drawn = drawings(graphs, x, [*input_names(result), *outputs], image_shape(signature))
    return drawn | {"pictured": _pictured(signature), "varies_over": "validation rows"}


def drawings(
    graphs: dict[str, Graph], x: Tensor, names: list[str], shape: tuple[int, ...] | None
) -> dict[str, Any]:
    """`graphs` are pruned, `x` is a sample of their inputs, and `names` are of the inputs and the outputs."""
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
    """What a map of the inputs shows, where those have a height and a width."""
    if _is_spectrum(signature):
        return "The signal's spectrum, with time from left to right and the lowest band on top."
    shape = signature.pooled_shape
    if len(shape) == 3 and (signature.pooling or signature.pooling_macs):
        return f"The image, pooled to {shape[1]} by {shape[2]}."
    return "The image's pixels."


def _is_spectrum(signature: Signature) -> bool:
    return signature.featurizer is not None and [type(part) for part in signature.featurizer.parts] == [
        Spectrum
    ]


def _activations(graph: Graph) -> Counter[str]:
    return Counter(NAMES[code] for code in graph.activation[graph.n_outputs :])


def image_shape(signature: Signature) -> tuple[int, ...] | None:
    """Channels, height and width, as the small networks see them."""
    return signature.pooled_shape if len(signature.pooled_shape) == 3 else None


def input_names(result: Result) -> list[str]:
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
    """The inputs that a net reads, those with the most edges first."""
    n_inputs = result.cascade.signature.n_inputs
    edges = np.zeros(n_inputs)
    for _, model in result.cascade.members:
        if isinstance(model, Graph):
            edges += np.bincount(model.source, minlength=n_inputs)[:n_inputs]
    return np.argsort(-edges, kind="stable")[: np.count_nonzero(edges)]


@torch.no_grad()
def strengths(graph: Graph, x: Tensor) -> np.ndarray:
    """`[edges]`: the size of each weight times its source's standard deviation over the rows `x`.

    Weights alone would mislead, as they take in the units of their inputs.
    """
    x = x.flatten(1).cpu()
    nodes = SparseNet(replace(graph, n_outputs=len(graph.bias)))(x)
    spread = torch.cat([x, nodes], 1).double().std(0, correction=0).nan_to_num(0).numpy()
    return np.abs(graph.weight) * spread[graph.source]


def input_map(
    graph: Graph, strength: np.ndarray, shape: tuple[int, ...] | None, names: list[str]
) -> dict[str, Any]:
    """A picture of an image's pixels. For a vector, its strongest inputs and, if long, a picture too."""
    n = graph.n_inputs
    carried, read = np.bincount(graph.source, strength, n)[:n], np.isin(np.arange(n), graph.source)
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
