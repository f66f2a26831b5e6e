"""Storing each large weight of an exported cascade once, in the main graph.

onnxruntime keeps a duplicate of a branch for each `If` around it, so a weight inside nested branches would
take several times its size in memory. A branch can read the weights of the main graph instead. But
onnxruntime prepacks a matrix only if it is in the graph that reads it or in the one around that, and uses its
fast layout for a convolution only if the weights are in the same graph. A branch that needs a nearer weight
gets a `Reshape` to the same shape, which is folded into a constant during loading. That costs one duplicate,
which a model that seldom runs does without.
"""

import hashlib
from collections.abc import Iterator, Mapping

import numpy as np
from onnx import GraphProto, TensorProto, helper, numpy_helper

from neuroevo.runtimes.onnx.graph import subgraphs_of

MIN_BYTES = 16_384  # smaller weights stay where they are, as each value that an `If` hands on takes time

Content = tuple[int, tuple[int, ...], bytes]  # the type and shape of a tensor, and a digest of its values
Names = Mapping[str, str]


def share_weights(graph: GraphProto, seldom_used: tuple[str, ...] = ()) -> None:
    """Move the large weights from all branches of `graph` into `graph` itself, and merge equal ones.

    A weight whose name begins with a prefix in `seldom_used` is never duplicated for speed.
    """
    mover = _WeightMover(graph, seldom_used)
    for branch in _branches_of(graph):
        mover.move_from(branch, {}, None)


class _WeightMover:
    """Moves weights to the main graph, and remembers those that are there."""

    def __init__(self, main: GraphProto, seldom_used: tuple[str, ...]) -> None:
        self._seldom_used = seldom_used
        self._main = main
        self._names: dict[Content, str] = {}

    def move_from(self, branch: GraphProto, renamed: Names, in_parent: Names | None) -> None:
        """Move the weights of `branch` and of the branches within it.

        Args:
            branch: a subgraph at any depth.
            renamed: the new names of the weights that have left the graphs around `branch`.
            in_parent: the parent graph's name for each shared weight that it has folded into a constant.
                None if the parent is the main graph.
        """
        _constants_to_initializers(branch)
        renamed = dict(renamed)
        folded: dict[str, str] = {}
        declared = {value.name for value in (*branch.input, *branch.output)}
        read_within = {name for inner in _branches_of(branch) for _, name in _reads(inner)}
        computed_with = {name for operator, name in _reads(branch) if operator != "Gather"}
        for position, tensor in reversed(list(enumerate(branch.initializer))):
            name = tensor.name
            if not _is_large(tensor) or name in declared:
                continue
            shared = self._shared(tensor)
            nearest = shared if in_parent is None else in_parent.get(shared)
            is_float_kernel = tensor.data_type == TensorProto.FLOAT and len(tensor.dims) != 2
            # An inner branch is one more level away. The int8 products of `exact_everywhere` are in one.
            must_be_local = is_float_kernel or name in read_within
            if name not in computed_with:  # an embedding table is never prepacked
                renamed[name] = shared
            elif shared in folded:
                renamed[name] = folded[shared]
            elif nearest and not must_be_local:
                renamed[name] = nearest
            elif name.startswith(self._seldom_used):
                renamed[name] = shared
            else:
                folded[shared] = name
                _replace_with_reshape(branch, tensor, shared)
                continue
            del branch.initializer[position]
        for node in branch.node:
            node.input[:] = [renamed.get(name, name) for name in node.input]
        for inner in _branches_of(branch):
            self.move_from(inner, renamed, folded)

    def _shared(self, tensor: TensorProto) -> str:
        """Store `tensor` in the main graph unless an equal one is there, and return its name there."""
        content = (tensor.data_type, tuple(tensor.dims), hashlib.sha256(tensor.raw_data).digest())
        if content not in self._names:
            stored = self._main.initializer.add()
            stored.CopyFrom(tensor)
            stored.name = self._names[content] = f"shared/{len(self._names)}/{tensor.name}"
        return self._names[content]


def _replace_with_reshape(branch: GraphProto, tensor: TensorProto, shared: str) -> None:
    """Compute the initializer `tensor` from the weight `shared`, and keep only its shape in `branch`."""
    shape = numpy_helper.from_array(np.array(tensor.dims, np.int64), f"{tensor.name}/shape")
    branch.node.insert(0, helper.make_node("Reshape", [shared, shape.name], [tensor.name]))
    tensor.CopyFrom(shape)


def _constants_to_initializers(branch: GraphProto) -> None:
    """Replace the large `Constant` nodes, in which the TorchScript exporter can put weights."""
    for position, node in reversed(list(enumerate(branch.node))):
        if node.op_type == "Constant" and _is_large(node.attribute[0].t):
            tensor = branch.initializer.add()
            tensor.CopyFrom(node.attribute[0].t)
            tensor.name = node.output[0]
            del branch.node[position]


def _is_large(tensor: TensorProto) -> bool:
    return len(tensor.raw_data) >= MIN_BYTES


def _branches_of(graph: GraphProto) -> list[GraphProto]:
    return [branch for node in graph.node for branch in subgraphs_of(node)]


def _reads(graph: GraphProto) -> Iterator[tuple[str, str]]:
    """Yield the operator and the name for each input of each node, at any depth."""
    for node in graph.node:
        yield from ((node.op_type, name) for name in node.input)
    for branch in _branches_of(graph):
        yield from _reads(branch)
