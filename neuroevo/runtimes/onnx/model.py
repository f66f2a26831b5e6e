"""A model that onnxruntime runs on the CPU."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from neuroevo.core.batches import ONLY, Batch, first_of, n_rows, tensors_of
from neuroevo.core.failures import raise_if_transient
from neuroevo.runtimes.model import Saved, TorchModel
from neuroevo.runtimes.onnx.sessions import run_and_release, session_of
from neuroevo.runtimes.onnx.unpadding import Padding, in_groups

STATE = "state/"  # begins the name of a value that one model hands to the next
CALL_BYTES = 2**19  # of the inputs of one call, so that what is made of them stays in the cache
CALL_PAIRS = 2**21  # of tokens in one call, as onnxruntime holds the attention of each to each


class OnnxModel(TorchModel):
    """A batch to `[N, classes]` scores, by a serialised ONNX graph. It gives no gradient.

    An `external` one reads the task's raw input, like the fallback. The graph's first output is the scores.
    Any others are a hidden state, which a later model that has this one `before` it goes on from.
    `seconds` is its modelled time for each row and for each call. It skips any `padding`.
    """

    kind = "onnx"
    # Set by the stage that serves it. Rows on which onnxruntime fails then get so many NaN, and are deferred.
    n_scores: int | None = None

    def __init__(
        self,
        content: bytes,
        macs: int,
        external: bool = False,
        seconds: Sequence[float] | None = None,
        padding: Sequence[Any] | None = None,
    ) -> None:
        super().__init__()
        self.macs, self.external, self.seconds = macs, external, seconds and tuple(seconds)
        self.padding = Padding(*padding) if padding else None
        self.before: tuple[OnnxModel, ...] = ()  # the first is the first to run
        self._hold(content)

    def _hold(self, content: bytes) -> None:
        import onnx

        from neuroevo.runtimes.onnx.saturation import add_zero_points

        model = onnx.ModelProto()
        try:
            model.ParseFromString(content)
            _check_plain(model)
            if add_zero_points(model.graph):
                content = model.SerializeToString()
            self.content, self._sessions = content, dict[int, Any]()
            types = {one.name: one.type.tensor_type.elem_type for one in model.graph.input}
            self.inputs = {name: onnx.helper.tensor_dtype_to_np_dtype(kind) for name, kind in types.items()}
            axes = {one.name: one.type.tensor_type.shape.dim[1:2] for one in model.graph.input}
            self.ragged = [name for name, second in axes.items() if second and not second[0].dim_value]
            self.outputs = [one.name for one in model.graph.output]
            self._convolves = any(node.op_type == "Conv" for node in model.graph.node)
            self._attends = bool(self.ragged) and _has_attention(model.graph)
            self._session()
        except ImportError:
            raise
        except Exception as error:  # those of protobuf and of onnxruntime share no other base
            raise_if_transient(error)
            raise ValueError(f"onnxruntime cannot run it: {error}") from error

    def _session(self) -> Any:
        if (threads := torch.get_num_threads()) not in self._sessions:
            self._sessions[threads] = (self._convolves and _trunk_of(self.content)) or session_of(
                self.content
            )
        return self._sessions[threads]

    @property
    def resumes(self) -> bool:
        return any(name.startswith(STATE) for name in self.inputs)

    def on_arrays(self, feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        """All its outputs, with none of the time that tensors take."""
        session, largest = self._session(), max(feeds.values(), key=lambda array: array.nbytes)
        pairs = feeds[self.ragged[0]].shape[1] ** 2 if self._attends else 0
        if largest.nbytes <= CALL_BYTES and pairs * len(largest) <= CALL_PAIRS:
            return session.run(self.outputs, feeds)
        size = max(min(CALL_BYTES * len(largest) // largest.nbytes, CALL_PAIRS // max(pairs, 1)), 1)
        run = partial(run_and_release, session) if pairs > CALL_PAIRS else session.run
        parts = (
            run(self.outputs, {name: array[start : start + size] for name, array in feeds.items()})
            for start in range(0, len(largest), size)
        )
        return list(map(np.concatenate, zip(*parts, strict=True)))

    def forward(self, x: Batch) -> Tensor:
        """Alone, it runs the models before it too."""
        first = first_of(x)
        if not (n := n_rows(x)):  # some operators refuse an empty batch
            return self({name: one.new_zeros(1, *one.shape[1:]) for name, one in tensors_of(x).items()})[:0]
        relay, rows = Relay(x), np.arange(n)
        scores = [relay.scores(model, rows) for model in (*self.before, self)][-1]
        return torch.from_numpy(scores).to(
            first.device, first.dtype if first.dtype is torch.float64 else None
        )

    def get_extra_state(self) -> Tensor:
        return torch.frombuffer(bytearray(self.content), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        self._hold(state.cpu().numpy().tobytes())

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_sessions": {}}

    def saved(self) -> Saved:
        return Saved(
            {"external": self.external, "seconds": self.seconds, "padding": self.padding},
            {"onnx": self.get_extra_state()},
        )

    @classmethod
    def restored(cls, saved: Saved) -> "OnnxModel":
        data, tensors = saved
        return cls(
            tensors["onnx"].numpy().tobytes(),
            int(data["macs"]),
            bool(data["external"]),
            data.get("seconds"),
            data.get("padding"),
        )


def _has_attention(graph: Any) -> bool:
    """Whether it multiplies two matrices of which neither holds weights."""
    weights = {tensor.name for tensor in graph.initializer}
    return any(node.op_type == "MatMul" and weights.isdisjoint(node.input) for node in graph.node)


def _trunk_of(content: bytes) -> Any:
    """None where onnxruntime alone must run the model, or does so as fast."""
    import onnx

    from neuroevo.runtimes.onnx.vnni import Trunk, Unsuited

    with suppress(Unsuited):
        return Trunk(onnx.load_from_string(content))
    return None


class Relay:
    """A batch on its way through ONNX models, each of which gets some of the rows of the one before."""

    def __init__(self, batch: Batch) -> None:
        self._raw = {name: _array(tensor) for name, tensor in tensors_of(batch).items()}
        self._state: dict[str, np.ndarray] = {}
        self._rows = np.arange(0)  # of the state

    def scores(self, model: OnnxModel, rows: np.ndarray) -> np.ndarray:
        """The model's scores for the rows at these sorted positions."""
        try:
            return self._run(model, rows)
        except Exception as error:  # onnxruntime's errors share no other base
            raise_if_transient(error)
            if model.n_scores is None:
                raise
            if len(model.outputs) > 1:
                self._state = {}  # so the models that would go on from it fail too
            return np.full((len(rows), model.n_scores), np.nan, np.float32)

    def _run(self, model: OnnxModel, rows: np.ndarray) -> np.ndarray:
        feeds = {}
        for name, dtype in model.inputs.items():
            if name.startswith(STATE):
                array, places = self._state[name], self._rows.searchsorted(rows)
            else:
                array, places = self._raw[name if name in self._raw else ONLY], rows
            feeds[name] = np.ascontiguousarray(array if len(places) == len(array) else array[places], dtype)
        if model.padding:
            lengths = model.padding.lengths(self._raw)[rows]
            scores, *state = in_groups(model.on_arrays, feeds, model.ragged, lengths, model.padding)
        else:
            scores, *state = model.on_arrays(feeds)
        if state:
            self._state, self._rows = dict(zip(model.outputs[1:], state, strict=True)), rows
        return scores


def _array(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)


def _check_plain(model: Any) -> None:
    """A graph may name files for its weights, and operators that load libraries. Ours do neither."""
    for part in _parts(model):
        if part.DESCRIPTOR.name == "NodeProto" and part.domain not in ("", "ai.onnx"):
            raise ValueError(f"{part.domain}.{part.op_type} is not a standard operator")
        if part.DESCRIPTOR.name == "TensorProto" and (part.data_location or part.external_data):
            raise ValueError("it keeps weights in another file")


def _parts(message: Any) -> Iterator[Any]:
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _parts(part)
