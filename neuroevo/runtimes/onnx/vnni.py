"""Running the int8 convolutions of an ONNX model in neuroevo's VNNI kernel.

onnxruntime's kernel is made for 64 channels and more, and takes up to twice as long on narrower layers. So
the model is cut into three: a *head* before the convolutions, the int8 *trunk*, and a *tail* after it, which
onnxruntime runs. The results are the same as onnxruntime's, bit for bit.

A *level* is the uint8 that stands for a value: `value = scale * (level - zero)`.
"""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from neuroevo.core.jit import compiled_module
from neuroevo.core.threaded_calls import in_threads
from neuroevo.kernels import layers
from neuroevo.kernels.layers import BLOCK, Arena, LayerTable, Plane, Window, aligned, blocks_of
from neuroevo.runtimes.onnx.graph import OnnxGraph, attributes_of
from neuroevo.runtimes.onnx.sessions import session_of
from neuroevo.runtimes.onnx.vnni_head import LevelsOfInput
from neuroevo.runtimes.onnx.weight_file import WeightFile

WIDE_CHANNELS = 64  # a layer with fewer outputs is narrow
MIN_NARROW_SHARE = 0.2  # with several threads, the kernel wins only if this share of the MACs is narrow
THREAD_MACS = 10**8  # the work that makes a thread worth starting


class Unsuited(Exception):
    """The kernel cannot run this model, or would be no faster."""


class Step(NamedTuple):
    """One layer of the trunk, from the levels named `source` to those named `target`."""

    node: NodeProto  # a Conv, a MaxPool or a Pad
    source: str
    target: str
    addition: NodeProto | None = None  # an Add that is fused with the Conv, as in a residual block
    addend: str = ""  # the levels of that Add's other input


class _TrunkGraph:
    """Finds the trunk in a graph, where each operator stands between DequantizeLinear and QuantizeLinear.

    Attributes:
        steps: the layers in order, by the name of their result.
    """

    def __init__(self, graph: OnnxGraph) -> None:
        self.graph = graph
        self._producers = {node.output[0]: node for node in graph.nodes}
        self._readers = graph.readers()
        self.steps: dict[str, Step] = {}
        for node in graph.nodes:
            producer = self._producers.get(node.input[0]) if node.input else None
            target = node.output[0]
            if node.op_type in ("MaxPool", "Pad") and node.input[0] in self.steps:
                self.steps[target] = Step(node, node.input[0], target)
            elif node.op_type != "QuantizeLinear" or producer is None:
                continue
            elif producer.op_type == "Conv":
                self.steps[target] = Step(producer, self.levels_of(producer.input[0]), target)
            elif producer.op_type == "Add" and self.steps:
                self._fuse_addition(producer, target)

    def _fuse_addition(self, addition: NodeProto, target: str) -> None:
        """Fuse an Add with the convolution that gives one of its inputs, if nothing else reads that."""
        first, second = map(self.levels_of, addition.input)
        for levels, addend in ((first, second), (second, first)):
            step = self.steps.get(levels)
            uses = [len(self._readers[reader.output[0]]) for reader in self._readers[levels]]
            if step and step.node.op_type == "Conv" and not step.addition and uses == [1]:
                self.steps[target] = self.steps.pop(levels)._replace(
                    target=target, addition=addition, addend=addend
                )
                return

    def _dequantiser(self, value: str) -> NodeProto:
        node = self._producers.get(value)
        if node is None or node.op_type != "DequantizeLinear":
            raise Unsuited
        return node

    def levels_of(self, value: str) -> str:
        """Return the name of the levels from which this float value is dequantised."""
        return self._dequantiser(value).input[0]

    def grid_of(self, value: str) -> tuple[Any, Any]:
        """Return the scale and the zero with which this float value is dequantised."""
        return self._grid(self._dequantiser(value))

    def result_grid(self, node: NodeProto) -> tuple[Any, Any]:
        """Return the scale and the zero with which the node's output is quantised."""
        return self._grid(next(reader for reader in self.graph.nodes if reader.input[:1] == node.output[:1]))

    def _grid(self, node: NodeProto) -> tuple[Any, Any]:
        scale, zero = (self.graph.constants[name] for name in node.input[1:])
        return scale, zero.astype(np.int32)

    def weights(self, step: Step) -> np.ndarray:
        """Return a convolution's levels as `[outputs, inputs, height, width]`. A signal has a height of 1."""
        weights = self.graph.constants[self.levels_of(step.node.input[1])]
        return weights[:, :, None] if weights.ndim == 3 else weights

    def window(self, step: Step) -> Window:
        """Return the size, the strides and the padding of a step, always for two axes."""
        options = attributes_of(step.node)
        size = (
            self.weights(step).shape[2:]
            if step.node.op_type == "Conv"
            else options.get("kernel_shape", [1, 1])
        )
        strides = options.get("strides", [1])
        if (
            len(size) > 2
            or min(strides) < 1
            or options.get("group", 1) > 1
            or options.get("ceil_mode")
            or set(options.get("dilations", [1])) != {1}
            or options.get("auto_pad", b"NOTSET") != b"NOTSET"
        ):
            raise Unsuited
        before, after = np.split(np.array(options.get("pads", [0, 0])), 2)
        with_defaults = ((size, 1), (strides, 1), (before, 0), (after, 0))
        return Window(*(np.array([default, *values][-2:]) for values, default in with_defaults))

    def padded_channels(self, step: Step) -> tuple[int, int]:
        """Return the numbers of channels that a Pad adds before and after. It must pad nothing else."""
        before, after = np.split(self.graph.constants[step.node.input[1]], 2)
        is_constant = attributes_of(step.node).get("mode", b"constant") == b"constant"
        pads_other_axes = np.delete([before, after], 1, 1).any()
        if len(step.node.input) != 3 or not is_constant or pads_other_axes or min(before[1], after[1]) < 0:
            raise Unsuited
        return before[1], after[1]


