"""Building an ONNX graph from nested calls, such as `op("Relu", op("Add", x, 1.0))`."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from neuroevo.runtimes.onnx import tracing

OPSET = tracing.OPSET  # traced modules become part of the graph, so both need the same operators
IR_VERSION = 10
FLOAT = TensorProto.FLOAT
Operand = str | float | Sequence[int] | np.ndarray  # a value's name, or a constant


class Builder:
    """Collects the nodes and constants of a graph. A call adds an operator, and returns its result's name.

    An operand that is not a name becomes a constant: float32 for floats, and int64 for integers.
    """

    def __init__(self, numbers: Iterator[int] | None = None) -> None:
        self._numbers = numbers or count()
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def branch(self) -> "Builder":
        """Return a builder for a branch of an `If`. It can read this graph's values, and uses new names."""
        return Builder(self._numbers)

    def __call__(self, operator: str, *operands: Operand, **attributes: Any) -> str:
        return self.several(1, operator, *operands, **attributes)[0]

    def several(self, n_results: int, operator: str, *operands: Operand, **attributes: Any) -> list[str]:
        """Add an operator that has `n_results` results, and return their names."""
        inputs = [operand if isinstance(operand, str) else self.constant(operand) for operand in operands]
        results = [f"{operator.lower()}_{next(self._numbers)}" for _ in range(n_results)]
        self.nodes.append(helper.make_node(operator, inputs, results, **attributes))
        return results

    def constant(self, value: Operand) -> str:
        """Add a constant, and return its name."""
        array = np.asarray(value)
        name = f"constant_{next(self._numbers)}"
        kind = np.float32 if array.dtype.kind == "f" else np.int64
        self.constants.append(numpy_helper.from_array(array.astype(kind), name))
        return name

    def split(self, matrix: str, widths: Sequence[int] | np.ndarray, axis: int = 1) -> list[str]:
        """Split `matrix` along `axis` into parts of these `widths`."""
        return self.several(len(widths), "Split", matrix, widths, axis=axis) if len(widths) > 1 else [matrix]

    def filled(self, row: np.ndarray, like: str) -> str:
        """Return a matrix that repeats `row` once for each row of `like`."""
        return self("Expand", row, self("Concat", self("Shape", like, end=1), [1], axis=0))

    def output(self, name: str, value: str, shape: list[Any], kind: int = FLOAT) -> ValueInfoProto:
        """Give `value` a public name, and return its declaration as an output of shape `[N, *shape]`."""
        self.nodes.append(helper.make_node("Identity", [value], [name]))
        return helper.make_tensor_value_info(name, kind, ["N", *shape])

    def graph(
        self, name: str, inputs: Sequence[ValueInfoProto], outputs: Sequence[ValueInfoProto]
    ) -> GraphProto:
        """Return the graph of everything that has been added."""
        return helper.make_graph(self.nodes, name, inputs, outputs, self.constants)


def model_of(graph: GraphProto, parts: Sequence[ModelProto] = (), **metadata: str) -> ModelProto:
    """Wrap `graph` in a model, with the operator sets and functions of the `parts` that it contains."""
    versions = {"": OPSET} | {opset.domain: opset.version for part in parts for opset in part.opset_import}
    opsets = [helper.make_opsetid(domain, version) for domain, version in versions.items()]
    functions = {(function.domain, function.name): function for part in parts for function in part.functions}
    model = helper.make_model(graph, ir_version=IR_VERSION, opset_imports=opsets, **metadata)
    model.functions.extend(functions.values())
    return model
