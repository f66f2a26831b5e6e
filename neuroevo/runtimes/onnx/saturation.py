"""Keeping int8 products exact on x86 processors without VNNI.

There onnxruntime adds pairs of uint8 x int8 products in 16 bits, which can saturate and change the answers.
With uint8 weights it is exact but slower, so they are used only where a small trial product comes out wrong.
"""

from collections.abc import Iterator

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

TRIAL_SIZE = 64
SIGNED_INPUTS = {
    "MatMulInteger": (1, 3),
    "DequantizeLinear": (0, 2),
}  # the positions of weights and zero point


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
    offset, wide, total = (f"{result}/{name}" for name in ("offset", "wide", "total"))
    yield _constant(offset, np.int32(128))
    yield helper.make_node("Cast", [source], [wide], to=TensorProto.INT32)
    yield helper.make_node("Add", [wide, offset], [total])
    yield helper.make_node("Cast", [total], [result], to=TensorProto.UINT8)
