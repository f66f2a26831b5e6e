"""Rewriting an ONNX graph in int8, in the patterns that the runtimes fuse into integer kernels.

Convolutions read fixed grids. No pattern lets a row's scores depend on the other rows of its batch. The
runtimes differ in what they can fuse, so there are two styles:

- For onnxruntime, every convolution also writes a fixed grid, and a dense layer scales each input vector by
  its own largest value.
- For OpenVINO, a layer's output is not rounded before its activation, and dense layers read fixed grids.

Either runtime can run both styles.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto
from scipy.cluster.hierarchy import DisjointSet

from neuroevo.compress.calibration import Grid, Windows, observe
from neuroevo.compress.equalisation import Reader, channel_factors
from neuroevo.compress.rounding import rounded_table, rounded_weights
from neuroevo.core.batches import Batch
from neuroevo.runtimes.onnx.graph import OnnxGraph, Shapes, attributes_of
from neuroevo.runtimes.onnx.options import ONNXRUNTIME, OPENVINO

MIN_DENSE_WEIGHTS = 4096  # a smaller dense layer gains nothing
MIN_LAST_WEIGHTS = 2**19  # the error of the last layer goes straight into the margins
MIN_EMBEDDING_WEIGHTS = 2**20
MAX_SEPARATE_CHANNELS = 12  # up to so many, each channel of a convolution's float input gets its own grid
JOINS = ("Add", "Concat")
SELECTIONS = ("MaxPool", "Slice", "Pad")  # these only pick or place values, so they can work on levels


class Rounded(NamedTuple):
    """A tensor in int8. Its channels were divided by their factors before they were rounded."""

    levels: str
    divided: str  # the float value of the levels
    grid: Grid


class Quantiser:
    """Calibrates a graph once, and then writes int8 versions of it with any choice of layers.

    Args:
        source: the graph in float32.
        shapes: the shapes of its values for one batch.
        batches: the rows to calibrate on.
        fixed: whether every batch has those shapes, apart from its number of rows.

    Attributes:
        layers: the nodes that can run in int8, in order.
    """

    def __init__(self, source: OnnxGraph, shapes: Shapes, batches: Iterable[Batch], fixed: bool) -> None:
        self._source, self._shapes = _with_relu_before_pooling(source, shapes)
        self._fixed = fixed
        self._readers = self._source.readers()
        products = [node for node in self._source.nodes if self._has_weights(node)]
        self.layers = [node for node in products if self._gains(node, is_last=node is products[-1])]
        convolutions = [node for node in self.layers if node.op_type == "Conv"]
        joins = [node for node in self._source.nodes if self._joins_feature_maps(node, convolutions)]
        channel_axes = {node.input[0]: 1 if node.op_type == "Conv" else -1 for node in self.layers}
        channel_axes |= {self._result(node): 1 for node in (*convolutions, *joins)}
        self._axes = channel_axes
        self._joins = joins
        windows = {node.output[0]: self._windows(node) for node in self.layers}
        self._observed, covariances = observe(self._source, channel_axes, windows.values(), batches)
        self._covariances = {layer: covariances[window] for layer, window in windows.items()}
        self._factors = self._channel_factors(joins)
        self._grids = {name: seen.grid(self._factors[name]) for name, seen in self._observed.items()}
        self._rounded_weights: dict[tuple[str, bytes], tuple[np.ndarray, np.ndarray]] = {}

    def _windows(self, node: NodeProto) -> Windows:
        options = attributes_of(node)
        kernel = self._weights(node).shape[2:]
        return Windows(node.input[0], kernel, tuple(options.get("dilations", ())), options.get("group", 1))

    def _weights(self, node: NodeProto) -> np.ndarray:
        """Return a layer's weights as `[outputs, inputs, ...]`."""
        weights = self._source.constants[node.input[1]]
        return weights if node.op_type == "Conv" or attributes_of(node).get("transB") else weights.T

    def _channel_factors(self, joins: list[NodeProto]) -> dict[str, np.ndarray]:
        """Return the factors of each tensor that may be in int8. Those that meet in int8 share theirs."""
        tensors = DisjointSet(self._observed)
        unequal = set()  # where channels change places, the factors stay 1
        selections = [node for node in self._source.nodes if node.op_type in SELECTIONS]
        for node in (*joins, *selections):
            inputs = node.input if node.op_type in JOINS else node.input[:1]
            names = [*inputs, self._result(node) if node.op_type in JOINS else node.output[0]]
            for name in names:
                tensors.add(name)
                tensors.merge(name, names[0])
            if len({self._shapes.get(name, ())[1:2] for name in names}) > 1:
                unequal.add(names[0])
        factors: dict[str, np.ndarray] = {}
        for names in tensors.subsets():
            layers = [node for node in self.layers if node.input[0] in names]
            axes = {self._axes[name] for name in names if name in self._axes}
            shared = np.ones(1, np.float32)
            if layers and unequal.isdisjoint(names) and (len(names) == 1 or axes == {1}):
                unread = names - {node.input[0] for node in layers}
                others = [self._observed[name] for name in sorted(unread) if name in self._observed]
                shared = channel_factors(list(map(self._reader, layers)), others)
            factors |= dict.fromkeys(names, shared)
        return factors

    def _reader(self, node: NodeProto) -> Reader:
        weights = self._weights(node)
        return Reader(self._observed[node.input[0]], weights.reshape(*weights.shape[:2], -1))

    def _has_weights(self, node: NodeProto) -> bool:
        """Return whether the node is a plain convolution or dense layer with constant float32 weights."""
        constants = self._source.constants
        if node.op_type not in ("Conv", "MatMul", "Gemm") or node.input[0] in constants:
            return False
        options = attributes_of(node)
        is_plain = not options.get("transA") and options.get("alpha", 1) == options.get("beta", 1) == 1
        is_constant = all(
            name in constants and constants[name].dtype == np.float32 for name in node.input[1:]
        )
        return is_plain and is_constant and (node.op_type == "Conv" or len(self._shapes[node.input[1]]) == 2)

    def _gains(self, node: NodeProto, is_last: bool) -> bool:
        """Return whether a layer is worth running in int8."""
        n_weights = self._source.constants[node.input[1]].size
        if node.op_type == "Conv":
            return not is_last  # its result would be rounded, and rounded scores tie
        return n_weights >= (MIN_LAST_WEIGHTS if is_last else MIN_DENSE_WEIGHTS)

    def _joins_feature_maps(self, node: NodeProto, convolutions: list[NodeProto]) -> bool:
        """Return whether the node adds or concatenates tensors with the size of a convolution's output."""
        if node.op_type not in JOINS or any(name in self._source.constants for name in node.input):
            return False
        sizes = {self._shapes[convolution.output[0]][2:] for convolution in convolutions}
        return all(self._shapes.get(name, ())[2:] in sizes for name in node.input)

    def _result(self, node: NodeProto) -> str:
        """Return the node's output, or that of a ReLU after it. A grid from 0 does that ReLU's job."""
        name = node.output[0]
        if len(self._readers[name]) != 1 or name == self._source.output:
            return name
        (reader,) = self._readers[name]
        bounds = [self._source.constants.get(bound) for bound in reader.input[1:]]
        is_relu6 = reader.op_type == "Clip" and len(bounds) == 2 and bounds[0] == 0 and bounds[1] is not None
        return reader.output[0] if is_relu6 or reader.op_type == "Relu" else name

    def graph(self, runtime: str = ONNXRUNTIME, layers: Collection[str] | None = None) -> OnnxGraph:
        """Return the graph in the style of a runtime, with the layers that have these outputs in int8.

        By default those are all the `layers`, and large embedding tables are then stored in int8 too.
        """
        self._chosen = {node.output[0] for node in self.layers} if layers is None else layers
        self._for_openvino = runtime == OPENVINO
        self._op = self._source.emptied()
        self._rounded: dict[str, Rounded] = {}  # by the name of the float value in the source
        self._dense_inputs: dict[str, tuple[str, str, np.ndarray]] = {}
        for node in self._source.nodes:
            if node.output[0] in self._rounded:  # a ReLU that the node before it has absorbed
                continue
            if node.output[0] in self._chosen:
                (self._layer if node.op_type == "Conv" or self._for_openvino else self._dynamic_dense)(node)
            elif not (
                self._join(node) or self._selection(node) or (layers is None and self._embedding(node))
            ):
                self._op.nodes.append(node)
        return self._op

    def _scaled(self, value: str, factors: np.ndarray, like: str, output: str | None = None) -> str:
        """Multiply each channel by its factor. The value has the axes of the one named `like`."""
        n_later_axes = len(self._shapes[like]) - 2 if self._axes.get(like, 1) == 1 else 0
        return self._op("Mul", value, factors.reshape(-1, *[1] * n_later_axes), output=output)

    def _quantised(self, divided: str, grid: Grid) -> Rounded:
        levels = self._op("QuantizeLinear", divided, *grid)
        return Rounded(levels, self._op("DequantizeLinear", levels, *grid), grid)

    def _define(self, name: str, levels: str, grid: Grid) -> None:
        """Let these levels stand for a value of the source. Float operators read it under its old name."""
        factors = self._factors[name]
        is_equalised = (factors != 1).any()
        divided = self._op("DequantizeLinear", levels, *grid, output=None if is_equalised else name)
        if is_equalised:
            self._scaled(divided, factors, name, output=name)
        self._rounded[name] = Rounded(levels, divided, grid)

    def _write(self, name: str, divided: str) -> None:
        """Round the result of a layer or a join, whose channels are already divided by their factors."""
        self._define(name, self._op("QuantizeLinear", divided, *self._grids[name]), self._grids[name])

    def _read(self, name: str) -> Rounded:
        """Return a layer's input in int8, and round it first if it is not."""
        if name not in self._rounded:
            factors = self._factors[name]
            divided = self._scaled(name, 1 / factors, name) if (factors != 1).any() else name
            self._rounded[name] = self._quantised(divided, self._grids[name])
        return self._rounded[name]

    def _levels(self, node: NodeProto, factors: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Round the weights of a layer whose input was divided by `[channels]` factors.

        Returns:
            The levels, their `[outputs]` scales, and the exact weights for the divided input.
        """
        weights = self._weights(node)
        covariance = self._covariances[node.output[0]]

        def by_output(values: np.ndarray) -> np.ndarray:
            rows = np.repeat(values.reshape(covariance.groups, -1), len(weights) // covariance.groups, 0)
            return rows.reshape(*weights.shape[:2], *[1] * (weights.ndim - 2))

        weights = weights * by_output(factors)
        key = node.output[0], factors.tobytes()
        if key not in self._rounded_weights:
            self._rounded_weights[key] = rounded_weights(weights, covariance, factors)
        return *self._rounded_weights[key], weights

    def _layer(self, node: NodeProto) -> None:
        """Write a convolution or a dense layer that reads a fixed grid."""
        op = self._op
        name, _, *bias_name = node.input
        is_convolution = node.op_type == "Conv"
        options = attributes_of(node)
        groups = options.get("group", 1)
        observed = self._observed[name]
        biases = op.constants[bias_name[0]] if bias_name else np.float32(0)
        is_plain = is_convolution and groups == 1 and options.get("auto_pad", b"NOTSET") == b"NOTSET"
        if name not in self._rounded and is_plain and len(observed.mean) <= MAX_SEPARATE_CHANNELS:
            low, factors = observed.channel_grids()
            x = self._quantised_by_channel(name, low, factors, options.pop("pads", None))
        else:
            low, factors = np.zeros_like(observed.mean), self._factors[name] * np.ones_like(observed.mean)
            x = self._read(name)

        # The input is (x - low) / factors. The biases undo that, and the mean error of the rounded weights.
        levels, scales, weights = self._levels(node, factors)

        def product(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
            by_group = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1).sum(3)
            return (by_group * values.reshape(groups, 1, -1)).sum(2).ravel()

        biases = biases + product(weights, observed.mean / factors)
        biases = biases - scales * product(levels, (observed.mean - low) / factors)

        result = self._result(node)
        rounds = is_convolution and (not self._for_openvino or self._is_read_in_int8(result))
        if rounds:
            scales, biases = scales / self._factors[result], biases / self._factors[result]
        zeros = np.zeros(len(scales), np.int8)
        if not is_convolution:
            weight = op("DequantizeLinear", np.ascontiguousarray(levels.T), scales, zeros, axis=1)
            op("Add", op("MatMul", x.divided, weight), biases, output=node.output[0])
            return
        bias_scales = scales * x.grid.scale
        bias_levels = np.round(biases / bias_scales.astype(np.float64)).clip(-(2**30), 2**30).astype(np.int32)
        weight = op("DequantizeLinear", levels, scales, zeros, axis=0)
        bias = op("DequantizeLinear", bias_levels, bias_scales, zeros.astype(np.int32), axis=0)
        output = op("Conv", x.divided, weight, bias, output=None if rounds else node.output[0], **options)
        if rounds and self._for_openvino and self._is_only_added(node.output[0]):
            self._scaled(output, self._factors[result], result, output=result)
            self._rounded[result] = Rounded("", output, self._grids[result])
        elif rounds:
            self._write(result, output)

    def _is_only_added(self, name: str) -> bool:
        return [node.op_type for node in self._readers[name]] == ["Add"]

    def _is_read_in_int8(self, name: str) -> bool:
        return any(
            node.output[0] in self._chosen or node.op_type in (*JOINS, *SELECTIONS)
            for node in self._readers[name]
        )

    def _quantised_by_channel(
        self, x: str, low: np.ndarray, step: np.ndarray, pads: list[int] | None
    ) -> Rounded:
        """Give each channel its own grid. Zero then has a different level in each, so pad first."""
        op = self._op
        shape = (-1, *[1] * (len(self._shapes[x]) - 2))
        if pads and any(pads):
            x = op("Pad", x, np.insert(np.reshape(pads, (2, -1)), [0, 0], 0, axis=1).ravel())
        in_levels = op("Mul", op("Sub", x, low.reshape(shape)), 1 / step.reshape(shape))
        return self._quantised(in_levels, Grid.between(0, 255))

    def _join(self, node: NodeProto) -> bool:
        """Keep a sum or a concatenation of int8 values in int8. Return whether the node was such a one."""
        if node.op_type not in JOINS or not all(name in self._rounded for name in node.input):
            return False
        name = self._result(node)
        if name not in self._grids or node not in self._joins:
            return False
        if self._for_openvino and not self._is_read_in_int8(name):
            return False
        inputs = list(node.input)
        if node.op_type == "Add":  # the order affects rounding, and the VNNI kernel has the convolution first
            read_once = {
                result for result in map(self._result, self.layers) if len(self._readers[result]) == 1
            }
            inputs.sort(key=lambda value: value not in read_once)
        inputs = [self._rounded[value].divided for value in inputs]
        self._write(name, self._op(node.op_type, *inputs, **attributes_of(node)))
        return True

    def _selection(self, node: NodeProto) -> bool:
        """Run one of the `SELECTIONS` on the levels of its input. Return whether that was possible."""
        if node.op_type not in SELECTIONS or node.input[0] not in self._rounded or len(node.output) > 1:
            return False
        op = self._op
        levels, _, grid = self._rounded[node.input[0]]
        arguments = list(node.input[1:])
        if node.op_type == "Pad":
            if arguments[1:2] and arguments[1] and op.constants.get(arguments[1]) != 0:
                return False  # it pads with something other than zero
            arguments[1:2] = [op.constant(grid.zero)]
        if node.op_type == "Slice" and (strides := self._strides(node)):
            result = op("MaxPool", levels, kernel_shape=[1] * len(strides), strides=strides)
        else:
            result = op(node.op_type, levels, *arguments, **attributes_of(node))
        self._define(node.output[0], result, grid)
        return True

    def _strides(self, node: NodeProto) -> list[int] | None:
        """If a slice only takes every n-th pixel, return those n. A pool of one pixel is much faster."""
        arguments = [self._source.constants.get(name) for name in node.input[1:]]
        if len(arguments) < 4 or any(argument is None for argument in arguments):
            return None
        starts, ends, axes, steps = np.array(arguments)
        shape = np.array(self._shapes[node.input[0]])
        strides = np.ones(len(shape), int)
        strides[axes] = steps
        covers_all = not starts.any() and (ends >= (shape[axes] if self._fixed else 2**31 - 1)).all()
        is_spatial = (axes % len(shape) > 1).all()
        return strides[2:].tolist() if covers_all and is_spatial and (steps > 0).all() else None

    def _dynamic_dense(self, node: NodeProto) -> None:
        """Write a dense layer that rounds each input vector by its own range."""
        op = self._op
        x, _, *bias = node.input
        if x not in self._dense_inputs:  # the query, key and value layers share theirs
            self._dense_inputs[x] = self._dense_input(x)
        input_levels, input_scale, smoothing = self._dense_inputs[x]
        levels, scales, _ = self._levels(node, smoothing)
        sums = op("MatMulInteger", input_levels, np.ascontiguousarray(levels.T), np.uint8(128), np.int8(0))
        scaled = op("Mul", op("Cast", sums, to=TensorProto.FLOAT), scales)
        result = op("Mul", scaled, input_scale, output=None if bias else node.output[0])
        if bias:
            op("Add", result, bias[0], output=node.output[0])

    def _dense_input(self, x: str) -> tuple[str, str, np.ndarray]:
        """Quantise each vector by its own range. Return its levels, its scale, and the weights' factors.

        Transformers have a few huge channels. As in SmoothQuant, half of their excess moves into the weights.
        """
        op = self._op
        size = self._observed[x].size
        smoothing = np.sqrt(np.maximum(size / max(np.median(size), 1e-6 * size.max(), 1e-30), 1))
        smooth = op("Mul", x, 1 / smoothing)
        scale = op("Mul", op("ReduceMax", op("Abs", smooth), np.array([-1])), np.float32(1 / 127))
        scale = op("Add", scale, np.float32(1e-30))
        return op("QuantizeLinear", op("Div", smooth, scale), np.float32(1), np.uint8(128)), scale, smoothing

    def _embedding(self, node: NodeProto) -> bool:
        """Store a large embedding table in int8, which saves only memory. Return whether the node was one."""
        table = self._source.constants.get(node.input[0]) if node.op_type == "Gather" else None
        if table is None or table.dtype != np.float32 or table.ndim != 2 or attributes_of(node).get("axis"):
            return False
        if table.size < MIN_EMBEDDING_WEIGHTS:
            return False
        op = self._op
        levels, scales = rounded_table(table)
        rows = op("Cast", op("Gather", levels, node.input[1]), to=TensorProto.FLOAT)
        op("Mul", rows, op("Gather", scales[:, None], node.input[1]), output=node.output[0])
        return True


def _with_relu_before_pooling(source: OnnxGraph, shapes: Shapes) -> tuple[OnnxGraph, Shapes]:
    """Swap each max pool with a ReLU after it. The result is the same, and a convolution absorbs the ReLU."""
    graph = source.emptied()
    readers = source.readers()
    shapes = dict(shapes)
    swapped = set()
    for node in source.nodes:
        after = readers[node.output[0]]
        if node.op_type == "MaxPool" and len(node.output) == 1 and [n.op_type for n in after] == ["Relu"]:
            rectified = graph("Relu", node.input[0])
            shapes[rectified] = shapes[node.input[0]]
            swapped.add(graph("MaxPool", rectified, output=after[0].output[0], **attributes_of(node)))
        elif node.output[0] not in swapped:
            graph.nodes.append(node)
    return graph, shapes
