"""Rewriting an ONNX graph in int8, in the patterns that onnxruntime fuses into integer kernels.

Convolutions read and write fixed grids, so a whole sequence of them stays in int8. A dense layer scales each
input vector by its own largest value. Neither lets a row's scores depend on the other rows of its batch.
"""

from collections.abc import Collection, Iterable

import numpy as np
from onnx import NodeProto, TensorProto

from neuroevo.compress.calibration import Grid, observe, rounded_weights
from neuroevo.core.batches import Batch
from neuroevo.runtimes.onnx.graph import OnnxGraph, Shapes, attributes_of

MIN_DENSE_WEIGHTS = 4096  # a smaller dense layer gains nothing
MIN_EMBEDDING_WEIGHTS = 2**20
MAX_SEPARATE_CHANNELS = 12  # up to so many, each channel of a convolution's float input gets its own grid
JOINS = ("Add", "Concat")
SELECTIONS = ("MaxPool", "Slice", "Pad")  # these only pick or place values, so they can work on levels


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
        # The last layer stays in float32, because rounded scores would tie and blur the margins.
        self.layers = [node for node in products[:-1] if node.op_type == "Conv" or self._is_large(node)]
        convolutions = [node for node in self.layers if node.op_type == "Conv"]
        joins = [node for node in self._source.nodes if self._joins_feature_maps(node, convolutions)]
        channel_axes = {node.input[0]: 1 if node.op_type == "Conv" else -1 for node in self.layers}
        channel_axes |= {self._result(node): 1 for node in (*convolutions, *joins)}
        self._observed = observe(self._source, channel_axes, batches)
        self._grids = {name: self._observed[name].grid() for name, axis in channel_axes.items() if axis == 1}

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

    def _is_large(self, node: NodeProto) -> bool:
        return self._source.constants[node.input[1]].size >= MIN_DENSE_WEIGHTS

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

    def graph(self, layers: Collection[str] | None = None) -> OnnxGraph:
        """Return the graph with the layers that have these outputs in int8.

        By default those are all the `layers`, and large embedding tables are then stored in int8 too.
        """
        chosen = {node.output[0] for node in self.layers} if layers is None else layers
        self._op = self._source.emptied()
        self._levels: dict[str, tuple[str, Grid]] = {}  # for each value that is in int8: its levels and grid
        self._dense_inputs: dict[str, tuple[str, str, np.ndarray]] = {}
        for node in self._source.nodes:
            if node.output[0] in self._levels:  # a ReLU that the node before it has absorbed
                continue
            if node.output[0] in chosen:
                (self._convolution if node.op_type == "Conv" else self._dense)(node)
            elif not (
                self._join(node) or self._selection(node) or (layers is None and self._embedding(node))
            ):
                self._op.nodes.append(node)
        return self._op

    def _quantised(self, value: str, grid: Grid, name: str | None = None) -> str:
        """Round a float value to the grid, and return the name of the rounded float value."""
        return self._dequantised(self._op("QuantizeLinear", value, *grid), grid, name)

    def _dequantised(self, levels: str, grid: Grid, name: str | None = None) -> str:
        name = self._op("DequantizeLinear", levels, *grid, output=name)
        self._levels[name] = (levels, grid)
        return name

    def _convolution(self, node: NodeProto) -> None:
        op = self._op
        x, weight_name, *bias_name = node.input
        options = attributes_of(node)
        groups = options.get("group", 1)
        weights = op.constants[weight_name]
        biases = op.constants[bias_name[0]] if bias_name else np.float32(0)
        mean = self._observed[x].mean
        is_plain = groups == 1 and options.get("auto_pad", b"NOTSET") == b"NOTSET"
        if x not in self._levels and is_plain and len(mean) <= MAX_SEPARATE_CHANNELS:
            # The input becomes (x - low) / step. Undo that in the weights and the biases.
            low, step = self._observed[x].channel_grids()
            x = self._quantised_by_channel(x, low, step, options.pop("pads", None))
            mean = (mean - low) / step
            by_channel = weights.reshape(*weights.shape[:2], -1)
            biases = biases + by_channel.sum(2) @ low
            weights = (by_channel * step[:, None]).reshape(weights.shape)
        elif x not in self._levels:
            x = self._quantised(x, self._grids[x])

        levels, scales = rounded_weights(weights)
        # Bias correction: add back what the rounding of the weights takes from each output on average.
        lost = weights - levels * scales.reshape(-1, *[1] * (weights.ndim - 1))
        input_means = np.repeat(mean.reshape(groups, -1), len(weights) // groups, 0)
        biases = biases + (lost.reshape(*weights.shape[:2], -1).sum(2) * input_means).sum(1)
        bias_scales = scales * self._levels[x][1].scale
        bias_levels = np.round(biases / bias_scales.astype(np.float64)).clip(-(2**30), 2**30).astype(np.int32)

        weight = op("DequantizeLinear", levels, scales, np.zeros(len(scales), np.int8), axis=0)
        bias = op("DequantizeLinear", bias_levels, bias_scales, np.zeros(len(scales), np.int32), axis=0)
        name = self._result(node)
        self._quantised(op("Conv", x, weight, bias, **options), self._grids[name], name)

    def _quantised_by_channel(self, x: str, low: np.ndarray, step: np.ndarray, pads: list[int] | None) -> str:
        """Give each channel its own grid. Zero then has a different level in each, so pad first."""
        op = self._op
        shape = (-1, *[1] * (len(self._shapes[x]) - 2))
        if pads and any(pads):
            x = op("Pad", x, np.insert(np.reshape(pads, (2, -1)), [0, 0], 0, axis=1).ravel())
        in_levels = op("Mul", op("Sub", x, low.reshape(shape)), 1 / step.reshape(shape))
        return self._quantised(in_levels, Grid.between(0, 255))

    def _join(self, node: NodeProto) -> bool:
        """Keep a sum or a concatenation of int8 values in int8. Return whether the node was such a one."""
        if node.op_type not in JOINS or not all(name in self._levels for name in node.input):
            return False
        name = self._result(node)
        if name not in self._grids:
            return False
        inputs = list(node.input)
        if (
            node.op_type == "Add"
        ):  # the order affects rounding, and the VNNI kernel puts the convolution first
            read_once = {
                result for result in map(self._result, self.layers) if len(self._readers[result]) == 1
            }
            inputs.sort(key=lambda value: value not in read_once)
        self._quantised(self._op(node.op_type, *inputs, **attributes_of(node)), self._grids[name], name)
        return True

    def _selection(self, node: NodeProto) -> bool:
        """Run one of the `SELECTIONS` on the levels of its input. Return whether that was possible."""
        if node.op_type not in SELECTIONS or node.input[0] not in self._levels or len(node.output) > 1:
            return False
        op = self._op
        levels, grid = self._levels[node.input[0]]
        arguments = list(node.input[1:])
        if node.op_type == "Pad":
            if arguments[1:2] and arguments[1] and op.constants.get(arguments[1]) != 0:
                return False  # it pads with something other than zero
            arguments[1:2] = [op.constant(grid.zero)]
        if node.op_type == "Slice" and (strides := self._strides(node)):
            result = op("MaxPool", levels, kernel_shape=[1] * len(strides), strides=strides)
        else:
            result = op(node.op_type, levels, *arguments, **attributes_of(node))
        self._dequantised(result, grid, node.output[0])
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

    def _dense(self, node: NodeProto) -> None:
        op = self._op
        x, weight_name, *bias = node.input
        if x not in self._dense_inputs:  # the query, key and value layers share theirs
            self._dense_inputs[x] = self._dense_input(x)
        input_levels, input_scale, smoothing = self._dense_inputs[x]
        weights = (
            op.constants[weight_name] if attributes_of(node).get("transB") else op.constants[weight_name].T
        )
        levels, scales = rounded_weights(weights * smoothing)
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
        size = np.maximum(self._observed[x].high, -self._observed[x].low)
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
        levels, scales = rounded_weights(table)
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
