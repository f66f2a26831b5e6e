"""Keeping int8 products exact on x86 processors without VNNI.

There the runtimes add the uint8 x int8 products of two neighbouring weights in 16 bits, which can saturate
and change the answers. The quantiser keeps its weights small enough. For other graphs, such as those of older
runs, onnxruntime is exact with uint8 weights. That is slower, so it is done only if a trial product is wrong.
"""

from collections.abc import Iterator

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

MAX_PAIR = 128  # 255 times the sum of two levels must fit in an int16
TRIAL_SIZE = 64
SIGNED_INPUTS = {
    "MatMulInteger": (1, 3),
    "DequantizeLinear": (0, 2),
}  # the positions of weights and zero point


def in_product_order(weights: np.ndarray, groups: int = 1) -> np.ndarray:
    """Return `[outputs, inputs, ...]` weights as `[outputs, runs, length]`, with their channels last.

    A kernel may pair any two neighbours in a run. That of a depthwise convolution pairs none.
    """
    flat = np.moveaxis(weights, 1, -1).reshape(len(weights), 1, -1)
    is_depthwise = 1 < groups == len(weights) and weights.shape[1] == 1
    return flat.transpose(0, 2, 1) if is_depthwise else flat


def can_saturate(graph: GraphProto) -> bool:
    """Return whether any layer of the graph has two neighbouring int8 weights whose products can saturate."""
    signed = {tensor.name: tensor for tensor in graph.initializer if tensor.data_type == TensorProto.INT8}
    levels_of = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    for node in graph.node:
        if node.op_type not in ("Conv", "Gemm", "MatMul", "MatMulInteger"):
            continue
        if tensor := signed.get(levels_of.get(node.input[1], node.input[1])):
            options = {attribute.name: attribute.i for attribute in node.attribute}
            weights = numpy_helper.to_array(tensor).astype(np.int16)
            weights = weights if node.op_type == "Conv" or options.get("transB") else weights.T
            ordered = in_product_order(weights, options.get("group", 1))
            if np.abs(ordered[..., 1:] + ordered[..., :-1]).max(initial=0) > MAX_PAIR:
                return True
    return False


def _constant(name: str, value: np.ndarray | np.generic) -> NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.asarray(value)))


def trial_nodes(result: str) -> list[NodeProto]:
    """Return nodes without inputs whose boolean `result` is true if this processor's products are exact."""
    x, weights, product, least, expected = (
        f"{result}/{name}" for name in ("x", "weights", "product", "least", "expected")
    )
    zeros = [f"{x}_zero", f"{weights}_zero"]
    return [
        _constant(x, np.full((8, TRIAL_SIZE), 255, np.uint8)),
        _constant(weights, np.full((TRIAL_SIZE, TRIAL_SIZE), 127, np.int8)),
        _constant(zeros[0], np.uint8(0)),
        _constant(zeros[1], np.int8(0)),
        _constant(expected, np.int32(TRIAL_SIZE * 255 * 127)),
        helper.make_node("MatMulInteger", [x, weights, *zeros], [product]),
        helper.make_node("ReduceMin", [product], [least], keepdims=0),
        helper.make_node("Equal", [least, expected], [result]),
    ]


def add_zero_points(graph: GraphProto) -> bool:
    """Give each MatMulInteger the zero point of its weights, and return whether any lacked it.

    Runs of version 0.3.0 lack it. onnxruntime 1.22 to 1.28 abort the process when they convert such weights.
    """
    lacking = [node for node in graph.node if node.op_type == "MatMulInteger" and len(node.input) == 3]
    for node in lacking:
        name = f"{node.output[0]}/weight_zero"
        node.input.append(name)
        graph.initializer.append(numpy_helper.from_array(np.zeros((), np.int8), name))
    return bool(lacking)


def exact_everywhere(model: ModelProto) -> None:
    """Change `model` so that it needs no session option to be exact.

    Each use of int8 weights goes into an `If` on the trial product, whose other branch has them in uint8.
    The condition is constant, so onnxruntime keeps one branch as it loads the model, and no call pays for it.
    """
    graph = model.graph
    if not can_saturate(graph):
        return
    nodes = []
    is_exact = f"{graph.output[0].name}/products_are_exact"
    signed = {tensor.name for tensor in graph.initializer if tensor.data_type == TensorProto.INT8}
    for node in graph.node:
        places = SIGNED_INPUTS.get(node.op_type, ())
        if places and len(node.input) > places[1] and all(node.input[place] in signed for place in places):
            as_it_is = _branch(node, (), f"{node.output[0]}/signed")
            unsigned = _branch(node, places, f"{node.output[0]}/unsigned")
            node = helper.make_node("If", [is_exact], node.output, then_branch=as_it_is, else_branch=unsigned)
        nodes.append(node)
    if any(is_exact in node.input for node in nodes):
        del graph.node[:]
        graph.node.extend([*trial_nodes(is_exact), *nodes])


def _branch(node: NodeProto, unsigned: tuple[int, ...], name: str) -> GraphProto:
    """Return a graph that runs `node` with the inputs at the `unsigned` positions shifted to uint8."""
    inputs = list(node.input)
    nodes: list[NodeProto] = []
    for place in unsigned:
        inputs[place] = f"{name}/{place}"
        nodes += _shifted(node.input[place], inputs[place])
    nodes.append(helper.make_node(node.op_type, inputs, [name]))
    nodes[-1].attribute.extend(node.attribute)
    return helper.make_graph(nodes, name, [], [ValueInfoProto(name=name)])


def _shifted(source: str, result: str) -> Iterator[NodeProto]:
    """Add 128 to int8 values by flipping their top bit. A wider type would stay in memory after loading."""
    top_bit, bits = f"{result}/top_bit", f"{result}/bits"
    yield _constant(top_bit, np.uint8(128))
    yield helper.make_node("Cast", [source], [bits], to=TensorProto.UINT8)
    yield helper.make_node("BitwiseXor", [bits, top_bit], [result])
