"""Turning a module into a `TorchProgram` with `torch.export`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from neuroevo.core.batches import Batch, first_of, tensors_of
from neuroevo.core.failures import raise_if_transient
from neuroevo.data.layout import Layout
from neuroevo.nets.side_effects import EvalMode, side_effects_undone
from neuroevo.runtimes.exporting import SeparateTensors, exporting
from neuroevo.runtimes.torch.program import Step, TorchProgram, encoded, operator_named

aten = torch.ops.aten
CONVOLUTIONS = (aten.conv1d, aten.conv2d, aten.conv3d)
CHECKS = (aten._assert_tensor_metadata, aten._assert_scalar, aten.sym_constrain_range_for_size)
DOES_NOTHING = (aten.detach, aten.detach_, aten.lift_fresh)


@torch.no_grad()
def program_of(module: nn.Module, example: Batch, layout: Layout, outputs: Sequence[str]) -> TorchProgram:
    """Export a module in eval mode, and leave it unchanged. The exporter may raise any error.

    Args:
        module: maps a batch to a tensor, or to a tuple of them.
        example: a batch of at least two rows.
        layout: the tensors of a batch. The program may fix the size of a ragged axis, so it must be checked.
        outputs: a name for each result.
    """
    with EvalMode(module), side_effects_undone(module, example, first_of(example).device) as changed:
        module(example)
    if changed:
        raise ValueError("a call changes its weights, or draws random numbers")
    inputs = tuple(tensors_of(example)[field.name] for field in layout.fields)
    free = torch.export.Dim
    shapes = tuple({0: free.DYNAMIC} | dict.fromkeys(field.ragged_axes, free.AUTO) for field in layout.fields)
    export = partial(torch.export.export, SeparateTensors(module, layout), inputs, dynamic_shapes=(shapes,))
    with exporting(module):
        try:
            exported = export(strict=False)
        except Exception as error:  # the slower tracer can also follow len(x), and exceptions that are caught
            raise_if_transient(error)
            exported = export(strict=True)

    graph = exported.graph
    stored: dict[Any, Any] = {**exported.state_dict, **exported.constants}
    placeholders = zip(graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs, strict=True)
    constants = {node: stored[spec.target].detach() for node, spec in placeholders if spec.target}
    given = [node for node in graph.find_nodes(op="placeholder") if node not in constants]
    _simplify(graph, constants)

    read = [node for node in constants if node.users]
    calls = [node for node in graph.nodes if node.op == "call_function"]
    numbers = {node: number for number, node in enumerate((*given, *read, *calls))}
    steps = [_step(node, numbers) for node in calls]
    results = graph.find_nodes(op="output")[0].args[0]
    return TorchProgram(
        inputs=_with_fixed_sizes(layout, given),
        constants=[
            constants[node].to("cpu", memory_format=torch.contiguous_format, copy=True) for node in read
        ],
        steps=steps,
        outputs={name: numbers[node] for name, node in zip(outputs, results, strict=True)},
    )


def _kind(node: Any) -> Any:
    """Return the operator that a node calls, without its overload."""
    return getattr(node.target, "overloadpacket", None)


def _simplify(graph: fx.Graph, constants: dict[fx.Node, Tensor]) -> None:
    """Remove the operators that serving does not need. Each costs a launch or a pass over memory."""
    for node in list(graph.nodes):
        kind = _kind(node)
        if kind in CHECKS:
            graph.erase_node(node)
        elif kind in DOES_NOTHING or (kind is aten.dropout and not node.args[2]) or _folded(node, constants):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
        elif node.target is aten.view.default:
            node.target = aten.reshape.default  # a view would fail if the channels are last in memory
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and not node.is_impure():
            graph.erase_node(node)


def _folded(norm: Any, constants: dict[fx.Node, Tensor]) -> bool:
    """If the node is a batch norm, try to fold it into the convolution before it. Return whether it was."""
    if norm.target is not aten.batch_norm.default:
        return False
    convolution, scale, shift, mean, variance, training, _, epsilon = norm.args[:8]
    if training or _kind(convolution) not in CONVOLUTIONS or len(convolution.users) > 1:
        return False
    weight, bias = (*convolution.args, None)[1:3]
    nodes = (weight, bias, mean, variance, scale, shift)
    if not all(node is None or node in constants for node in nodes):
        return False
    tensors: list[Any] = [node and constants[node] for node in nodes]
    tensors.insert(4, epsilon)
    fused = {}
    for tensor in fuse_conv_bn_weights(*tensors):
        with norm.graph.inserting_before(convolution):
            fused[norm.graph.placeholder("folded")] = tensor.detach()
    constants |= fused
    convolution.args = (convolution.args[0], *fused, *convolution.args[3:])
    return True


def _step(node: fx.Node, numbers: dict[fx.Node, int]) -> Step:
    name = getattr(node.target, "__name__", str(node.target))
    if operator_named(name) is not node.target:
        raise ValueError(f"it calls {node.target}, which is not a standard operator")
    keywords = {key: encoded(value, numbers) for key, value in node.kwargs.items()}
    return name, encoded(node.args, numbers), keywords


def _with_fixed_sizes(layout: Layout, inputs: Sequence[fx.Node]) -> Layout:
    """Return the layout with the size of each ragged axis that the exporter has fixed."""
    shapes = (
        (size if isinstance(size, int) else None for size in node.meta["val"].shape[1:]) for node in inputs
    )
    fields = (field._replace(shape=tuple(shape)) for field, shape in zip(layout.fields, shapes, strict=True))
    return layout._replace(fields=tuple(fields))
