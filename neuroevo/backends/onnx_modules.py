"""Placing a module, such as the fallback or the model of a stage, inside the ONNX graph of a cascade."""

from collections.abc import Mapping

from onnx import ModelProto, compose, helper
from torch import nn

from neuroevo.backends.onnx_builder import Builder
from neuroevo.core.batches import ONLY, Batch, first_of, mapped
from neuroevo.core.errors import InputError
from neuroevo.core.failures import raise_if_transient
from neuroevo.data.layout import Layout
from neuroevo.runtimes.model import exported
from neuroevo.runtimes.onnx.saturation import exact_everywhere
from neuroevo.runtimes.torch.model import RoundedFallback

FALLBACK = "fallback"  # the name of that model
SEPARATOR = "/"  # between the name of a model and the names within it


def exported_module(
    module: nn.Module, example: Batch, candidate: str | None = None, layout: Layout | None = None
) -> ModelProto:
    """Return `module` in ONNX, with a prefix on all its names so that it can be part of a larger graph.

    Args:
        module: the fallback, or the model of a stage.
        example: a batch of at least two rows. With one row, the exporter would fix the batch size.
        candidate: the name of the stage's model, or None for the fallback.
        layout: the tensors of a batch, unless it is one float tensor.
    """
    try:
        device = getattr(module, "device", None) or first_of(example).device
        model = exported(module, mapped(example, lambda tensor: tensor.to(device)), layout)
    except (ValueError, RuntimeError) as error:
        raise_if_transient(error)
        cause = str(error).strip().partition("\n")[0][:200]
        what = f"the model {candidate!r}"
        fix = "Use neuroevo predict, or run again without it"
        if not candidate or isinstance(module, RoundedFallback):
            what = "the fallback"
            fix = "Serve it from Python, or export any evolved stages to a .c file"
        raise InputError(f"PyTorch cannot export {what} to ONNX ({cause}). {fix}.") from error
    model = compose.add_prefix(model, f"{candidate or FALLBACK}{SEPARATOR}")
    exact_everywhere(model)
    return model


def run_module(op: Builder, model: ModelProto, values: Mapping[str, str]) -> dict[str, str]:
    """Add the nodes of an `exported_module` to `op`, and return its outputs.

    The keys of `values`, which are its inputs, and of the result are the module's names without the prefix.
    """
    graph = model.graph
    for declared in graph.input:
        value = values.get(declared.name.partition(SEPARATOR)[2]) or values[ONLY]
        dtype = declared.type.tensor_type.elem_type
        op.nodes.append(helper.make_node("Cast", [value], [declared.name], to=dtype))
    op.nodes += graph.node
    op.constants += graph.initializer
    return {output.name.partition(SEPARATOR)[2]: output.name for output in graph.output}
