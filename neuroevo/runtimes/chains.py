"""ONNX models that go on from each other's hidden state."""

from collections.abc import Collection, Iterable, Sequence
from copy import copy
from typing import Any

from neuroevo.runtimes.onnx.model import OnnxModel


def link(models: Iterable[Any]) -> None:
    """Among models in the order in which they run, tell each that resumes which come before it."""
    chain: tuple[OnnxModel, ...] = ()
    for model in models:
        if isinstance(model, OnnxModel) and (model.resumes or len(model.outputs) > 1):
            model.before = chain if model.resumes else ()
            chain = (*model.before, model)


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
    from onnx import load_from_string

    from neuroevo.runtimes.onnx.graph import OnnxGraph

    whole, *later = (OnnxGraph(load_from_string(model.content)) for model in chain)
    for earlier, part in zip(chain, later, strict=False):
        whole.nodes = whole.needed_for(earlier.outputs[1:])  # without its head
        made = {node.output[0] for node in whole.nodes}
        whole.nodes += [node for node in part.nodes if node.output[0] not in made]
        whole.constants |= part.constants
        whole.inputs |= {name: info for name, info in part.inputs.items() if name not in made}
    seconds = [sum(column) for column in zip(*(model.seconds or (0, 0) for model in chain), strict=True)]
    return OnnxModel(
        whole.model(chain[-1].outputs), sum(model.macs for model in chain), True, seconds, chain[-1].padding
    )
