"""Running one ONNX graph on rows of a batch, in the runtime that its options name. It imports no torch."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import copy
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from neuroevo.core.batches import ONLY, Batch, as_array, tensors_of
from neuroevo.core.failures import raise_if_transient
from neuroevo.runtimes.onnx.options import (
    DOMAINS,
    ENCODER_KERNEL,
    ONNXRUNTIME,
    OPENVINO,
    PRECISIONS,
    RunOptions,
)
from neuroevo.runtimes.onnx.sessions import products_saturate, run_and_release, session_of
from neuroevo.runtimes.onnx.unpadding import Padding, in_groups
from neuroevo.runtimes.openvino.session import OpenVinoSession
from neuroevo.runtimes.relay import STATE, Scores, State

if TYPE_CHECKING:
    from onnx import ModelProto

MAX_CALL_BYTES = 2**19  # of input in one call, so that the intermediate values stay in the cache
MAX_CALL_PAIRS = 2**21  # pairs of tokens in one call, as onnxruntime stores the whole attention matrix


class GraphRunner:
    """The part that `OnnxModel` and the models of a bundle share.

    A subclass calls `_set_options` and then `_open`. The first output of the graph is the scores, and any
    others are a hidden state.

    Attributes:
        padding: how its token sequences are padded, if it may skip the padding.
        saves_memory: as in `session_of`. It then also keeps no working memory between calls.
    """

    padding: Padding | None = None
    saves_memory = False
    _n_scores: int | None = None  # known once a stage holds the model

    def _threads(self) -> int:
        """Return the number of threads for the next call."""
        raise NotImplementedError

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

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        """Turn a failure to read the graph into a ValueError."""
        try:
            yield
        except ImportError:
            if self.runtime == ONNXRUNTIME:  # otherwise the portable form can still serve
                raise
        except Exception as error:  # the errors of protobuf and of the runtimes share no other base class
            raise_if_transient(error)
            raise ValueError(f"{self.runtime} cannot run it: {error}") from error

    def _open(self, source: bytes | Path, model: "ModelProto") -> None:
        """Prepare to run `model`. Its `source` is its serialised form, or a file beside a `WeightFile`."""
        from onnx import helper

        _check_self_contained(model, has_weight_file=isinstance(source, Path))
        self._source = source
        types = {value.name: value.type.tensor_type for value in model.graph.input}
        self.inputs = {name: helper.tensor_dtype_to_np_dtype(types[name].elem_type) for name in types}
        second_axes = {name: tensor_type.shape.dim[1:2] for name, tensor_type in types.items()}
        self.ragged = [name for name, axis in second_axes.items() if axis and not axis[0].dim_value]
        self.outputs = [value.name for value in model.graph.output]
        self.reads_state = any(name.startswith(STATE) for name in self.inputs)
        self.writes_state = len(self.outputs) > 1
        operators = {node.op_type for node in model.graph.node}
        self._has_int8_convolution = {"Conv", "QuantizeLinear"} <= operators
        self._has_attention = bool(self.ragged) and _has_attention(model.graph)
        self._sessions = {}
        self._session()

    def with_options(self, options: RunOptions) -> Self:
        """Return the same graph with other options. It keeps `before`, so link the parts of a chain again."""
        if options == self.options:
            return self
        changed = copy(self)
        changed._set_options(options)
        return changed

    def portable(self) -> Self:
        return self.with_options(RunOptions())

    def _session(self) -> Any:
        threads = self._threads()
        if threads not in self._sessions:
            self._sessions[threads] = self._new_session(threads)
        return self._sessions[threads]

    def _new_session(self, threads: int) -> Any:
        if self.runtime == OPENVINO:
            return OpenVinoSession(self._source, self.options.precision, threads, self.options.call_rows)
        if self.runtime == ENCODER_KERNEL:
            from neuroevo.runtimes.encoder.session import EncoderSession

            return self._in_kernel(EncoderSession, threads)
        if self._has_int8_convolution:
            from neuroevo.runtimes.onnx.vnni import Unsuited, VnniSession

            with suppress(Unsuited):
                return self._in_kernel(VnniSession, threads)
        from neuroevo.runtimes.onnx.saturation import can_saturate

        saturates = products_saturate() and can_saturate(self._parsed(with_weights=True).graph)
        return session_of(self._source, threads, saturates, self.saves_memory)

    def _in_kernel(self, session_type: Any, threads: int) -> Any:
        """Return a session of one of neuroevo's own kernels."""
        from neuroevo.runtimes.onnx.weight_file import WeightFile

        if isinstance(self._source, bytes):
            return session_type(self._parsed(), threads)
        weights = WeightFile(self._source.parent)
        session = session_type(self._parsed(), threads, weights)
        weights.release()
        return session

    def _parsed(self, with_weights: bool = False) -> "ModelProto":
        import onnx

        if isinstance(self._source, bytes):
            return onnx.load_from_string(self._source)
        return onnx.load(self._source, "protobuf", with_weights)

    def run(self, batch: Batch, rows: np.ndarray, state: State | None = None) -> tuple[Scores, State | None]:
        """See `StageModel.run`."""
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
        arrays = {name: as_array(tensor) for name, tensor in tensors_of(batch).items()}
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
        has_arena = self.runtime == ONNXRUNTIME and not self._has_int8_convolution
        releases = has_arena and (pairs > MAX_CALL_PAIRS or self.saves_memory)
        run = partial(run_and_release, session) if releases else session.run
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
        """See `StageModel.serve_in_stage`."""
        self._n_scores = n_scores


def _has_attention(graph: Any) -> bool:
    """Return whether the graph multiplies two matrices of which neither is a weight."""
    weights = {tensor.name for tensor in graph.initializer}
    return any(node.op_type == "MatMul" and weights.isdisjoint(node.input) for node in graph.node)


def _check_self_contained(model: Any, has_weight_file: bool) -> None:
    """Refuse a graph that could load libraries, or read any file but a `WeightFile`."""
    from neuroevo.runtimes.onnx.weight_file import NAME

    for message in _all_messages(model):
        if message.DESCRIPTOR.name == "NodeProto" and message.domain not in DOMAINS:
            raise ValueError(f"{message.domain}.{message.op_type} is not a standard operator")
        if message.DESCRIPTOR.name == "TensorProto" and (message.data_location or message.external_data):
            files = [entry.value for entry in message.external_data if entry.key == "location"]
            if not has_weight_file or files != [NAME]:
                raise ValueError("it keeps weights in another file")


def _all_messages(message: Any) -> Iterator[Any]:
    """Yield a protobuf message, and all the messages that are nested in it."""
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _all_messages(child)