class _Tables:
    """The trunk in the form that the kernel reads, for rows of one shape.

    Args:
        trunk: the layers.
        first, last: the names of the levels that the trunk reads and writes.
        input_shape: the shape of one row of `first`.

    Attributes:
        layers: for each layer, its numbers and the addresses of its arrays.
        arena: the initial content of the memory that holds all the feature maps.
        ends: the places of the input and of the output in that memory.
        output_shape: the shape of one row of `last`.
        macs, narrow_macs: the work for one row, and the part of it that is in narrow layers.
    """

    def __init__(self, trunk: _TrunkGraph, first: str, last: str, input_shape: tuple[int, ...]) -> None:
        self._trunk = trunk
        self._arena = Arena()
        self._channels = {first: input_shape[0]}
        self._planes: dict[str, Plane] = {}
        self.macs = self.narrow_macs = 0
        self._allocate(first, np.array([1, *input_shape[1:]][-2:]), input_shape[0])
        # `layers` holds only addresses, so this list must keep the arrays alive.
        self._entries = [
            [aligned(entry) if isinstance(entry, np.ndarray) else entry for entry in self._layer(step)]
            for step in trunk.steps.values()
        ]
        self.layers = np.array([list(map(_number_or_address, layer)) for layer in self._entries], np.int64)
        self.arena = self._arena.content
        self.ends = (self._planes[first].places(), self._planes[last].places())
        self.input_shape = input_shape
        self.output_shape = (self._channels[last], *self._planes[last].shape[3 - len(input_shape) :])

    def _allocate(self, name: str, size: np.ndarray, depth: int, zero: int | None = None) -> Plane:
        """Reserve a feature map, with the border that its readers need as padding.

        A convolution pads with the level of zero, and a pool with level 0. One map cannot have both.
        """
        trunk = self._trunk
        border = np.zeros(2, int)
        fills = set() if zero is None else {zero}
        for step in trunk.steps.values():
            if step.source == name and (needed := np.maximum(*trunk.window(step)[2:])).any():
                border = np.maximum(border, needed)
                fills.add(int(trunk.grid_of(step.node.input[0])[1]) if step.node.op_type == "Conv" else 0)
        if len(fills) > 1 or size.min() < 1:
            raise Unsuited
        self._planes[name] = self._arena.plane(size, depth, border, next(iter(fills), 0))
        return self._planes[name]

    def _layer(self, step: Step) -> LayerTable:
        trunk = self._trunk
        source = self._planes[step.source]
        window = trunk.window(step)
        channels = self._channels[step.source]
        before = 0
        zero = None
        if step.node.op_type == "Conv":
            layer = self._convolution(step, source, window)
            channels = len(trunk.weights(step))
        else:
            layer = layers.pool(source, window)  # for a Pad, a pool of one pixel copies the values
        if step.node.op_type == "Pad":
            if channels % BLOCK:  # the unused channels of its last block would overwrite the new ones
                raise Unsuited
            before, after = trunk.padded_channels(step)
            zero = int(trunk.graph.constants[step.node.input[2]])
            channels += before + after
        self._channels[step.target] = channels
        target = self._allocate(step.target, window.outputs(source.shape), BLOCK * blocks_of(channels), zero)
        if step.addition:
            addend = self._planes[step.addend]
            same_size = addend.depth == target.depth and (addend.shape == target.shape).all()
            if not same_size or self._channels[step.addend] != channels:
                raise Unsuited
            layer = layer._replace(others=addend.places())
        return layer._replace(targets=target.places() + before)

    def _convolution(self, step: Step, source: Plane, window: Window) -> LayerTable:
        trunk = self._trunk
        weights = trunk.weights(step)
        input_scale, input_zero = trunk.grid_of(step.node.input[0])
        weight_scales, weight_zeros = trunk.grid_of(step.node.input[1])
        is_symmetric_int8 = weights.dtype == np.int8 and not weight_zeros.any()
        if (
            not is_symmetric_int8
            or len(step.node.input) < 3
            or weights.shape[1] != self._channels[step.source]
        ):
            raise Unsuited
        # The kernel multiplies raw levels, so the input's zero moves into the bias.
        bias = trunk.graph.constants[trunk.levels_of(step.node.input[2])]
        bias = bias - input_zero * weights.sum((1, 2, 3), np.int32)
        scale, zero = trunk.result_grid(step.node)
        numbers = [-zero, 255 - zero, zero, 0, 0, 0]  # the clipping bounds, the zero, and the fused addition
        if step.addition:
            addend = next(value for value in step.addition.input if trunk.levels_of(value) == step.addend)
            addend_scale, addend_zero = trunk.grid_of(addend)
            sum_scale, sum_zero = trunk.result_grid(step.addition)
            factor = scale / sum_scale
            addend_factor = addend_scale / sum_scale
            offset = np.float32(sum_zero) - (
                factor * np.float32(zero) + addend_factor * np.float32(addend_zero)
            )
            numbers[3:] = (factor, addend_factor, offset)
        macs = weights.size * int(window.outputs(source.shape).prod())
        self.macs += macs
        self.narrow_macs += macs * (len(weights) < WIDE_CHANNELS or weights.shape[1] < 4)
        scales = np.broadcast_to(input_scale * weight_scales / scale, len(weights)).astype(np.float32)
        layer = layers.convolution(source, window, weights, bias.astype(np.int32), scales)
        return layer._replace(numbers=np.array(numbers, np.float32))


