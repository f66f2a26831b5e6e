"""An ONNX model whose 8-bit convolutions run in our own kernel, between two parts that onnxruntime runs.

onnxruntime's kernel is made for 64 channels and more. On narrower layers it takes up to twice as long.
"""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from onnx import ModelProto, NodeProto, TensorProto, helper

from neuroevo.core.jit import compiled_module
from neuroevo.kernels import layers
from neuroevo.kernels.layers import BLOCK, Arena, LayerTable, Plane, Window, aligned, blocks_of
from neuroevo.runtimes.onnx.graph import OnnxGraph, attributes_of
from neuroevo.runtimes.onnx.sessions import session_of

WIDE, NARROW_SHARE = 64, 0.2  # outputs; the share of the MACs that must lie in narrower layers
THREAD_MACS = 10**8  # that repay the start of a thread


class Unsuited(Exception):
    pass


class Step(NamedTuple):
    """From levels to levels. `node` is a Conv, a MaxPool or a Pad, and `added` an Add that follows a Conv."""

    node: NodeProto
    source: str
    target: str
    added: NodeProto | None = None
    other: str = ""


class _Steps:
    """The graph's 8-bit part, in which each operator stands between DequantizeLinear and QuantizeLinear."""

    def __init__(self, graph: OnnxGraph) -> None:
        self.graph, self.makers = graph, {node.output[0]: node for node in graph.nodes}
        self.steps: dict[str, Step] = {}
        readers = graph.readers()
        for node in graph.nodes:
            maker, target = self.makers.get(node.input[0]) if node.input else None, node.output[0]
            if node.op_type in ("MaxPool", "Pad") and node.input[0] in self.steps:
                self.steps[target] = Step(node, node.input[0], target)
            elif node.op_type != "QuantizeLinear" or maker is None:
                continue
            elif maker.op_type == "Conv":
                self.steps[target] = Step(maker, self.restoring(maker.input[0]).input[0], target)
            elif maker.op_type == "Add" and self.steps:
                first, second = (self.restoring(name).input[0] for name in maker.input)
                for own, other in ((first, second), (second, first)):
                    step, alone = self.steps.get(own), [len(readers[one.output[0]]) for one in readers[own]]
                    if step and step.node.op_type == "Conv" and not step.added and alone == [1]:
                        self.steps[target] = self.steps.pop(own)._replace(
                            target=target, added=maker, other=other
                        )
                        break

    def restoring(self, name: str) -> NodeProto:
        if (node := self.makers.get(name)) is None or node.op_type != "DequantizeLinear":
            raise Unsuited
        return node

    def grid(self, node: NodeProto) -> tuple[Any, Any]:
        scale, zero = (self.graph.constants[name] for name in node.input[1:])
        return scale, zero.astype(np.int32)

    def result_grid(self, node: NodeProto) -> tuple[Any, Any]:
        return self.grid(next(one for one in self.graph.nodes if one.input[:1] == node.output[:1]))

    def weights(self, step: Step) -> np.ndarray:
        weights = self.graph.constants[self.restoring(step.node.input[1]).input[0]]
        return weights[:, :, None] if weights.ndim == 3 else weights

    def window(self, step: Step) -> Window:
        options, conv = attributes_of(step.node), step.node.op_type == "Conv"
        size = self.weights(step).shape[2:] if conv else options.get("kernel_shape", [1, 1])
        unusual = options.get("group", 1) > 1 or options.get("ceil_mode") or len(size) > 2
        if (
            unusual
            or min(options.get("strides", [1])) < 1
            or set(options.get("dilations", [1])) != {1}
            or options.get("auto_pad", b"NOTSET") != b"NOTSET"
        ):
            raise Unsuited
        before, after = np.split(np.array(options.get("pads", [0, 0])), 2)
        pairs = zip((size, options.get("strides", [1]), before, after), (1, 1, 0, 0), strict=True)
        return Window(*(np.array([neutral, *values][-2:]) for values, neutral in pairs))

    def new_channels(self, step: Step) -> tuple[int, int]:
        """Those that a Pad puts before and after."""
        before, after = np.split(self.graph.constants[step.node.input[1]], 2)
        plain = len(step.node.input) == 3 and attributes_of(step.node).get("mode", b"constant") == b"constant"
        if not plain or np.delete([before, after], 1, 1).any() or min(before[1], after[1]) < 0:
            raise Unsuited
        return before[1], after[1]


