"""An ONNX graph that can be added to, looked into, and cut."""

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
from neuroevo.runtimes.onnx.sessions import imported, session_of

Shapes = dict[str, tuple[int, ...]]


class OnnxGraph:
    """`nodes` stand in an order in which they can run. Those that no output needs are left out at the end."""

    def __init__(self, model: ModelProto) -> None:
        graph = model.graph
        self.constants = {one.name: numpy_helper.to_array(one) for one in graph.initializer}
        self.nodes, self.output = [copy(node) for node in graph.node], graph.output[0].name
        self.inputs = {one.name: copy(one) for one in graph.input if one.name not in self.constants}
        self._opsets = [copy(one) for one in model.opset_import if one.domain in ("", "ai.onnx")]
        self._ir_version, self._count = model.ir_version, 0

    @classmethod
    def simplified(cls, model: ModelProto) -> "OnnxGraph":
        """By onnxruntime, which folds constants, and batch normalisation into convolutions."""
        runtime = imported("onnxruntime")
        with TemporaryDirectory() as folder:
            options = runtime.SessionOptions()
            options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
            options.optimized_model_filepath, options.log_severity_level = f"{folder}/model.onnx", 4
            options.intra_op_num_threads = 1
            try:
                runtime.InferenceSession(
                    model.SerializeToString(),
                    options,
                    ["CPUExecutionProvider"],
                    disabled_optimizers=["MatMulAddFusion"],
                )
            except Exception as error:  # onnxruntime's errors share no other base
                if "serialization failed" in str(error):  # which is all that it says of a full disk
                    fix = "Free some space there, or set TMPDIR to another folder"
                    raise OSError(errno.ENOSPC, f"Cannot write a model to {gettempdir()}. {fix}") from error
                raise
            return cls(load(Path(options.optimized_model_filepath)))

    def emptied(self) -> "OnnxGraph":
        """With the same inputs and constants, and no nodes."""
        twin = copy(self)
        twin.nodes, twin.constants, twin.inputs = [], dict(self.constants), dict(self.inputs)
        return twin

    def name(self) -> str:
        self._count += 1
        return f"copy/{self._count}"

    def __call__(self, operator: str, *inputs: Any, output: str | None = None, **attributes: Any) -> str:
        """Add a node. An input that is not a name becomes a constant."""
        names = [one if isinstance(one, str) else self.constant(one) for one in inputs]
        self.nodes.append(helper.make_node(operator, names, [output := output or self.name()], **attributes))
        return output

    def constant(self, value: Any) -> str:
        array = np.asarray(value)
        self.constants[name := self.name()] = array.astype(np.float32) if array.dtype == np.float64 else array
        return name

    def readers(self) -> dict[str, list[NodeProto]]:
        found = defaultdict(list)
        for node in self.nodes:
            for name in reads(node):
                found[name].append(node)
        return found

    def needed_for(self, outputs: Iterable[str], given: Iterable[str] = ()) -> list[NodeProto]:
        wanted, kept = set(outputs) - (known := set(given)), []
        for node in reversed(self.nodes):
            if not wanted.isdisjoint(node.output):
                kept.append(node)
                wanted |= set(reads(node)) - known
        return kept[::-1]

    def model(self, outputs: Sequence[str], given: Mapping[str, ValueInfoProto] | None = None) -> bytes:
        """What computes `outputs` from the inputs, and from the `given` values."""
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
        session = session_of(self.model(distinct := list(dict.fromkeys(names))))

        def values_of(batch: Batch) -> list[np.ndarray]:
            tensors, feeds = tensors_of(batch), {}
            for name in (given.name for given in session.get_inputs()):
                kind = helper.tensor_dtype_to_np_dtype(self.inputs[name].type.tensor_type.elem_type)
                feeds[name] = np.ascontiguousarray(tensors[name].numpy(force=True), kind)
            found = dict(zip(distinct, session.run(distinct, feeds), strict=True))
            return [found[name] for name in names]

        return values_of

    def values(self, names: Sequence[str], batches: Iterable[Batch]) -> Iterator[list[np.ndarray]]:
        """Those of these names, for each batch."""
        return map(self.evaluator(names), batches)

    def shapes(self, batches: Iterable[Batch], also: Iterable[str] = ()) -> list[Shapes]:
        """For each batch, of all that the output and `also` need. Inference would lose them at a reshape."""
        twin, nodes = self.emptied(), self.needed_for([self.output, *also])
        twin.nodes = list(nodes)
        made = (name for node in nodes if not _makes_sequence(node) for name in node.output if name)
        names = [*self.inputs, *made]
        known = {name: array.shape for name, array in self.constants.items()}
        return [
            known | {name: tuple(shape.tolist()) for name, shape in zip(names, found, strict=True)}
            for found in twin.values([twin("Shape", name) for name in names], batches)
        ]


def _makes_sequence(node: NodeProto) -> bool:
    return "Sequence" in node.op_type and node.op_type not in ("SequenceAt", "ConcatFromSequence")


def reads(node: NodeProto) -> list[str]:
    """Its inputs, and whatever its branches read."""
    branches: list[GraphProto] = [one.g for one in node.attribute if one.HasField("g")]
    inner = [name for branch in branches for one in branch.node for name in reads(one)]
    return [name for name in (*node.input, *inner) if name]


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {one.name: helper.get_attribute_value(one) for one in node.attribute}
