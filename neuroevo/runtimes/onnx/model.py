"""A stage model that is stored as an ONNX graph, and that onnxruntime or OpenVINO runs on the CPU."""

import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from neuroevo.core.batches import Batch, first_of, n_rows, tensors_of
from neuroevo.data.layout import Layout
from neuroevo.runtimes.model import Saved, StageModel
from neuroevo.runtimes.onnx.options import RunOptions
from neuroevo.runtimes.onnx.runner import GraphRunner
from neuroevo.runtimes.onnx.unpadding import Padding
from neuroevo.runtimes.relay import Relay

if TYPE_CHECKING:
    from onnx import ModelProto


class OnnxModel(GraphRunner, StageModel):
    """Maps a batch to `[N, classes]` scores with an ONNX graph. It gives no gradients.

    Args:
        content: the serialised graph. Its first output is the scores, and any others are a hidden state.
        macs, external, seconds: as in `StageModel`.
        padding: the fields of a `Padding`, if the model may skip padded tokens.
        options: the runtime and the precision. If that runtime is missing, calls raise an ImportError.

    Raises:
        ValueError: if the runtime cannot read the graph, or if the graph refers to other files or libraries.
    """

    kind = "onnx"

    def __init__(
        self,
        content: bytes,
        macs: int,
        external: bool = False,
        seconds: Sequence[float] | None = None,
        padding: Sequence[Any] | None = None,
        options: RunOptions | None = None,
    ) -> None:
        super().__init__()
        self.macs = macs
        self.external = external
        self.seconds = seconds and tuple(seconds)
        self.padding = Padding(*padding) if padding else None
        self._set_options(options or RunOptions())
        self._read_content(content)

    def _read_content(self, content: bytes) -> None:
        import onnx  # it is slow to import, and many cascades do not need it

        from neuroevo.runtimes.onnx.saturation import add_zero_points

        with self._explaining_errors():
            model = onnx.load_from_string(content)
            self.content = model.SerializeToString() if add_zero_points(model.graph) else content
            self._digest = _digest_without_weights(model.graph)
            self._open(self.content, model)

    def _threads(self) -> int:
        return torch.get_num_threads()

    @property
    def structure(self) -> str:  # type: ignore[override]
        """Everything that decides the time for a batch of a given shape: the graph, and how it runs."""
        runtime, precision, call_rows = self.options
        words = [f"graph {self._digest} in {runtime} {precision}"]
        words += [f"{call_rows} rows a call"] if call_rows else []
        return ", ".join(words + (["unpadded"] if self.padding else []))

    def forward(self, x: Batch) -> Tensor:
        """Return the `[N, classes]` scores. The earlier parts of its chain are run first."""
        count = n_rows(x)
        if not count:  # some operators refuse an empty batch
            one_row = {name: tensor.new_zeros(1, *tensor.shape[1:]) for name, tensor in tensors_of(x).items()}
            return self(one_row)[:0]
        relay = Relay(x)
        rows = np.arange(count)
        for part in (*self.before, self):
            scores = relay.scores(part, rows)
        like = first_of(x)
        return torch.from_numpy(scores).to(like.device, like.dtype if like.dtype is torch.float64 else None)

    def joined_with(self, earlier: Sequence[Any]) -> "OnnxModel":
        from neuroevo.runtimes.onnx.graph import OnnxGraph

        chain = [*earlier, self]
        whole, *later = (OnnxGraph(part.exported(None)) for part in chain)
        # All the parts were cut from one graph, so a name means the same value in each.
        for previous, graph in zip(earlier, later, strict=True):
            whole.nodes = whole.needed_for(previous.outputs[1:])  # this drops the head of its exit
            computed = {node.output[0] for node in whole.nodes}
            whole.nodes += [node for node in graph.nodes if node.output[0] not in computed]
            whole.constants |= graph.constants
            whole.inputs |= {name: info for name, info in graph.inputs.items() if name not in computed}
        seconds = [sum(column) for column in zip(*(part.seconds or (0, 0) for part in chain), strict=True)]
        macs = sum(part.macs for part in chain)
        return OnnxModel(whole.model(self.outputs), macs, self.external, seconds, self.padding, self.options)

    def exported(self, example: Batch, layout: Layout | None = None) -> "ModelProto":
        import onnx

        return onnx.load_from_string(self.content)

    def saved(self) -> Saved:
        data: dict[str, Any] = {"external": self.external, "seconds": self.seconds, "padding": self.padding}
        data |= {} if self.options == RunOptions() else {"options": self.options._asdict()}
        return Saved(data, {"onnx": self.get_extra_state()})

    @classmethod
    def restored(cls, saved: Saved) -> "OnnxModel":
        """Rebuild a model from the result of `saved`, to which the run folder has added its MACs."""
        data, tensors = saved
        content = tensors["onnx"].numpy().tobytes()
        options = RunOptions(**data.get("options", {}))
        macs = int(data["macs"])
        return cls(content, macs, bool(data["external"]), data.get("seconds"), data.get("padding"), options)

    def get_extra_state(self) -> Tensor:
        return torch.frombuffer(bytearray(self.content), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        self._read_content(state.cpu().numpy().tobytes())

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_sessions": {}}


def _digest_without_weights(graph: Any) -> str:
    """Return a digest of the operators, their connections, and the types and shapes of what they read."""
    described: dict[str, object] = {value.name: str(value.type) for value in graph.input}
    described |= {tensor.name: (tensor.data_type, list(tensor.dims)) for tensor in graph.initializer}
    digest = hashlib.sha256()
    for number, node in enumerate(graph.node):
        attributes = [(item.name, item.i, list(item.ints), item.s) for item in node.attribute]
        inputs = [described.get(name) for name in node.input]
        digest.update(repr((node.op_type, attributes, inputs, node.doc_string)).encode())
        described |= {name: (number, place) for place, name in enumerate(node.output)}
    return digest.hexdigest()[:12]
