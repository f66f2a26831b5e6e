"""A module in ONNX, as PyTorch's own exporter gives it."""

import contextlib
import io
import json
import logging
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from onnx import GraphProto, ModelProto, TensorProto, compose, helper, load_from_string, shape_inference
from torch import Tensor, nn

from neuroevo.backends.onnx_builder import OPSET, Builder
from neuroevo.backends.onnx_packed import traceable_packing
from neuroevo.core.batches import ONLY, Batch, first_of, mapped, tensors_of
from neuroevo.core.errors import InputError
from neuroevo.core.failures import raise_if_transient
from neuroevo.core.torch_state import overridden
from neuroevo.data.layout import Layout
from neuroevo.nets.side_effects import EvalMode, side_effects_undone
from neuroevo.runtimes.model import TorchModel
from neuroevo.runtimes.onnx.model import OnnxModel
from neuroevo.runtimes.onnx.saturation import exact_everywhere

MAX_BYTES = 2_000_000_000  # one protobuf message holds 2 GiB
SEPARATOR = "/"  # between the name of a model and the names within it
INPUT = "input/"  # keeps a key such as "cat" apart from the names that the exporter gives its values
BOUNDS = "size_bounds"  # a key of a model's metadata
FIXED_BATCH = "its code fixes its batch size, which routing must vary"


def exported_module(
    module: nn.Module, example: Batch, candidate: str | None = None, layout: Layout | None = None
) -> ModelProto:
    """The fallback, or a stage's model of that name.

    `example` needs two rows or more, or the exporter takes the batch size for a constant.
    """
    try:
        device = getattr(module, "device", None) or first_of(example).device
        model = exported(module, mapped(example, lambda one: one.to(device)), layout)
    except (ValueError, RuntimeError) as error:
        raise_if_transient(error)
        cause = str(error).strip().partition("\n")[0][:200]
        what = f"the model {candidate!r}" if candidate else "the fallback"
        fix = "Use neuroevo predict, or run again without it"
        if not candidate:
            fix = "Serve it from Python, or export any evolved stages to a .c file"
        raise InputError(f"PyTorch cannot export {what} to ONNX ({cause}). {fix}.") from error
    model = compose.add_prefix(model, f"{candidate or 'fallback'}{SEPARATOR}")
    exact_everywhere(model)
    return model


def exported(module: nn.Module, example: Batch, layout: Layout | None = None) -> ModelProto:
    """With a `layout`, the inputs have the names of its fields, and ragged axes are free."""
    if isinstance(module, OnnxModel):
        return load_from_string(module.content)
    if sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers())) > MAX_BYTES:
        raise ValueError("its weights pass 2 GB, the limit of one ONNX file")
    module = module.traceable(example) if isinstance(module, TorchModel) else module
    scripted = any(isinstance(one, torch.jit.ScriptModule) for one in module.modules())
    undone = side_effects_undone(module, example, first_of(example).device)
    tensors = tensors_of(example)
    fields = (layout or Layout.of(example)).fields
    free = {one.name: [0, *(axis for axis, size in enumerate(one.shape, 1) if not size)] for one in fields}
    module, inputs = _ByTensor(module, layout) if layout else module, tuple(tensors[name] for name in free)
    with EvalMode(module), quiet(), _traceable_normalize(), _readable_tf32(), torch.no_grad(), undone:
        model = (_from_torchscript if scripted else _from_python)(module, inputs, free)
    if any(value.type.tensor_type.elem_type == TensorProto.BFLOAT16 for value in model.graph.value_info):
        raise ValueError("its code casts to bfloat16, which onnxruntime cannot run")
    _drop_notes(model.graph)
    _keep_batch_axis(model.graph)
    return model


class _ByTensor(nn.Module):
    """It takes a batch's tensors one by one."""

    def __init__(self, module: nn.Module, layout: Layout) -> None:
        super().__init__()
        self.module, self.layout, self.training = module, layout, False

    def forward(self, *tensors: Tensor) -> Tensor:
        names = (field.name for field in self.layout.fields)
        return self.module(self.layout.packed(dict(zip(names, tensors, strict=True))))


def _from_torchscript(
    module: nn.Module, inputs: tuple[Tensor, ...], free: dict[str, list[int]]
) -> ModelProto:
    """Only PyTorch's older exporter reads TorchScript."""
    # The tracer warns where Python code turns a tensor into a constant, which could give wrong answers.
    # Ours and torchvision's only look at sizes that never change.
    with warnings.catch_warnings(record=True) as constants:
        warnings.filterwarnings(
            "always", category=torch.jit.TracerWarning, module=r"(?!(neuroevo|torch|torchvision)\.)"
        )
        traced = torch.jit.trace(module, inputs, check_trace=False)
    if constants:
        raise ValueError(str(constants[0].message).partition(". ")[0])
    file: Any = io.BytesIO()
    axes = {name: {axis: f"{name}{axis}" if axis else "rows" for axis in own} for name, own in free.items()}
    torch.onnx.export(
        traced, inputs, file, dynamo=False, input_names=list(free), dynamic_axes=axes, opset_version=OPSET
    )
    return shape_inference.infer_shapes(load_from_string(file.getvalue()))