class _Tables:
    """For inputs of one `shape`."""

    def __init__(self, found: _Steps, first: str, last: str, shape: tuple[int, ...]) -> None:
        self._found, self._arena, self.macs, self.narrow_macs = found, Arena(), 0, 0
        self._channels, self._planes = {first: shape[0]}, dict[str, Plane]()
        self._place(first, np.array([1, *shape[1:]][-2:]), shape[0])
        tables = [self._layer(step) for step in found.steps.values()]
        self.arrays = [
            [aligned(one) if isinstance(one, np.ndarray) else one for one in own] for own in tables
        ]
        self.layers = np.array(
            [[one.ctypes.data if isinstance(one, np.ndarray) else one for one in own] for own in self.arrays],
            np.int64,
        )
        self.arena, self.ends = (
            self._arena.content,
            (self._planes[first].places(), self._planes[last].places()),
        )
        self.input_shape = shape
        self.shape = (self._channels[last], *self._planes[last].shape[3 - len(shape) :])

    def _place(self, name: str, shape: np.ndarray, depth: int, zero: int | None = None) -> Plane:
        """With the padding that its readers need: for a convolution zeros, and for a pool the least level."""
        found, border, fills = self._found, np.zeros(2, int), {zero} - {None}
        for step in found.steps.values():
            if step.source == name and (needed := np.maximum(*found.window(step)[2:])).any():
                border, conv = np.maximum(border, needed), step.node.op_type == "Conv"
                fills.add(int(found.grid(found.restoring(step.node.input[0]))[1]) if conv else 0)
        if len(fills) > 1 or shape.min() < 1:
            raise Unsuited
        self._planes[name] = self._arena.plane(shape, depth, border, next(iter(fills), 0) or 0)
        return self._planes[name]

    def _layer(self, step: Step) -> LayerTable:
        source, window, channels = (
            self._planes[step.source],
            self._found.window(step),
            self._channels[step.source],
        )
        before, zero = 0, None
        if step.node.op_type == "Conv":
            layer, channels = self._convolution(step, source, window), len(self._found.weights(step))
        else:
            layer = layers.pool(source, window)
        if step.node.op_type == "Pad":
            (before, after), zero = (
                self._found.new_channels(step),
                int(self._found.graph.constants[step.node.input[2]]),
            )
            if channels % BLOCK:  # the spare channels of its last block would cover the new ones
                raise Unsuited
            channels += before + after
        self._channels[step.target] = channels
        target = self._place(step.target, window.outputs(source.shape), BLOCK * blocks_of(channels), zero)
        if step.added:
            other = self._planes[step.other]
            if (
                other.depth != target.depth
                or (other.shape != target.shape).any()
                or self._channels[step.other] != channels
            ):
                raise Unsuited
            layer = layer._replace(others=other.places())
        return layer._replace(targets=target.places() + before)

    def _convolution(self, step: Step, source: Plane, window: Window) -> LayerTable:
        found, weights = self._found, self._found.weights(step)
        (scale, zero), (scales, zeros) = (found.grid(found.restoring(name)) for name in step.node.input[:2])
        if (
            zeros.any()
            or weights.dtype != np.int8
            or len(step.node.input) < 3
            or weights.shape[1] != self._channels[step.source]
        ):
            raise Unsuited
        bias = found.graph.constants[found.restoring(step.node.input[2]).input[0]] - zero * weights.sum(
            (1, 2, 3), np.int32
        )
        own_scale, own_zero = found.result_grid(step.node)
        numbers = [-own_zero, 255 - own_zero, own_zero, 0, 0, 0]
        if step.added:
            other = next(one for one in map(found.restoring, step.added.input) if one.input[0] == step.other)
            (other_scale, other_zero), (sum_scale, sum_zero) = (
                found.grid(other),
                found.result_grid(step.added),
            )
            ratios = own_scale / sum_scale, other_scale / sum_scale
            numbers[3:] = (
                *ratios,
                np.float32(sum_zero)
                - (ratios[0] * np.float32(own_zero) + ratios[1] * np.float32(other_zero)),
            )
        self.macs += (macs := weights.size * int(window.outputs(source.shape).prod()))
        self.narrow_macs += macs * (len(weights) < WIDE or weights.shape[1] < 4)
        scales = np.broadcast_to(scale * scales / own_scale, len(weights)).astype(np.float32)
        return layers.convolution(source, window, weights, bias.astype(np.int32), scales)._replace(
            numbers=np.array(numbers, np.float32)
        )


