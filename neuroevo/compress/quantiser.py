"""An ONNX graph in 8-bit integers, in the patterns that onnxruntime fuses.

Convolutions read and write fixed ranges, so a whole trunk stays in 8 bits. A dense layer scales each vector
by its own largest value. Neither lets a row's scores depend on the other rows of its batch.
"""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto

from neuroevo.compress.statistics import Grid, observe
from neuroevo.compress.weights import rounded_weights
from neuroevo.core.batches import Batch
from neuroevo.runtimes.onnx.graph import OnnxGraph, Shapes, attributes_of

LEAST_WEIGHTS = 4096  # a smaller dense layer, or table, gains nothing
FEW_CHANNELS = 12  # up to so many, each channel of a convolution's float input has a range of its own
MOVERS = ("MaxPool", "Slice", "Pad")


def _relus_first(source: OnnxGraph, shapes: Shapes) -> tuple[OnnxGraph, Shapes]:
    """A ReLU and a max pool may change places, and straight after a convolution a ReLU costs nothing."""
    graph, readers, shapes, moved = source.emptied(), source.readers(), dict(shapes), set[str]()
    for node in source.nodes:
        after = readers[node.output[0]]
        if node.op_type == "MaxPool" and len(node.output) == 1 and [one.op_type for one in after] == ["Relu"]:
            shapes[positive := graph("Relu", node.input[0])] = shapes[node.input[0]]
            moved.add(graph("MaxPool", positive, output=after[0].output[0], **attributes_of(node)))
        elif node.output[0] not in moved:
            graph.nodes.append(node)
    return graph, shapes


