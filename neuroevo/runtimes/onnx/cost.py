"""The MACs of an ONNX graph, and an estimate of its latency in onnxruntime.

The constants describe one CPU core with 512-bit vectors.
"""

import math
from collections.abc import Mapping

import numpy as np
from onnx import NodeProto

from neuroevo.kernels.layers import BLOCK, blocks_of
from neuroevo.runtimes.cost import NS
from neuroevo.runtimes.onnx.graph import OnnxGraph, Shapes

# For each node, by the name of its first output: MACs per row, seconds per row, and seconds per call.
NodeWork = Mapping[str, np.ndarray]

PRODUCTS = ("Conv", "Gemm", "MatMul", "MatMulInteger")
RECURRENT = ("LSTM", "GRU", "RNN")
FREE = ("DequantizeLinear", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Shape", "Identity")

# Per call.
CALL = 9000 * NS  # including the routing around it
NODE = 500 * NS
FLOAT_WEIGHT = 0.15 * NS  # reading one weight of a dense layer
INT8_WEIGHT = 0.035 * NS
MAX_CACHED_WEIGHTS = 2**18
CACHED_WEIGHT_SHARE = 0.25  # of that time, if the layer's weights fit in the cache
# Per row.
FLOAT_MAC = 0.0087 * NS
INT8_MAC = 0.0021 * NS
GROUPED_MAC = 0.025 * NS  # in a grouped int8 convolution; float32 takes twice as long
FLOAT_VALUE = 0.12 * NS  # one value of an elementwise operator
INT8_VALUE = 0.02 * NS
FLOAT_UNFOLD = 0.5 * NS  # a 3-D convolution first copies out the values of every window
INT8_UNFOLD = 0.9 * NS
CONVERSION = 0.3 * NS  # of one value, between int8 and float32
LOOP = 100_000 * NS  # the exporter's loops start a few operators for each value
REQUANTISE_MACS = 24  # rounding an int8 convolution's output takes as long as so many MACs
NARROW_SLOWDOWN = {16: 2.4, 32: 1.3, 64: 1.0}  # of onnxruntime's int8 convolution, by its output channels


def work_of(graph: OnnxGraph, shapes: Shapes, rows: int) -> NodeWork:
    """Estimate the cost of each node. `shapes` are those of the graph's values for a batch of `rows` rows."""
    nodes = graph.needed_for(shapes)
    dequantised = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    quantised = {node.input[0] for node in nodes if node.output[0] in dequantised}
    work = {}
    for node in nodes:
        name = node.output[0]
        values = math.prod(shapes.get(name, ())) / rows
        if node.op_type == "Conv":
            work[name] = _of_convolution(node, shapes, values, node.input[1] in dequantised)
        elif node.op_type in PRODUCTS:
            work[name] = _of_matrix_product(node, shapes, values, node.input[1] in graph.constants)
        elif node.op_type in RECURRENT:
            weights = sum(math.prod(shapes[matrix]) for matrix in node.input[1:3])
            macs = weights * math.prod(shapes[node.input[0]][:2]) / rows
            work[name] = np.array([macs, 2 * FLOAT_MAC * macs, NODE])
        elif node.op_type in ("Loop", "Scan"):
            work[name] = np.array([0, LOOP, NODE])
        elif node.op_type in FREE:
            work[name] = np.zeros(3)
        else:
            if node.op_type.startswith("Reduce") or node.op_type.endswith("Pool"):
                values = math.prod(shapes[node.input[0]]) / rows
            is_int8 = name in quantised or (node.input[:1] and node.input[0] in quantised | dequantised)
            work[name] = np.array([0, values * (INT8_VALUE if is_int8 else FLOAT_VALUE), NODE])
    for name, seconds in _mixed_precision_seconds(nodes, shapes, dequantised, work).items():
        work[name] = work[name] + [0, seconds / rows, 0]
    return work


def _mixed_precision_seconds(
    nodes: list[NodeProto], shapes: Shapes, dequantised: set[str], work: NodeWork
) -> dict[str, float]:
    """Return the extra seconds per batch, by node, if the VNNI kernel cannot run the int8 convolutions.

    That is so where float operators, groups or concatenations lie between them. Values are then converted
    back and forth, and onnxruntime runs the convolutions itself, which is slow for narrow ones.
    """
    fusable = (node for node in nodes if node.op_type in ("Conv", "Add", "Concat"))
    fused = [node for node in fusable if dequantised.issuperset(node.input)]
    results = {node.output[0] for node in fused}
    convolutions = [node for node in fused if node.op_type == "Conv"]
    to_int8 = [node for node in nodes if node.op_type == "QuantizeLinear" and node.input[0] not in results]
    has_groups = any(shapes[node.input[1]][1] < shapes[node.input[0]][1] for node in convolutions)
    has_concat = any(node.op_type == "Concat" for node in fused)
    if not convolutions or not (len(to_int8) > 1 or has_groups or has_concat):
        return {}
    unfused = (node for node in nodes if node.output[0] not in results)
    to_float = [node for node in unfused if not dequantised.isdisjoint(node.input)]
    extra = {
        node.output[0]: CONVERSION * math.prod(shapes.get(node.input[0], ())) for node in to_int8 + to_float
    }
    for node in convolutions:
        slowdown = np.interp(shapes[node.input[1]][0], list(NARROW_SLOWDOWN), list(NARROW_SLOWDOWN.values()))
        extra[node.output[0]] = (slowdown - 1) * work[node.output[0]][1] * shapes[node.output[0]][0]
    return extra


def _of_convolution(node: NodeProto, shapes: Shapes, values: float, is_int8: bool) -> np.ndarray:
    """`values` is the size of the output for one row."""
    channels = shapes[node.input[0]][1]
    filters, group_channels, *kernel = shapes[node.input[1]]
    macs = values * (group_channels * math.prod(kernel))
    seconds = FLOAT_MAC * macs
    if group_channels < channels:
        seconds = GROUPED_MAC * macs * (1 if is_int8 else 2)
    elif is_int8:
        # The kernel rounds the channels up to whole blocks.
        outputs, inputs = (size if size < 4 else BLOCK * blocks_of(size) for size in (filters, channels))
        seconds = INT8_MAC * values / filters * outputs * (inputs * math.prod(kernel) + REQUANTISE_MACS)
    if len(kernel) > 2:
        seconds += (INT8_UNFOLD if is_int8 else FLOAT_UNFOLD) * macs / filters * channels / group_channels
    return np.array([macs, seconds, 4 * NODE])


def _of_matrix_product(node: NodeProto, shapes: Shapes, values: float, has_weights: bool) -> np.ndarray:
    """`values` is the size of the output for one row. A product without weights is slower."""
    macs = values * shapes[node.input[0]][-1]
    weights = math.prod(shapes[node.input[1]]) * has_weights
    is_int8 = node.op_type == "MatMulInteger"
    mac_seconds = INT8_MAC if is_int8 else FLOAT_MAC
    weight_seconds = INT8_WEIGHT if is_int8 else FLOAT_WEIGHT
    if weights < MAX_CACHED_WEIGHTS:
        weight_seconds *= CACHED_WEIGHT_SHARE
    return np.array([macs, mac_seconds * macs * (1 if weights else 3), 2 * NODE + weight_seconds * weights])