def _from_python(module: nn.Module, inputs: tuple[Tensor, ...], free: dict[str, list[int]]) -> ModelProto:
    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in free.values())
    try:
        with traceable_packing(module), _bags_without_loops():
            program = torch.onnx.export(
                module,
                inputs,
                dynamo=True,
                input_names=[INPUT + name for name in free],
                # On failing to keep this, it tries a slower tracer, which follows len(x).
                dynamic_shapes=(shapes,) if isinstance(module, _ByTensor) else shapes,
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error)
        raise ValueError(FIXED_BATCH if "Dim.DYNAMIC" in cause else cause) from error
    assert program is not None
    model = program.model_proto
    # A fixed batch size comes back either as a number, or as a symbol whose range is that number.
    sizes = program.exported_program.range_constraints.values() if program.exported_program else []
    named = model.graph.input[0].type.tensor_type.shape.dim[0].dim_param
    if not named or any(size.lower == size.upper == len(inputs[0]) for size in sizes):
        raise ValueError(FIXED_BATCH)
    bounds = {int(end) for size in sizes for end in (size.lower, size.upper) if 2 < end < 2**31}
    helper.set_model_props(model, {BOUNDS: json.dumps(sorted(bounds))})
    _rename(
        model.graph, {name: f"{name}{SEPARATOR}" for name in free} | {INPUT + name: name for name in free}
    )
    return model


def size_bounds(model: ModelProto) -> list[int]:
    """Return the sizes of an exported model's inputs at which its code may have taken another branch."""
    return next((json.loads(entry.value) for entry in model.metadata_props if entry.key == BOUNDS), [])


def _rename(graph: GraphProto, names: Mapping[str, str]) -> None:
    for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        for own in (node.input, node.output):
            own[:] = [names.get(name, name) for name in own]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, names)


def run_module(op: Builder, model: ModelProto, values: Mapping[str, str]) -> dict[str, str]:
    """The outputs of an `exported_module`. They and the `values` that it may read go by its own names."""
    graph = model.graph
    for one in graph.input:
        value = values.get(one.name.partition(SEPARATOR)[2]) or values[ONLY]
        op.nodes.append(helper.make_node("Cast", [value], [one.name], to=one.type.tensor_type.elem_type))
    op.nodes += graph.node
    op.constants += graph.initializer
    return {one.name.partition(SEPARATOR)[2]: one.name for one in graph.output}


def _traceable_normalize() -> contextlib.AbstractContextManager:
    """torchvision's Normalize branches on a tensor to check for zero, which the exporter cannot follow."""

    def normalize(tensor: Tensor, mean: Any, std: Any, inplace: bool = False) -> Tensor:
        mean, std = (torch.as_tensor(one, dtype=tensor.dtype).view(-1, 1, 1) for one in (mean, std))
        return tensor.sub_(mean).div_(std) if inplace else (tensor - mean) / std

    home = sys.modules.get("torchvision.transforms._functional_tensor")
    return overridden(home, normalize=normalize) if home else contextlib.nullcontext()


def _bags_without_loops() -> contextlib.AbstractContextManager:
    """The exporter turns an EmbeddingBag into a loop over the rows, which takes a hundred times as long."""
    usual = nn.EmbeddingBag.forward

    def forward(self: Any, input: Tensor, offsets: Any = None, per_sample_weights: Any = None) -> Tensor:
        if input.ndim != 2 or self.mode == "max" or self.max_norm is not None:
            return usual(self, input, offsets, per_sample_weights)
        real = (input != (-1 if self.padding_idx is None else self.padding_idx)).to(self.weight.dtype)
        shares = real if per_sample_weights is None else real * per_sample_weights
        total = (nn.functional.embedding(input, self.weight) * shares[..., None]).sum(1)
        return total / real.sum(1, True).clamp(min=1) if self.mode == "mean" else total

    return overridden(nn.EmbeddingBag, forward=forward)


@contextlib.contextmanager
def _readable_tf32() -> Iterator[None]:
    """The exporter reads cuDNN's `allow_tf32`, which raises once the user has set an `fp32_precision`."""
    cudnn: Any = torch.backends.cudnn
    with contextlib.ExitStack() as stack:
        try:
            bool(cudnn.allow_tf32)
        except RuntimeError:
            for operators in (cudnn.conv, cudnn.rnn):
                stack.enter_context(overridden(operators, fp32_precision="tf32"))
        yield


def _keep_batch_axis(graph: GraphProto) -> None:
    """A bare `squeeze()` would also drop the batch when one row is deferred, so its axes are spelled out."""
    shapes = {value.name: value.type.tensor_type.shape.dim for value in (*graph.input, *graph.value_info)}
    for node in graph.node:
        if node.op_type == "Squeeze" and len(node.input) == 1 and node.input[0] in shapes:
            if axes := [axis for axis, size in enumerate(shapes[node.input[0]]) if size.dim_value == 1]:
                node.input.append(name := f"{node.output[0]}_axes")
                graph.initializer.append(helper.make_tensor(name, TensorProto.INT64, [len(axes)], axes))
            else:
                node.op_type = "Identity"


def _drop_notes(graph: GraphProto) -> None:
    """The exporter notes a stack trace on every node, with paths of the machine that it ran on."""
    for node in graph.node:
        node.ClearField("metadata_props")
        node.ClearField("doc_string")
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _drop_notes(attribute.g)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """The exporter reports on its own internals, and prints whole graphs when it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
