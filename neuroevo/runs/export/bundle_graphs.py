"""The ONNX graphs of a bundle: its models, and the functions that a `Cascade` computes in PyTorch."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from onnx import ModelProto, TensorProto, compose, helper
from torch import Tensor, nn

from neuroevo.backends.onnx_builder import Builder, model_of
from neuroevo.backends.onnx_modules import SEPARATOR
from neuroevo.backends.onnx_networks import pooled, run_graphs
from neuroevo.cascade.models.families import Neighbours
from neuroevo.cascade.models.frozen import Frozen
from neuroevo.cascade.outputs import OutputSpec, Ranking, Tagging
from neuroevo.cascade.signature import Signature
from neuroevo.core.batches import ONLY, Batch, first_of, mapped
from neuroevo.core.errors import InputError, one_line
from neuroevo.core.failures import raise_if_transient
from neuroevo.data.layout import Layout
from neuroevo.kernels.program import Rule
from neuroevo.nets.graph import Graph
from neuroevo.runs.export.onnx_inputs import LENGTH, OTHER_LENGTH, ROWS, layout_of_arguments
from neuroevo.runs.export.onnx_traces import check_trace
from neuroevo.runtimes.exporting import Applied
from neuroevo.runtimes.functions import Estimator
from neuroevo.runtimes.model import exported
from neuroevo.runtimes.onnx.model import OnnxModel
from neuroevo.runtimes.onnx.options import ONNXRUNTIME

COMPARING_OPERATORS = {"SVMClassifier", "SVMRegressor", "Scan"}  # skl2onnx scans the rows for distances


def model_graph(module: nn.Module, noun: str, example: Batch, layout: Layout | None) -> ModelProto:
    """Return a module in ONNX, or raise an InputError that says why `noun` cannot go into a bundle."""
    fix = "Serve the run with neuroevo.load"
    fix += ", or export its stages alone with stages_only=true" * (noun == "the fallback")
    if kind := _holding_rows(module):
        raise InputError(f"A bundle cannot hold {noun} ({kind}), whose weights may be training rows. {fix}.")
    try:
        device = getattr(module, "device", None) or first_of(example).device
        example = mapped(example, lambda tensor: tensor.to(device))
        model = exported(module, example, layout)
    except (ValueError, RuntimeError) as error:
        raise_if_transient(error)
        cause = one_line(ValueError(str(error).strip().partition("\n")[0]))
        raise InputError(
            f"A bundle cannot hold {noun}, as it cannot be traced to ONNX ({cause}). {fix}."
        ) from error
    if layout and layout.is_ragged and isinstance(module, Frozen):
        check_trace(compose.add_prefix(model, f"model{SEPARATOR}"), module, example, layout)
    return model


def _holding_rows(module: nn.Module) -> str | None:
    """Return what the module is, if it is a model that answers by comparing with stored rows."""
    for part in module.modules():
        if isinstance(part, Estimator) and part.may_hold_rows:
            return type(part.estimator).__name__
    if isinstance(module, OnnxModel) and module.options.runtime == ONNXRUNTIME:
        operators = {node.op_type for node in module.exported(None).graph.node}
        return "a converted estimator" if operators & COMPARING_OPERATORS else None
    return "nearest neighbours" if isinstance(module, Neighbours) else None


def net_graph(net: Graph, signature: Signature) -> ModelProto:
    """Return an evolved net that runs after some other model, and so outside the kernel's program."""
    op = Builder()
    outputs = run_graphs(op, [net], op("Flatten", ONLY, axis=1))
    return _built(op, signature.pooled_shape, outputs, [signature.n_outputs])


def _built(op: Builder, shape: tuple[int, ...], result: str, result_shape: list[int]) -> ModelProto:
    given = helper.make_tensor_value_info(ONLY, TensorProto.FLOAT, ["N", *shape])
    return model_of(op.graph("bundle", [given], [op.output("y", result, result_shape)]))


def function_graphs(
    signature: Signature, example: Batch, is_audited: bool
) -> Iterator[tuple[str, ModelProto]]:
    """Yield the name and the graph of each function that `bundle.routers` or the audit calls."""
    spec = signature.output
    if signature.featurizer:
        yield "featurizer", model_graph(signature.featurizer, "the featuriser", example, signature.layout)
    elif signature.pooling:
        op = Builder()
        shape = list(signature.pooled_shape)
        features = op("Reshape", pooled(op, ONLY, signature.pooling, signature.shape[1:]), [-1, *shape])
        yield "pooling", _built(op, signature.shape, features, shape)
    if isinstance(spec, Tagging):
        yield "real_tokens", model_graph(Applied(spec.real_tokens), "the padding", example, signature.layout)
    for name, (function, *examples) in _methods_of(spec, is_audited).items():
        yield name, _traced(spec, function, examples)


def _methods_of(spec: OutputSpec, is_audited: bool) -> dict[str, tuple[Any, ...]]:
    """Return each function of the kind that serving needs, followed by examples of its arguments."""

    def margin(scores: Tensor) -> Tensor:
        return torch.where(spec.is_valid(scores), spec.confidence(scores), torch.nan)

    def scores(length: int = LENGTH) -> Tensor:
        if isinstance(spec, Ranking):
            return torch.ones(ROWS, length)
        return torch.ones(ROWS, *[length] * isinstance(spec, Tagging), spec.n_scores)

    valid = torch.ones(ROWS, dtype=torch.bool)
    methods: dict[str, tuple[Any, ...]] = {}
    if is_audited:
        methods["differing"] = spec.differing, spec.decode(scores()).clone(), scores()
    if isinstance(spec, Ranking):
        return methods | {
            "settled": (spec.settled, scores(), scores(), torch.ones(ROWS, 1)),
            "chosen": (spec.chosen, scores(), scores()),
            "confidence": (spec.confidence, scores()),
        }
    if spec.rule != Rule.TOP_TWO:
        methods["answers"] = spec.answers, scores(), valid
    if spec.rule in (Rule.GIVEN, None):
        methods["margin"] = margin, scores()
    if isinstance(spec, Tagging):
        masked = Tagging(("real", 0), usual=spec.usual).sized(spec.n_scores)

        def tags(outputs: Tensor, real: Tensor) -> Tensor:
            return masked.of_stage(outputs, {"real": real})

        real = torch.ones(ROWS, OTHER_LENGTH)
        methods |= {"tags_of_net": (tags, torch.ones(ROWS, 1), real), "tags_of_model": (tags, scores(), real)}
    return methods


def _traced(spec: OutputSpec, function: Callable[..., Tensor], examples: list[Tensor]) -> ModelProto:
    layout = layout_of_arguments(examples, spec)
    module = Applied(lambda tensors: function(*tensors))
    return model_graph(module, f"the kind of output {type(spec).__name__}", tuple(examples), layout)
