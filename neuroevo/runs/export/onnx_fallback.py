"""The fallback in ONNX, as PyTorch's own exporter gives it."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator

import torch
from onnx import GraphProto, ModelProto, compose, helper
from torch import Tensor, nn

from neuroevo.errors import InputError
from neuroevo.runs.export.onnx_builder import OPSET, Builder

MAX_BYTES = 2_000_000_000  # one protobuf message holds 2 GiB
INSTEAD = "Export the evolved stages to a .c file, and run the fallback in PyTorch."


def exported_fallback(fallback: nn.Module, example: Tensor) -> ModelProto:
    """`example` needs two rows or more, or the exporter takes the batch size for a constant."""
    if sum(tensor.nbytes for tensor in (*fallback.parameters(), *fallback.buffers())) > MAX_BYTES:
        raise InputError(f"The fallback's weights pass 2 GB, the limit of one ONNX file. {INSTEAD}")
    try:
        with _quiet():
            program = torch.onnx.export(
                fallback,
                (example,),
                dynamo=True,
                dynamic_shapes=({0: torch.export.Dim.AUTO},),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:200]
        raise InputError(f"PyTorch cannot export the fallback to ONNX ({cause}). {INSTEAD}") from error
    assert program is not None
    model = program.model_proto
    # A fixed batch size comes back either as a number, or as a symbol whose range is that number.
    sizes = program.exported_program.range_constraints.values() if program.exported_program else []
    named = model.graph.input[0].type.tensor_type.shape.dim[0].dim_param
    if not named or any(size.lower == size.upper == len(example) for size in sizes):
        raise InputError(f"The fallback's code fixes its batch size, which routing must vary. {INSTEAD}")
    _drop_notes(model.graph)
    return compose.add_prefix(model, "fallback/")


def run_fallback(op: Builder, fallback: ModelProto, x: str) -> str:
    graph = fallback.graph
    op.nodes += [helper.make_node("Identity", [x], [graph.input[0].name]), *graph.node]
    op.constants += graph.initializer
    return graph.output[0].name


def _drop_notes(graph: GraphProto) -> None:
    """The exporter notes a stack trace on every node, with paths of the machine that it ran on."""
    for node in graph.node:
        node.ClearField("metadata_props")
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _drop_notes(attribute.g)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter reports on its own internals, and prints whole graphs when it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
