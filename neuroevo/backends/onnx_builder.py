"""Writing an ONNX graph as nested calls: each operator returns the name of its result."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from neuroevo.runtimes.onnx import tracing

OPSET = tracing.OPSET  # traced modules become part of the graph, so both need the same operators
IR_VERSION = 10
Operand = str | float | Sequence[int] | np.ndarray  # a value's name, or a constant


class Builder:
    """Python floats become float32 constants, and integers int64."""

    def __init__(self, numbers: Iterator[int] | None = None) -> None:
        self._numbers = numbers or count()
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def branch(self) -> "Builder":
        """For a branch of an `If`, which may read this graph's values but not reuse their names."""
        return Builder(self._numbers)

    def __call__(self, operator: str, *operands: Operand, **attributes: Any) -> str:
        return self.several(1, operator, *operands, **attributes)[0]

    def several(self, n_results: int, operator: str, *operands: Operand, **attributes: Any) -> list[str]:
        inputs = [operand if isinstance(operand, str) else self.constant(operand) for operand in operands]
        results = [f"{operator.lower()}_{next(self._numbers)}" for _ in range(n_results)]
        self.nodes.append(helper.make_node(operator, inputs, results, **attributes))
        return results

    def constant(self, value: Operand) -> str:
        array, name = np.asarray(value), f"constant_{next(self._numbers)}"
        kind = np.float32 if array.dtype.kind == "f" else np.int64
        self.constants.append(numpy_helper.from_array(array.astype(kind), name))
        return name

    def split(self, matrix: str, widths: Sequence[int] | np.ndarray, axis: int = 1) -> list[str]:
        return self.several(len(widths), "Split", matrix, widths, axis=axis) if len(widths) > 1 else [matrix]

    def filled(self, row: np.ndarray, like: str) -> str:
        """`row`, once for each row of `like`."""
        return self("Expand", row, self("Concat", self("Shape", like, end=1), [1], axis=0))

    def graph(
        self, name: str, inputs: Sequence[ValueInfoProto], outputs: Sequence[ValueInfoProto]
    ) -> GraphProto:
        return helper.make_graph(self.nodes, name, inputs, outputs, self.constants)