def _kernel() -> Any:
    if (kernel := compiled_module("neuroevo.kernels.vnni")) and kernel.is_supported():
        return kernel.run
    raise Unsuited


class VnniSession:
    """It is run like a session of onnxruntime. Making it raises `Unsuited`, unless it would be faster."""

    def __init__(self, model: ModelProto) -> None:
        graph, self._outputs = OnnxGraph(model), [one.name for one in model.graph.output]
        found = _Steps(graph)
        steps = list(found.steps.values())
        entries = {name for step in steps for name in (step.source, step.other)} - {"", *found.steps}
        if len(entries) != 1 or len(graph.inputs) != 1:
            raise Unsuited
        self._first, self._last, (given,) = entries.pop(), steps[-1].target, graph.inputs.values()
        tail = graph.needed_for(self._outputs, [self._last])
        read = {*self._outputs, *(name for node in tail for name in node.input)}
        if any(node.op_type == "Conv" for node in tail) or read & {*found.steps, given.name} != {self._last}:
            raise Unsuited

        self._shape = tuple(size.dim_value for size in given.type.tensor_type.shape.dim[1:])
        if not all(self._shape):
            raise Unsuited
        self._input, self._run = given.name, _kernel()
        self._of_thread = threading.local()  # each thread keeps the memory that the kernel works in
        self._head = None if self._first == given.name else session_of(graph.model([self._first]))
        kind = helper.tensor_dtype_to_np_dtype(given.type.tensor_type.elem_type)
        levels = self._levels(np.zeros((1, *self._shape), kind))
        self._tables = _Tables(found, self._first, self._last, levels.shape[1:])
        # onnxruntime shares even one row among its threads, which wins where the layers are wide.
        wide = self._tables.narrow_macs < NARROW_SHARE * self._tables.macs
        if (wide and torch.get_num_threads() > 1) or levels.dtype != np.uint8:
            raise Unsuited
        info = helper.make_tensor_value_info(
            self._last, TensorProto.UINT8, [None, *map(int, self._tables.shape)]
        )
        self._computed = [name for name in self._outputs if name != self._last]
        self._tail = session_of(graph.model(self._computed, {self._last: info}))

    def _levels(self, x: np.ndarray) -> np.ndarray:
        return self._head.run(None, {self._input: x})[0] if self._head else x

    def run(self, outputs: Sequence[str], feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        tables, x = self._tables, feeds[self._input]
        # The kernel checks no bounds.
        if (given := x.shape[1:]) != self._shape or (x := self._levels(x)).shape[1:] != tables.input_shape:
            raise ValueError(f"Expected rows of shape {list(self._shape)}, not {list(given)}.")
        y = np.empty((n := len(x), *tables.shape), np.uint8)

        def run(x: np.ndarray, y: np.ndarray) -> None:
            if not hasattr(self._of_thread, "arena"):
                self._of_thread.arena = aligned(tables.arena)
            self._run(
                tables.layers,
                self._of_thread.arena,
                x.reshape(*x.shape[:2], -1),
                tables.ends,
                y.reshape(*y.shape[:2], -1),
            )

        if (threads := min(torch.get_num_threads(), n, n * tables.macs // THREAD_MACS)) > 1:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(run, np.array_split(x, threads), np.array_split(y, threads)))
        else:
            run(x, y)
        made = dict(zip(self._computed, self._tail.run(self._computed, {self._last: y}), strict=True))
        return [made.get(name, y) for name in outputs]