class Quantiser:
    """`shapes` are those of one batch. Unless `fixed`, other batches may differ beyond their first axis."""

    def __init__(self, source: OnnxGraph, shapes: Shapes, batches: Iterable[Batch], fixed: bool) -> None:
        self.source, self.shapes = source, shapes = _relus_first(source, shapes)
        self.fixed, self._readers = fixed, source.readers()
        products = [node for node in source.nodes if self._has_weights(node)]
        # Rounded scores would tie, and blur the margins.
        self.layers = [node for node in products[:-1] if node.op_type == "Conv" or self._is_large(node)]
        sums = [node for node in source.nodes if node.op_type in ("Add", "Concat") and self._is_map(node)]
        axes = {}
        for node in self.layers:
            axes[node.input[0]] = 1 if node.op_type == "Conv" else -1
        convolutions = [node for node in self.layers if node.op_type == "Conv"]
        axes |= {self._result(node): 1 for node in (*convolutions, *sums * bool(convolutions))}
        self.observed = observe(source, axes, batches)
        self._grids = {name: one.grid() for name, one in self.observed.items() if axes[name] == 1}

    def _has_weights(self, node: NodeProto) -> bool:
        if node.op_type not in ("Conv", "MatMul", "Gemm") or node.input[0] in self.source.constants:
            return False
        weights, options = [self.source.constants.get(name) for name in node.input[1:]], attributes_of(node)
        plain = not options.get("transA") and options.get("alpha", 1) == options.get("beta", 1) == 1
        known = all(one is not None and one.dtype == np.float32 for one in weights)
        return plain and known and (node.op_type == "Conv" or len(self.shapes[node.input[1]]) == 2)

    def _is_large(self, node: NodeProto) -> bool:
        return self.source.constants[node.input[1]].size >= LEAST_WEIGHTS

    def _is_map(self, node: NodeProto) -> bool:
        """Whether it joins tensors that are laid out like a convolution's."""
        shapes = [self.shapes.get(name, ()) for name in node.input if name not in self.source.constants]
        maps = {self.shapes[one.output[0]][2:] for one in self.layers if one.op_type == "Conv"}
        return len(shapes) == len(node.input) and all(shape[2:] in maps for shape in shapes)

    def _result(self, node: NodeProto) -> str:
        """Its output, after any ReLU that an 8-bit range from 0 makes needless."""
        name, readers = node.output[0], self._readers[node.output[0]]
        if len(readers) != 1 or name == self.source.output:
            return name
        bounds = [self.source.constants.get(one) for one in readers[0].input[1:]]
        relu6 = readers[0].op_type == "Clip" and len(bounds) == 2 and bounds[0] == 0 and bounds[1] is not None
        return readers[0].output[0] if relu6 or readers[0].op_type == "Relu" else name

    def graph(self, layers: Collection[str] | None = None) -> OnnxGraph:
        """With the `layers` of these outputs in 8 bits; by default, all."""
        chosen = {node.output[0] for node in self.layers} if layers is None else layers
        self._op, self._levels, self._vectors = self.source.emptied(), dict[str, Any](), dict[str, Any]()
        for node in self.source.nodes:
            if node.output[0] in self._levels:  # a ReLU that was taken in
                continue
            if node.output[0] in chosen:
                (self._convolution if node.op_type == "Conv" else self._dense)(node)
            elif not (self._sum(node) or self._moved(node) or (layers is None and self._table(node))):
                self._op.nodes.append(node)
        return self._op

    def _keep(self, levels: str, grid: Grid, name: str | None = None) -> str:
        name = self._op("DequantizeLinear", levels, *grid, output=name)
        self._levels[name] = levels, grid
        return name

    def _rounded(self, value: str, name: str) -> str:
        return self._op("QuantizeLinear", value, *self._grids[name])

    def _convolution(self, node: NodeProto) -> None:
        op, (x, weight, *bias), options = self._op, node.input, attributes_of(node)
        floats, mean = op.constants[weight], self.observed[x].mean
        biases, groups = op.constants[bias[0]] if bias else np.float32(0), options.get("group", 1)
        plain = groups == 1 and options.get("auto_pad", b"NOTSET") == b"NOTSET"
        if x not in self._levels and plain and len(mean) <= FEW_CHANNELS:
            low, step = self.observed[x].steps()
            x, mean = self._by_channel(x, low, step, options.pop("pads", None)), (mean - low) / step
            by_channel = floats.reshape(*floats.shape[:2], -1)
            biases, floats = (
                biases + by_channel.sum(2) @ low,
                (by_channel * step[:, None]).reshape(floats.shape),
            )
        elif x not in self._levels:
            x = self._keep(self._rounded(x, x), self._grids[x])
        levels, scales = rounded_weights(floats)
        # What rounding adds to each output on average is taken from its bias.
        lost = (floats - levels * scales.reshape(-1, *[1] * (floats.ndim - 1))).reshape(*floats.shape[:2], -1)
        means = np.repeat(mean.reshape(groups, -1), len(floats) // groups, 0)
        biases = biases + (lost.sum(2) * means).sum(1)

        steps = scales * self._levels[x][1].scale
        whole = np.clip(np.round(biases / steps.astype(np.float64)), -(2**30), 2**30).astype(np.int32)
        weight, offset = (
            op("DequantizeLinear", values, scale, np.zeros(len(scale), values.dtype), axis=0)
            for values, scale in ((levels, scales), (whole, steps))
        )
        result = self._rounded(op("Conv", x, weight, offset, **options), name := self._result(node))
        self._keep(result, self._grids[name], name)

    def _by_channel(self, x: str, low: np.ndarray, step: np.ndarray, pads: list[int] | None) -> str:
        """Zero then has another level in each channel, so the padding must come first."""
        op, shape, grid = self._op, (-1, *[1] * (len(self.shapes[x]) - 2)), Grid.between(0, 255)
        if pads and any(pads):
            x = op("Pad", x, np.insert(np.reshape(pads, (2, -1)), [0, 0], 0, axis=1).ravel())
        levels = op("Mul", op("Sub", x, low.reshape(shape)), 1 / step.reshape(shape))
        return self._keep(op("QuantizeLinear", levels, *grid), grid)

    def _sum(self, node: NodeProto) -> bool:
        joins = node.op_type in ("Add", "Concat") and all(name in self._levels for name in node.input)
        if joins := joins and (name := self._result(node)) in self._grids:
            inputs = list(node.input)
            if node.op_type == "Add":  # the order decides ties, and our kernel takes the convolution first
                fresh = {
                    self._result(one) for one in self.layers if len(self._readers[self._result(one)]) == 1
                }
                inputs.sort(key=lambda one: one not in fresh)
            total = self._op(node.op_type, *inputs, **attributes_of(node))
            self._keep(self._rounded(total, name), self._grids[name], name)
        return joins

    def _moved(self, node: NodeProto) -> bool:
        """An operator that only picks values works on their levels."""
        if node.op_type not in MOVERS or node.input[0] not in self._levels or len(node.output) > 1:
            return False
        op, (levels, grid), rest = self._op, self._levels[node.input[0]], list(node.input[1:])
        operator, options = node.op_type, attributes_of(node)
        if operator == "Pad":
            if rest[1:2] and rest[1] and op.constants.get(rest[1]) != 0:
                return False
            rest[1:2] = [op.constant(grid.zero)]
        elif operator == "Slice" and (strides := self._strides(node)):
            operator, rest, options = "MaxPool", [], {"kernel_shape": [1] * len(strides), "strides": strides}
        self._keep(op(operator, levels, *rest, **options), grid, node.output[0])
        return True

    def _strides(self, node: NodeProto) -> list[int] | None:
        """Of a slice that takes every so many pixels, which a pool of one pixel does much faster."""
        given = [self.source.constants.get(name) for name in node.input[1:]]
        if len(given) < 4 or any(one is None for one in given):
            return None
        (starts, ends, axes, steps), shape = np.array(given), self.shapes[node.input[0]]
        strides = np.ones(len(shape), int)
        strides[axes] = steps
        whole = not starts.any() and (ends >= (np.array(shape)[axes] if self.fixed else 2**31 - 1)).all()
        return strides[2:].tolist() if whole and (axes % len(shape) > 1).all() and (steps > 0).all() else None

    def _dense(self, node: NodeProto) -> None:
        op, (x, weight, *bias) = self._op, node.input
        if x not in self._vectors:
            # Transformers have a few huge channels. Half of their excess is moved into the weights.
            size = np.maximum(self.observed[x].high, -self.observed[x].low)
            excess = np.sqrt(np.maximum(size / max(np.median(size), 1e-6 * size.max(), 1e-30), 1))
            even = op("Mul", x, 1 / excess)
            step = op("Mul", op("ReduceMax", op("Abs", even), np.array([-1])), np.float32(1 / 127))
            step = op("Add", step, np.float32(1e-30))
            levels = op("QuantizeLinear", op("Div", even, step), np.float32(1), np.uint8(128))
            self._vectors[x] = levels, step, excess
        levels, step, excess = self._vectors[x]
        floats = op.constants[weight] if attributes_of(node).get("transB") else op.constants[weight].T
        whole, scales = rounded_weights(floats * excess)
        sums = op("MatMulInteger", levels, np.ascontiguousarray(whole.T), np.uint8(128), np.int8(0))
        scaled = op("Mul", op("Cast", sums, to=TensorProto.FLOAT), scales)
        result = op("Mul", scaled, step, output=None if bias else node.output[0])
        if bias:
            op("Add", result, bias[0], output=node.output[0])

    def _table(self, node: NodeProto) -> bool:
        """An embedding is no faster in 8 bits, but takes a quarter of the room."""
        table = self.source.constants.get(node.input[0]) if node.op_type == "Gather" else None
        if table is None or table.dtype != np.float32 or table.ndim != 2 or attributes_of(node).get("axis"):
            return False
        if table.size < 256 * LEAST_WEIGHTS:
            return False
        op, (levels, scales) = self._op, rounded_weights(table)
        rows = op("Cast", op("Gather", levels, node.input[1]), to=TensorProto.FLOAT)
        op("Mul", rows, op("Gather", scales[:, None], node.input[1]), output=node.output[0])
        return True
