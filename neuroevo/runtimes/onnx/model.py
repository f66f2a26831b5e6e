"""A stage model that is stored as an ONNX graph, and that onnxruntime or OpenVINO runs on the CPU."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from neuroevo.core.batches import ONLY, Batch, first_of, n_rows, tensors_of
from neuroevo.core.failures import raise_if_transient
from neuroevo.data.layout import Layout
from neuroevo.runtimes.chains import Relay
from neuroevo.runtimes.model import Saved, Scores, StageModel, State
from neuroevo.runtimes.onnx.options import (
    DOMAINS,
    ENCODER_KERNEL,
    ONNXRUNTIME,
    OPENVINO,
    PRECISIONS,
    RunOptions,
)
from neuroevo.runtimes.onnx.sessions import run_and_release, session_of
from neuroevo.runtimes.onnx.unpadding import Padding, in_groups
from neuroevo.runtimes.openvino.session import OpenVinoSession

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
        options: the runtime and the precision. If that runtime is missing, calls raise an ImportError.

    Raises:
        ValueError: if the runtime cannot read the graph, or if the graph refers to other files or libraries.
    """

    kind = "onnx"
    _n_scores: int | None = None  # known once a stage holds the model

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
        self._open(content)

    def _set_options(self, options: RunOptions) -> None:
        runtime, precision, call_rows = options
        is_count = call_rows is None or (isinstance(call_rows, int) and call_rows > 0)
        if (
            runtime not in (ONNXRUNTIME, OPENVINO, ENCODER_KERNEL)
            or precision not in PRECISIONS
            or not is_count
        ):
            raise ValueError(f"it has unknown options, {list(options)}")
        self.options = options
        self.runtime = runtime
        self._sessions: dict[int, Any] = {}  # by the number of threads

    def _open(self, content: bytes) -> None:
        try:
            self._read_graph(content)
            self._sessions = {}
            self._session()
        except ImportError:
            if self.runtime == ONNXRUNTIME:  # otherwise the portable form can still serve
                raise
        except Exception as error:  # the errors of protobuf and of the runtimes share no other base class
            raise_if_transient(error)
            raise ValueError(f"{self.runtime} cannot run it: {error}") from error

    def _read_graph(self, content: bytes) -> None:
        import onnx  # it is slow to import, and many cascades do not need it

        from neuroevo.runtimes.onnx.saturation import add_zero_points, can_saturate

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
        self._can_saturate = can_saturate(model.graph)
        self._has_attention = bool(self.ragged) and _has_attention(model.graph)
        self._digest = _digest_without_weights(model.graph)

    @property
    def structure(self) -> str:  # type: ignore[override]
        """Everything that decides the time for a batch of a given shape: the graph, and how it runs."""
        runtime, precision, call_rows = self.options
        words = [f"graph {self._digest} in {runtime} {precision}"]
        words += [f"{call_rows} rows a call"] if call_rows else []
        return ", ".join(words + (["unpadded"] if self.padding else []))

    def with_options(self, options: RunOptions) -> "OnnxModel":
        """Return the same graph with other options. It keeps `before`, so link the parts of a chain again."""
        if options == self.options:
            return self
        changed = copy(self)
        changed._set_options(options)
        return changed

    def portable(self) -> "OnnxModel":
        return self.with_options(RunOptions())

    def _session(self) -> Any:
        threads = torch.get_num_threads()
        if threads not in self._sessions:
            self._sessions[threads] = self._new_session(threads)
        return self._sessions[threads]

    def _new_session(self, threads: int) -> Any:
        if self.runtime == OPENVINO:
            return OpenVinoSession(self.content, self.options.precision, threads, self.options.call_rows)
        if self.runtime == ENCODER_KERNEL:
            from neuroevo.runtimes.encoder.session import EncoderSession

            return EncoderSession(self.content, threads)
        faster = _vnni_session(self.content) if self._has_convolution else None
        return faster or session_of(self.content, self._can_saturate)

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
        except Exception as error:  # the runtimes' errors share no other base class
            raise_if_transient(error)
            if self._n_scores is None or isinstance(error, ImportError):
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
        if self.padding and self.runtime != ENCODER_KERNEL:  # the kernel skips padding by itself
            lengths = self.padding.lengths(arrays)[rows]
            return in_groups(self.on_arrays, feeds, self.ragged, lengths, self.padding)
        return self.on_arrays(feeds)

    def on_arrays(self, feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        """Return all the outputs of the graph for these inputs. A large batch runs in several calls."""
        session = self._session()
        largest = max(feeds.values(), key=lambda array: array.nbytes)
        pairs = feeds[self.ragged[0]].shape[1] ** 2 if self._has_attention else 0
        size = self.options.call_rows or MAX_CALL_BYTES * len(largest) // max(largest.nbytes, 1)
        size = max(min(size, MAX_CALL_PAIRS // max(pairs, 1)), 1)
        is_huge = pairs > MAX_CALL_PAIRS and self.runtime == ONNXRUNTIME
        run = partial(run_and_release, session) if is_huge else session.run
        count = len(largest)
        # OpenVINO compiles for each shape. With `call_rows`, it runs the rest row by row, and needs only two.
        has_fixed_shapes = self.options.call_rows and self.runtime == OPENVINO
        in_full_calls = count - count % size if has_fixed_shapes else count
        starts = [*range(0, in_full_calls, size), *range(in_full_calls, count)]
        if len(starts) <= 1:
            return run(self.outputs, feeds)
        parts = (
            run(self.outputs, {name: array[start:end] for name, array in feeds.items()})
            for start, end in pairwise([*starts, count])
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
        self._open(state.cpu().numpy().tobytes())

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_sessions": {}}


def _array(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)


def _has_attention(graph: Any) -> bool:
    """Return whether the graph multiplies two matrices of which neither is a weight."""
    weights = {tensor.name for tensor in graph.initializer}
    return any(node.op_type == "MatMul" and weights.isdisjoint(node.input) for node in graph.node)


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
        if message.DESCRIPTOR.name == "NodeProto" and message.domain not in DOMAINS:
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
