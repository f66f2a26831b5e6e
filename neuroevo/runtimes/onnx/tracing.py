"""Tracing a PyTorch module to ONNX with PyTorch's exporter, with workarounds for what it cannot follow."""

import contextlib
import io
import json
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, load_from_string, shape_inference
from torch import Tensor, nn

from neuroevo.core.batches import Batch, first_of, tensors_of
from neuroevo.core.torch_state import overridden
from neuroevo.data.layout import Layout
from neuroevo.nets.side_effects import side_effects_undone
from neuroevo.runtimes.exporting import SeparateTensors, exporting
from neuroevo.runtimes.functions import Estimator
from neuroevo.runtimes.onnx.estimators import fill_in
from neuroevo.runtimes.onnx.graph import subgraphs_of
from neuroevo.runtimes.onnx.packed_sequences import traceable_packing

OPSET = 18
MAX_BYTES = 2_000_000_000  # one protobuf message holds 2 GiB
INPUT = "input/"  # a temporary prefix that keeps an input named "cat" apart from the exporter's own names
BOUNDS = "size_bounds"  # a key in the model's metadata
FIXED_BATCH = "its code fixes its batch size, which routing must vary"

FreeAxes = dict[str, list[int]]  # for each input, the axes whose size may vary


def traced(module: nn.Module, example: Batch, layout: Layout | None = None) -> ModelProto:
    """Trace `module` in eval mode, and leave it unchanged.

    Args:
        module: a module that takes one batch and returns one tensor.
        example: a batch of at least two rows. With one row, the exporter would fix the batch size.
        layout: the tensors of a batch, unless it is one float tensor. The model's inputs get their names,
            and their ragged axes may have any size.

    Raises:
        ValueError: with the reason, if the module cannot be traced.
    """
    if sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers())) > MAX_BYTES:
        raise ValueError("its weights pass 2 GB, the limit of one ONNX file")
    is_scripted = any(isinstance(child, torch.jit.ScriptModule) for child in module.modules())
    unchanged = side_effects_undone(module, example, first_of(example).device)
    free = {
        field.name: [0, *(axis for axis, size in enumerate(field.shape, 1) if not size)]
        for field in (layout or Layout.of(example)).fields
    }
    inputs = tuple(tensors_of(example)[name] for name in free)
    if layout:
        module = SeparateTensors(module, layout)
    with exporting(module), unchanged:
        model = (_from_torchscript if is_scripted else _from_python)(module, inputs, free)
    if any(value.type.tensor_type.elem_type == TensorProto.BFLOAT16 for value in model.graph.value_info):
        raise ValueError("its code casts to bfloat16, which onnxruntime cannot run")
    for estimator in (part for part in module.modules() if isinstance(part, Estimator)):
        fill_in(model, estimator, OPSET)
    for node in _all_nodes(model.graph):
        # The exporter attaches a stack trace, which shows paths on the user's machine.
        node.ClearField("metadata_props")
        node.ClearField("doc_string")
    _keep_batch_axis(model.graph)
    return model


def size_bounds(model: ModelProto) -> list[int]:
    """Return the sizes of a traced model's inputs at which its code may have taken another branch."""
    return next((json.loads(entry.value) for entry in model.metadata_props if entry.key == BOUNDS), [])


def _from_torchscript(module: nn.Module, inputs: tuple[Tensor, ...], free: FreeAxes) -> ModelProto:
    """Use PyTorch's TorchScript exporter, because the dynamo exporter cannot read TorchScript."""
    # The tracer warns where Python code turns a tensor into a constant, which could give wrong answers.
    # The code in neuroevo, torch and torchvision only does that with sizes that never change.
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings(
            "always", category=torch.jit.TracerWarning, module=r"(?!(neuroevo|torch|torchvision)\.)"
        )
        script = torch.jit.trace(module, inputs, check_trace=False)
    if caught:
        raise ValueError(str(caught[0].message).partition(". ")[0])
    file: Any = io.BytesIO()
    axes = {name: {axis: f"{name}{axis}" if axis else "rows" for axis in free[name]} for name in free}
    torch.onnx.export(
        script, inputs, file, dynamo=False, input_names=list(free), dynamic_axes=axes, opset_version=OPSET
    )
    return shape_inference.infer_shapes(load_from_string(file.getvalue()))


def _from_python(module: nn.Module, inputs: tuple[Tensor, ...], free: FreeAxes) -> ModelProto:
    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in free.values())
    try:
        with traceable_packing(module), _bags_without_loops():
            program = torch.onnx.export(
                module,
                inputs,
                dynamo=True,
                input_names=[INPUT + name for name in free],
                # If an axis cannot stay dynamic, the exporter tries a slower tracer that can follow len(x).
                dynamic_shapes=(shapes,) if isinstance(module, SeparateTensors) else shapes,
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error)
        raise ValueError(FIXED_BATCH if "Dim.DYNAMIC" in cause else cause) from error
    assert program is not None
    model = program.model_proto
    # A fixed batch size comes back either as a number, or as a symbol whose range holds only that number.
    sizes = program.exported_program.range_constraints.values() if program.exported_program else []
    batch_symbol = model.graph.input[0].type.tensor_type.shape.dim[0].dim_param
    if not batch_symbol or any(size.lower == size.upper == len(inputs[0]) for size in sizes):
        raise ValueError(FIXED_BATCH)
    bounds = {int(end) for size in sizes for end in (size.lower, size.upper) if 2 < end < 2**31}
    helper.set_model_props(model, {BOUNDS: json.dumps(sorted(bounds))})
    _rename(model.graph, {name: f"{name}/" for name in free} | {INPUT + name: name for name in free})
    return model


def _all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    for node in graph.node:
        yield node
        for subgraph in subgraphs_of(node):
            yield from _all_nodes(subgraph)


def _rename(graph: GraphProto, names: Mapping[str, str]) -> None:
    for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        for listed in (node.input, node.output):
            listed[:] = [names.get(name, name) for name in listed]
        for subgraph in subgraphs_of(node):
            _rename(subgraph, names)


def _bags_without_loops() -> contextlib.AbstractContextManager:
    """Replace `EmbeddingBag.forward`. The exporter makes a loop over the rows, which is 100 times slower."""
    original = nn.EmbeddingBag.forward

    def forward(self: Any, input: Tensor, offsets: Any = None, per_sample_weights: Any = None) -> Tensor:
        if input.ndim != 2 or self.mode == "max" or self.max_norm is not None:
            return original(self, input, offsets, per_sample_weights)
        is_real = (input != (-1 if self.padding_idx is None else self.padding_idx)).to(self.weight.dtype)
        shares = is_real if per_sample_weights is None else is_real * per_sample_weights
        total = (nn.functional.embedding(input, self.weight) * shares[..., None]).sum(1)
        return total / is_real.sum(1, True).clamp(min=1) if self.mode == "mean" else total

    return overridden(nn.EmbeddingBag, forward=forward)


def _keep_batch_axis(graph: GraphProto) -> None:
    """Give each `squeeze()` explicit axes. Otherwise it would also drop the batch axis of a single row."""
    shapes = {value.name: value.type.tensor_type.shape.dim for value in (*graph.input, *graph.value_info)}
    for node in graph.node:
        if node.op_type == "Squeeze" and len(node.input) == 1 and node.input[0] in shapes:
            if axes := [axis for axis, size in enumerate(shapes[node.input[0]]) if size.dim_value == 1]:
                name = f"{node.output[0]}_axes"
                node.input.append(name)
                graph.initializer.append(helper.make_tensor(name, TensorProto.INT64, [len(axes)], axes))
            else:
                node.op_type = "Identity"
