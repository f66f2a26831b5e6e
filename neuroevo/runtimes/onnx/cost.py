"""The MACs of an ONNX graph, and a model of onnxruntime's time for it on one core with 512-bit vectors."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from onnx import NodeProto, ValueInfoProto

from neuroevo.kernels.layers import BLOCK, blocks_of
from neuroevo.runtimes.cost import NS
from neuroevo.runtimes.onnx.graph import OnnxGraph, Shapes
from neuroevo.runtimes.onnx.model import OnnxModel

PRODUCTS = ("Conv", "Gemm", "MatMul", "MatMulInteger")
FREE = ("DequantizeLinear", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Shape", "Identity")
CALL, NODE = 9000 * NS, 500 * NS  # for each call, with the routing around it
FLOAT_MAC, FLOAT_WEIGHT, FLOAT_VALUE = 0.0087 * NS, 0.15 * NS, 0.12 * NS  # a weight is read once in a call
INT8_MAC, INT8_WEIGHT, INT8_VALUE = 0.0021 * NS, 0.035 * NS, 0.02 * NS
CACHED_WEIGHTS = 0.25  # their share of that time, where a layer's fit in the cache
SUM_MACS, GROUPED_MAC = 24, 0.025 * NS  # finishing an 8-bit sum takes as long as so many MACs
FLOAT_UNFOLDED, INT8_UNFOLDED = 0.5 * NS, 0.9 * NS  # a 3-D convolution first copies out every window's values
CONVERTED = 0.3 * NS  # a value, between 8 bits and float32
NARROW = {16: 2.4, 32: 1.3, 64: 1.0}  # the time of an 8-bit MAC in onnxruntime, by its outputs
LOOP = 100_000 * NS  # for each row; the exporter's loops start a few operators for each value
RECURRENT = ("LSTM", "GRU", "RNN")


def work_of(graph: OnnxGraph, shapes: Shapes, rows: int) -> dict[str, np.ndarray]:
    """For each node by its output: MACs and seconds for a row, and seconds for a call.

    `shapes` are those of a batch of so many `rows`.
    """
    nodes, work = graph.needed_for(shapes), {}
    restored = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    levels = {node.input[0] for node in nodes if node.output[0] in restored}
    for node in nodes:
        name = node.output[0]
        values = math.prod(shapes.get(name, ())) / rows
        if node.op_type in PRODUCTS:
            work[name] = _of_product(node, shapes, values, node.input[1] in restored, graph)
        elif node.op_type in RECURRENT:
            weights = sum(math.prod(shapes[one]) for one in node.input[1:3])
            macs = weights * math.prod(shapes[node.input[0]][:2]) / rows
            work[name] = np.array([macs, 2 * FLOAT_MAC * macs, NODE])
        elif node.op_type in ("Loop", "Scan"):
            work[name] = np.array([0, LOOP, NODE])
        elif node.op_type in FREE:
            work[name] = np.zeros(3)
        else:
            if node.op_type.startswith("Reduce") or node.op_type.endswith("Pool"):
                values = math.prod(shapes[node.input[0]]) / rows
            small = name in levels or (node.input[:1] and node.input[0] in levels | restored)
            work[name] = np.array([0, values * (INT8_VALUE if small else FLOAT_VALUE), NODE])
    for name, seconds in _interruptions(nodes, shapes, restored, work).items():
        work[name] = work[name] + [0, seconds / rows, 0]
    return work


def _interruptions(
    nodes: list[NodeProto], shapes: Shapes, restored: set[str], work: Mapping[str, np.ndarray]
) -> dict[str, float]:
    """The further seconds of a batch, by node, where float operators stand between 8-bit convolutions.

    Values are then converted to and fro, and onnxruntime runs the convolutions, the narrow ones slowly.
    """
    fused = [
        node
        for node in nodes
        if node.op_type in ("Conv", "Add", "Concat") and restored.issuperset(node.input)
    ]
    results, convolutions = (
        {node.output[0] for node in fused},
        [one for one in fused if one.op_type == "Conv"],
    )
    entries = [node for node in nodes if node.op_type == "QuantizeLinear" and node.input[0] not in results]
    grouped = any(shapes[node.input[1]][1] < shapes[node.input[0]][1] for node in convolutions)
    joins = any(node.op_type == "Concat" for node in fused)
    if not convolutions or not (len(entries) > 1 or grouped or joins):
        return {}
    floats = [node for node in nodes if node.output[0] not in results and not restored.isdisjoint(node.input)]
    more = {
        node.output[0]: CONVERTED * math.prod(shapes.get(node.input[0], ())) for node in (*entries, *floats)
    }
    for node in convolutions:
        slower = np.interp(shapes[node.input[1]][0], list(NARROW), list(NARROW.values()))
        more[node.output[0]] = (slower - 1) * work[node.output[0]][1] * shapes[node.output[0]][0]
    return more


def _of_product(node: NodeProto, shapes: Shapes, values: float, int8: bool, graph: OnnxGraph) -> np.ndarray:
    first, second = (shapes[name] for name in node.input[:2])
    if node.op_type == "Conv":
        macs = values * math.prod(second[1:])
        seconds = FLOAT_MAC * macs
        if second[1] < first[1]:
            seconds = GROUPED_MAC * macs * (1 if int8 else 2)
        elif int8:
            outputs, inputs = (size if size < 4 else BLOCK * blocks_of(size) for size in second[:2])
            seconds = INT8_MAC * values / second[0] * outputs * (inputs * math.prod(second[2:]) + SUM_MACS)
        if len(second) > 4:
            seconds += (INT8_UNFOLDED if int8 else FLOAT_UNFOLDED) * macs / second[0] * first[1] / second[1]
        return np.array([macs, seconds, 4 * NODE])
    macs, weights = values * first[-1], math.prod(second) * (node.input[1] in graph.constants)
    mac, weight = (INT8_MAC, INT8_WEIGHT) if node.op_type == "MatMulInteger" else (FLOAT_MAC, FLOAT_WEIGHT)
    weight *= CACHED_WEIGHTS if weights < 2**18 else 1
    return np.array([macs, mac * macs * (1 if weights else 3), 2 * NODE + weight * weights])


def stage_model(
    graph: OnnxGraph,
    work: Mapping[str, np.ndarray],
    outputs: Sequence[str],
    given: Mapping[str, ValueInfoProto] | None = None,
) -> OnnxModel:
    nodes = graph.needed_for(outputs, given or ())
    macs, row, call = sum((work[node.output[0]] for node in nodes), np.zeros(3)).tolist()
    return OnnxModel(graph.model(outputs, given), max(round(macs), 1), True, (row, CALL + call))