def _number_or_address(entry: Any) -> int:
    return entry.ctypes.data if isinstance(entry, np.ndarray) else entry


def _kernel() -> Any:
    module = compiled_module("neuroevo.kernels.vnni")
    if module and module.is_supported():
        return module
    raise Unsuited


class VnniSession:
    """Runs a model like an onnxruntime session. The constructor raises `Unsuited` unless that is faster."""

    def __init__(self, model: ModelProto, threads: int = 1, weights: WeightFile | None = None) -> None:
        self._threads = threads
        graph = OnnxGraph(model, weights)
        outputs = [value.name for value in model.graph.output]
        trunk = _TrunkGraph(graph)
        steps = list(trunk.steps.values())
        entries = {name for step in steps for name in (step.source, step.addend)} - {"", *trunk.steps}
        if len(entries) != 1 or len(graph.inputs) != 1:
            raise Unsuited
        (first,) = entries
        (declared,) = graph.inputs.values()
        self._input = declared.name
        self._last = steps[-1].target
        tail = graph.needed_for(outputs, [self._last])
        tail_reads = {*outputs, *(name for node in tail for name in node.input)}
        reads_only_last = tail_reads & {*trunk.steps, self._input} == {self._last}
        self._shape = tuple(size.dim_value for size in declared.type.tensor_type.shape.dim[1:])
        if not reads_only_last or any(node.op_type == "Conv" for node in tail) or not all(self._shape):
            raise Unsuited

        self._kernel = _kernel()
        self._per_thread = threading.local()  # each thread has its own memory for the feature maps
        dtype = helper.tensor_dtype_to_np_dtype(declared.type.tensor_type.elem_type)
        example = np.zeros((1, *self._shape), dtype)
        self._run_head = LevelsOfInput(graph, first, example, self._kernel.quantise)
        levels = self._run_head(example)
        self._tables = _Tables(trunk, first, self._last, levels.shape[1:])
        # onnxruntime shares even one row among its threads, which wins where the layers are wide.
        is_wide = self._tables.narrow_macs < MIN_NARROW_SHARE * self._tables.macs
        if (is_wide and threads > 1) or levels.dtype != np.uint8:
            raise Unsuited
        shape = [None, *map(int, self._tables.output_shape)]
        tail_input = helper.make_tensor_value_info(self._last, TensorProto.UINT8, shape)
        self._tail_outputs = [name for name in outputs if name != self._last]
        self._tail = session_of(graph.model(self._tail_outputs, {self._last: tail_input}))

    def run(self, outputs: Sequence[str], feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        """Return the values of these outputs, for the inputs by name."""
        tables = self._tables
        x = feeds[self._input]
        # The kernel checks no bounds, so the shapes must be exactly those that the tables were made for.
        if x.shape[1:] != self._shape or (levels := self._run_head(x)).shape[1:] != tables.input_shape:
            raise ValueError(f"Expected rows of shape {list(self._shape)}, not {list(x.shape[1:])}.")
        n = len(levels)
        result = np.empty((n, *tables.output_shape), np.uint8)
        threads = min(self._threads, n, n * tables.macs // THREAD_MACS)
        if threads > 1:
            in_threads(self._run_trunk, np.array_split(levels, threads), np.array_split(result, threads))
        else:
            self._run_trunk(levels, result)
        values = self._tail.run(self._tail_outputs, {self._last: result})
        by_name = dict(zip(self._tail_outputs, values, strict=True))
        return [by_name.get(name, result) for name in outputs]

    def _run_trunk(self, levels: np.ndarray, result: np.ndarray) -> None:
        tables = self._tables
        if not hasattr(self._per_thread, "arena"):
            self._per_thread.arena = aligned(tables.arena)
        source = levels.reshape(*levels.shape[:2], -1)
        target = result.reshape(*result.shape[:2], -1)
        self._kernel.run(tables.layers, self._per_thread.arena, source, tables.ends, target)
