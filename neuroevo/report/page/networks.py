"""A drawing of each saved model that is a graph."""

from collections import Counter
from itertools import cycle, product
from typing import Any

from neuroevo.nets.activations import NAMES
from neuroevo.nets.graph import Graph
from neuroevo.report.page.charts import COLOURS
from neuroevo.report.page.inputs import image_shape, input_map, input_names, strengths
from neuroevo.report.page.wiring import layers, wiring
from neuroevo.report.result import Result

SAMPLE_ROWS = 256
# One for each activation. The first two colours are kept for the signs of weights.
MARKS = list(product(("dot", "square", "diamond"), COLOURS[2:7]))


def networks(result: Result) -> dict[str, Any] | None:
    signature, validation = result.cascade.signature, result.splits.validation.x
    graphs = {name: model.pruned() for name, model in result.cascade.members if isinstance(model, Graph)}
    if not graphs:
        return None
    x = signature.pooled(validation[:: -(-len(validation) // SAMPLE_ROWS)])
    outputs = [*signature.classes, "don't know"][: signature.n_outputs] if signature.classes else ["value"]
    names, drawn = [*input_names(result), *outputs], []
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
                "map": input_map(graph, strength, image_shape(signature), names),
            }
        )
    used = sum(map(_activations, graphs.values()), Counter[str]())
    marks = {name: mark for (name, _), mark in zip(used.most_common(), cycle(MARKS))}
    return {"networks": drawn, "marks": marks, "pooling": signature.pooling}


def _activations(graph: Graph) -> Counter[str]:
    return Counter(NAMES[code] for code in graph.activation[graph.n_outputs :])
