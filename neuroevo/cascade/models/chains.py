"""ONNX models that go on from each other's hidden state."""

from collections.abc import Collection, Sequence
from copy import copy
from typing import Any

from neuroevo.cascade.models.runtime import OnnxModel, link


def without_gaps(models: Sequence[Any], used: Collection[int]) -> list[Any]:
    """Each of the `used` models takes in those before it in its chain that are not used."""
    models, kept = list(models), {id(models[number]) for number in used}
    for number in used:
        if isinstance(model := models[number], OnnxModel) and model.before:
            last = max((place for place, one in enumerate(model.before) if id(one) in kept), default=-1)
            skipped = model.before[last + 1 :]
            models[number] = joined([*skipped, model]) if skipped else copy(model)
    link(models[number] for number in sorted(used))
    return models


def joined(chain: Sequence[OnnxModel]) -> OnnxModel:
    """One model with the outputs of the last. A name means the same in all of them."""
    import onnx

    whole, *earlier = (onnx.load_from_string(model.content) for model in reversed(chain))
    graph = whole.graph
    for part in (model.graph for model in earlier):
        own = list(graph.node)
        wanted, needed = {one.name for one in graph.input}, []
        for node in reversed(part.node):
            if not wanted.isdisjoint(node.output):
                needed.append(node)
                wanted.update(node.input)
        made = {name for node in needed for name in node.output}
        nodes = [*needed[::-1], *(node for node in own if node.output[0] not in made)]
        inputs = {one.name: one for one in (*part.input, *graph.input) if one.name in wanted - made}
        constants = {one.name: one for one in (*part.initializer, *graph.initializer)}
        read = {name for node in nodes for name in node.input}
        tensors = [one for name, one in constants.items() if name in read]
        graph = onnx.helper.make_graph(nodes, graph.name, list(inputs.values()), graph.output, tensors)
    whole.graph.CopyFrom(graph)
    seconds = [sum(column) for column in zip(*(model.seconds or (0, 0) for model in chain), strict=True)]
    return OnnxModel(whole.SerializeToString(), sum(model.macs for model in chain), True, seconds)
