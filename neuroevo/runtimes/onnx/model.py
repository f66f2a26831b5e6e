"""A stage model that onnxruntime runs on the CPU."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from neuroevo.core.batches import ONLY, Batch, first_of, n_rows, tensors_of
from neuroevo.core.failures import raise_if_transient
from neuroevo.data.layout import Layout
from neuroevo.runtimes.chains import Relay
from neuroevo.runtimes.model import Saved, Scores, StageModel, State
from neuroevo.runtimes.onnx.sessions import run_and_release, session_of
from neuroevo.runtimes.onnx.unpadding import Padding, in_groups

if TYPE_CHECKING:
    from onnx import ModelProto

STATE = "state/"  # the prefix of the values that one part of a chain passes to the next
MAX_CALL_BYTES = 2**19  # of input in one call, so that the intermediate values stay in the cache
MAX_CALL_PAIRS = 2**21  # pairs of tokens in one call, as onnxruntime stores the whole attention matrix


class OnnxModel(StageModel):
    """Maps a batch to `[N, classes]` scores with an ONNX graph. It gives no gradients.

    Args:
        content: the serialised graph. Its first output is the scores, and any others are a hidden state.
        macs, external, seconds: as in `StageModel`.
        padding: the fields of a `Padding`, if the model may skip padded tokens.

    Raises:
        ValueError: if onnxruntime cannot run the graph, or if the graph refers to other files or libraries.
    """

    kind = "onnx"
    runtime = "onnxruntime"
    _n_scores: int | None = None  # known once a stage holds the model

    def __init__(
        self,
        content: bytes,
        macs: int,
        external: bool = False,
        seconds: Sequence[float] | None = None,
        padding: Sequence[Any] | None = None,
    ) -> None:
        super().__init__()
        self.macs = macs
        self.external = external
        self.seconds = seconds and tuple(seconds)
        self.padding = Padding(*padding) if padding else None
        self._open(content)

    def _open(self, content: bytes) -> None:
        try:
            self._read_graph(content)
            self._sessions: dict[int, Any] = {}  # by the number of threads
            self._session()
        except ImportError:
            raise
        except Exception as error:  # the errors of protobuf and onnxruntime share no other base class
            raise_if_transient(error)
            raise ValueError(f"onnxruntime cannot run it: {error}") from error

    def _read_graph(self, content: bytes) -> None:
        import onnx  # it is slow to import, and many cascades do not need it

        from neuroevo.runtimes.onnx.saturation import add_zero_points

        model = onnx.load_from_string(content)
        _check_self_contained(model)
        self.content = model.SerializeToString() if add_zero_points(model.graph) else content
        types = {value.name: value.type.tensor_type for value in model.graph.input}
        self.inputs = {name: onnx.helper.tensor_dtype_to_np_dtype(types[name].elem_type) for name in types}
        second_axes = {name: tensor_type.shape.dim[1:2] for name, tensor_type in types.items()}
        self.ragged = [name for name, axis in second_axes.items() if axis and not axis[0].dim_value]
        self.outputs = [value.name for value in model.graph.output]
        self.reads_state = any(name.startswith(STATE) for name in self.inputs)
        self.writes_state = len(self.outputs) > 1
        self._has_convolution = any(node.op_type == "Conv" for node in model.graph.node)
        self._has_attention = bool(self.ragged) and _has_attention(model.graph)

    def _session(self) -> Any:
        threads = torch.get_num_threads()
        if threads not in self._sessions:
            faster = _vnni_session(self.content) if self._has_convolution else None
            self._sessions[threads] = faster or session_of(self.content)
        return self._sessions[threads]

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

    def run(self, batch: Batch, rows: np.ndarray, state: State | None = None) -> tuple[Scores, State | None]:
        try:
            scores, *hidden = self._outputs_for(batch, rows, state or {})
        except Exception as error:  # onnxruntime's errors share no other base class
            raise_if_transient(error)
            if self._n_scores is None:
                raise
            # In a stage, NaN defers the rows. The empty state makes the later parts of the chain fail too.
            return np.full((len(rows), self._n_scores), np.nan, np.float32), {} if self.writes_state else None
        return scores, dict(zip(self.outputs[1:], hidden, strict=True)) if hidden else None

    def _outputs_for(self, batch: Batch, rows: np.ndarray, state: State) -> list[np.ndarray]:
        arrays = {name: _array(tensor) for name, tensor in tensors_of(batch).items()}
        feeds = {}
        for name, dtype in self.inputs.items():
            array = state[name] if name.startswith(STATE) else arrays[name if name in arrays else ONLY]
            feeds[name] = np.ascontiguousarray(array if len(array) == len(rows) else array[rows], dtype)
        if self.padding:
            lengths = self.padding.lengths(arrays)[rows]
            return in_groups(self.on_arrays, feeds, self.ragged, lengths, self.padding)
        return self.on_arrays(feeds)

    def on_arrays(self, feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        """Return all the outputs of the graph for these inputs. A large batch runs in several calls."""
        session = self._session()
        largest = max(feeds.values(), key=lambda array: array.nbytes)
        pairs = feeds[self.ragged[0]].shape[1] ** 2 if self._has_attention else 0
        if largest.nbytes <= MAX_CALL_BYTES and pairs * len(largest) <= MAX_CALL_PAIRS:
            return session.run(self.outputs, feeds)
        size = max(min(MAX_CALL_BYTES * len(largest) // largest.nbytes, MAX_CALL_PAIRS // max(pairs, 1)), 1)
        run = partial(run_and_release, session) if pairs > MAX_CALL_PAIRS else session.run
        parts = (
            run(self.outputs, {name: array[start : start + size] for name, array in feeds.items()})
            for start in range(0, len(largest), size)
        )
        return list(map(np.concatenate, zip(*parts, strict=True)))

    def serve_in_stage(self, n_scores: int) -> None:
        self._n_scores = n_scores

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
        return OnnxModel(whole.model(self.outputs), macs, self.external, seconds, self.padding)

    def exported(self, example: Batch, layout: Layout | None = None) -> "ModelProto":
        import onnx

        return onnx.load_from_string(self.content)

    def saved(self) -> Saved:
        data = {"external": self.external, "seconds": self.seconds, "padding": self.padding}
        return Saved(data, {"onnx": self.get_extra_state()})

    @classmethod
    def restored(cls, saved: Saved) -> "OnnxModel":
        """Rebuild a model from the result of `saved`, to which the run folder has added its MACs."""
        data, tensors = saved
        content = tensors["onnx"].numpy().tobytes()
        return cls(
            content, int(data["macs"]), bool(data["external"]), data.get("seconds"), data.get("padding")
        )

    def get_extra_state(self) -> Tensor:
        return torch.frombuffer(bytearray(self.content), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        self._open(state.cpu().numpy().tobytes())

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_sessions": {}}


def _array(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)


def _has_attention(graph: Any) -> bool:
    """Return whether the graph multiplies two matrices of which neither is a weight."""
    weights = {tensor.name for tensor in graph.initializer}
    return any(node.op_type == "MatMul" and weights.isdisjoint(node.input) for node in graph.node)


def _vnni_session(content: bytes) -> Any:
    """Return a session that uses the VNNI kernel, or None if that is impossible or would be no faster."""
    import onnx

    from neuroevo.runtimes.onnx.vnni import Unsuited, VnniSession

    with suppress(Unsuited):
        return VnniSession(onnx.load_from_string(content))
    return None


def _check_self_contained(model: Any) -> None:
    """Refuse a graph that could read files or load libraries. Loading a run must do neither."""
    for message in _all_messages(model):
        if message.DESCRIPTOR.name == "NodeProto" and message.domain not in ("", "ai.onnx"):
            raise ValueError(f"{message.domain}.{message.op_type} is not a standard operator")
        if message.DESCRIPTOR.name == "TensorProto" and (message.data_location or message.external_data):
            raise ValueError("it keeps weights in another file")


def _all_messages(message: Any) -> Iterator[Any]:
    """Yield a protobuf message, and all the messages that are nested in it."""
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _all_messages(child)
