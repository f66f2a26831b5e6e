"""Exporting a whole cascade as one ONNX model."""

import json
from importlib.metadata import version

from onnx import ModelProto, helper

from neuroevo.backends.onnx_builder import model_of
from neuroevo.backends.onnx_modules import FALLBACK, SEPARATOR
from neuroevo.cascade.module import Cascade
from neuroevo.cascade.outputs import Ranking
from neuroevo.core.errors import InputError
from neuroevo.runs.export.onnx_kinds import KindWriter, RankingWriter
from neuroevo.runs.export.onnx_routing import RoutingWriter
from neuroevo.runs.export.onnx_weights import share_weights
from neuroevo.runs.export.rare_models import has_rare_copy, has_rare_fallback

PRODUCER = "neuroevo"


def to_onnx(cascade: Cascade) -> ModelProto:
    """Return an ONNX model that does what `cascade.predict` does.

    Its inputs are the tensors of `Signature.input_layout`. Its outputs are `stage`, and `label` or `value`.
    Beside a `label` it also gives `margin` and `scores`.
    """
    if cascade.is_outdated():
        raise InputError("The fallback has changed since this cascade was certified. Recalibrate it first.")
    spec = cascade.signature.spec
    writer = (RankingWriter if isinstance(spec, Ranking) else KindWriter if spec else RoutingWriter)(cascade)
    graph = writer.graph()
    rare = [FALLBACK] if has_rare_fallback(cascade) else []
    if has_rare_copy(cascade):
        rare.append(cascade.members[-1].name)
    share_weights(graph, tuple(f"{name}{SEPARATOR}" for name in rare))
    model = model_of(graph, writer.exported, producer_name=PRODUCER, producer_version=version("neuroevo"))
    encoding = cascade.signature.encoding
    names = {
        "classes": cascade.classes,
        "stages": [stage.name for stage in cascade.stages],
        "features": encoding.features if encoding else (),
        "kind": spec and spec.kind,
    }
    helper.set_model_props(model, {key: json.dumps(value) for key, value in names.items() if value})
    return model
