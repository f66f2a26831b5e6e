"""Changes to a model that OpenVINO has read, before it is compiled."""

from typing import Any

import numpy as np

from neuroevo.runtimes.openvino.library import openvino


def fuse_hard_sigmoids(model: Any) -> None:
    """Write ONNX's HardSigmoid as OpenVINO's HSigmoid, which fuses into the layer before it.

    HardSigmoid itself has only a slow reference kernel, which needs float32 in another memory layout.
    """
    op = openvino().opset13
    for node in _nodes(model, "HardSigmoid"):
        x, *slope_and_offset = node.input_values()
        if np.allclose([value.get_node().get_data().item() for value in slope_and_offset], [1 / 6, 1 / 2]):
            node.output(0).replace(op.hsigmoid(x).output(0))


def add_index_check(model: Any) -> bool:
    """Add a last output that is true if every index into a constant table is valid. Return whether any is.

    OpenVINO reads zeros for an unknown token or position, where PyTorch and onnxruntime raise an error.
    """
    op = openvino().opset13
    is_valid = None
    for node in _nodes(model, "Gather"):
        table, indices, axis = node.input_values()
        if _is_constant(table) and _is_constant(axis) and not _is_constant(indices):
            size = table.get_shape()[axis.get_node().get_data().item()]
            flat = op.convert(op.reshape(indices, np.array([-1]), False), np.int64)
            inside = op.logical_and(op.less(flat, np.int64(size)), op.greater_equal(flat, np.int64(-size)))
            all_inside = op.reduce_logical_and(inside, np.array([0]))
            is_valid = all_inside if is_valid is None else op.logical_and(is_valid, all_inside)
    if is_valid is not None:
        model.add_results([op.result(is_valid)])
    return is_valid is not None


def _nodes(model: Any, operator: str) -> list[Any]:
    return [node for node in model.get_ordered_ops() if node.get_type_name() == operator]


def _is_constant(value: Any) -> bool:
    return value.get_node().get_type_name() == "Constant"
