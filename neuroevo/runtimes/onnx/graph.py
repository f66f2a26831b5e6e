"""An ONNX graph in a form that is easy to extend, to inspect and to cut into parts."""

import errno
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper, load, numpy_helper

from neuroevo.core.batches import Batch, tensors_of
from neuroevo.runtimes.onnx.options import DOMAINS
from neuroevo.runtimes.onnx.sessions import FATAL_ONLY, imported, session_of
from neuroevo.runtimes.onnx.weight_file import WeightFile

Shapes = dict[str, tuple[int, ...]]  # of the values of a graph, by name


class OnnxGraph:
    """An editable graph. Calling it adds a node, so that a formula can be written as nested calls.

    Attributes:
        nodes: in an order in which they can run. `model` leaves out those that its outputs do not need.
        constants: the weights and other constant arrays, by name.
        inputs: the declarations of the inputs, by name.
        output: the name of the scores.
    """

    def __init__(self, model: ModelProto, weights: WeightFile | None = None) -> None:
        """`weights` holds the tensors that the model keeps in another file, if it has any."""
        graph = model.graph
        self.constants = {
            tensor.name: weights.array(tensor)
            if weights and tensor.external_data
            else numpy_helper.to_array(tensor)
            for tensor in graph.initializer
        }
        self.nodes = [copy(node) for node in graph.node]
        self.output = graph.output[0].name
        self.inputs = {value.name: copy(value) for value in graph.input if value.name not in self.constants}
        self._opsets = [copy(opset) for opset in model.opset_import if opset.domain in DOMAINS]
        self._ir_version = model.ir_version
        self._n_names = 0

    @classmethod
    def simplified(cls, model: ModelProto) -> "OnnxGraph":
        """Return the graph after onnxruntime has folded constants, and batch norm into convolutions."""
        runtime = imported("onnxruntime")
        with TemporaryDirectory() as folder:
            options = runtime.SessionOptions()
            options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
            options.optimized_model_filepath = f"{folder}/model.onnx"
            options.log_severity_level = FATAL_ONLY
            options.intra_op_num_threads = 1
            try:
                runtime.InferenceSession(
                    model.SerializeToString(),
                    options,
                    ["CPUExecutionProvider"],
                    disabled_optimizers=["MatMulAddFusion"],
                )
            except Exception as error:  # onnxruntime's errors share no other base class
                if "serialization failed" in str(error):  # that is all it says about a full disk
                    fix = "Free some space there, or set TMPDIR to another folder"
                    raise OSError(errno.ENOSPC, f"Cannot write a model to {gettempdir()}. {fix}") from error
                raise
            return cls(load(Path(options.optimized_model_filepath)))

    def emptied(self) -> "OnnxGraph":
        """Return a new graph with the same inputs and constants, and no nodes."""
        empty = copy(self)
        empty.nodes = []
        empty.constants = dict(self.constants)
        empty.inputs = dict(self.inputs)
        return empty

    def _new_name(self) -> str:
        self._n_names += 1
        return f"copy/{self._n_names}"

    def __call__(self, operator: str, *inputs: Any, output: str | None = None, **attributes: Any) -> str:
        """Add a node, and return the name of its output. An input that is not a name becomes a constant."""
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        output = output or self._new_name()
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def constant(self, value: Any) -> str:
        """Add a constant, and return its name. float64 becomes float32."""
        array = np.asarray(value)
        name = self._new_name()
        self.constants[name] = array.astype(np.float32) if array.dtype == np.float64 else array
        return name

    def readers(self) -> dict[str, list[NodeProto]]:
        """Return the nodes that read each value. A value that nothing reads gives an empty list."""
        found = defaultdict(list)
        for node in self.nodes:
            for name in reads(node):
                found[name].append(node)
        return found

    def needed_for(self, outputs: Iterable[str], given: Iterable[str] = ()) -> list[NodeProto]:
        """Return the nodes that compute `outputs`, in order, if the `given` values are already known."""
        known = set(given)
        wanted = set(outputs) - known
        kept = []
        for node in reversed(self.nodes):
            if not wanted.isdisjoint(node.output):
                kept.append(node)
                wanted |= set(reads(node)) - known
        return kept[::-1]

    def model(self, outputs: Sequence[str], given: Mapping[str, ValueInfoProto] | None = None) -> bytes:
        """Return the serialised model that computes `outputs`. The `given` values become further inputs."""
        nodes = self.needed_for(outputs, given or ())
        read = {*outputs, *(name for node in nodes for name in reads(node))}
        graph = helper.make_graph(
            nodes,
            "copy",
            [info for name, info in {**self.inputs, **(given or {})}.items() if name in read],
            [ValueInfoProto(name=name) for name in outputs],
            [numpy_helper.from_array(array, name) for name, array in self.constants.items() if name in read],
        )
        model = helper.make_model(graph, opset_imports=self._opsets, ir_version=self._ir_version)
        return model.SerializeToString()

    def evaluator(self, names: Sequence[str]) -> Callable[[Batch], list[np.ndarray]]:
        """Return a function from a batch to the values of these names."""
        import torch  # serving a bundle needs neither it nor this method

        distinct = list(dict.fromkeys(names))
        session = session_of(self.model(distinct), torch.get_num_threads())

        def values_of(batch: Batch) -> list[np.ndarray]:
            tensors = tensors_of(batch)
            feeds = {}
            for name in (given.name for given in session.get_inputs()):
                dtype = helper.tensor_dtype_to_np_dtype(self.inputs[name].type.tensor_type.elem_type)
                feeds[name] = np.ascontiguousarray(tensors[name].numpy(force=True), dtype)
            found = dict(zip(distinct, session.run(distinct, feeds), strict=True))
            return [found[name] for name in names]

        return values_of

    def values(self, names: Sequence[str], batches: Iterable[Batch]) -> Iterator[list[np.ndarray]]:
        """Yield the values of these names for each batch."""
        return map(self.evaluator(names), batches)

    def shapes(self, batches: Iterable[Batch], also: Iterable[str] = ()) -> list[Shapes]:
        """Return for each batch the shape of every value that the output, or any name in `also`, needs.

        The graph is run for this, because ONNX's shape inference loses track at a reshape.
        """
        nodes = self.needed_for([self.output, *also])
        probe = self.emptied()
        probe.nodes = list(nodes)
        made = (name for node in nodes if not _makes_sequence(node) for name in node.output if name)
        names = [*self.inputs, *made]
        known = {name: array.shape for name, array in self.constants.items()}
        return [
            known | {name: tuple(shape.tolist()) for name, shape in zip(names, found, strict=True)}
            for found in probe.values([probe("Shape", name) for name in names], batches)
        ]


def _makes_sequence(node: NodeProto) -> bool:
    return "Sequence" in node.op_type and node.op_type not in ("SequenceAt", "ConcatFromSequence")


def reads(node: NodeProto) -> list[str]:
    """Return the names that a node reads: its inputs, and whatever the nodes in its branches read."""
    inner = [name for branch in subgraphs_of(node) for child in branch.node for name in reads(child)]
    return [name for name in (*node.input, *inner) if name]


def subgraphs_of(node: NodeProto) -> list[GraphProto]:
    """Return the branches of an `If`, or the body of a loop."""
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def attributes_of(node: NodeProto) -> dict[str, Any]:
    """Return a node's attributes as Python values, by name."""
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
