"""A model that onnxruntime runs on the CPU."""

import os
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from neuroevo.cascade.models.protocol import Saved, TorchModel


def imported(name: str) -> Any:
    """A module of onnxruntime, whose official builds report to Microsoft unless told not to beforehand."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return import_module(name)


class OnnxModel(TorchModel):
    """`[N, ...]` to `[N, classes]` scores, by a serialised ONNX graph. It gives no gradient.

    An `external` one is a copy of the fallback, and like that reads the task's raw input.
    """

    kind = "onnx"

    def __init__(self, content: bytes, macs: int, external: bool = False) -> None:
        super().__init__()
        self.macs, self.external = macs, external
        self._hold(content)

    def _hold(self, content: bytes) -> None:
        import onnx

        model = onnx.ModelProto()
        try:
            model.ParseFromString(content)
            _check_plain(model)
            self.content, self._sessions = content, dict[int, Any]()
            self._input, self._outputs = model.graph.input[0].name, [model.graph.output[0].name]
            self._session()
        except ImportError:
            raise
        except Exception as error:  # those of protobuf and of onnxruntime share no other base
            raise ValueError(f"onnxruntime cannot run it: {error}") from error

    def _session(self) -> Any:
        """With as many threads as PyTorch now has."""
        if (threads := torch.get_num_threads()) not in self._sessions:
            onnxruntime = imported("onnxruntime")
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = threads, 4
            options.add_session_config_entry("session.load_model_format", "ONNX")
            # Threads that spin on after a call would take the cores from the fallback.
            options.add_session_config_entry("session.force_spinning_stop", "1")
            self._sessions[threads] = onnxruntime.InferenceSession(
                self.content, options, ["CPUExecutionProvider"]
            )
        return self._sessions[threads]

    def on_array(self, x: np.ndarray) -> np.ndarray:
        """In float32, with none of the time that tensors take."""
        return self._session().run(self._outputs, {self._input: x})[0]

    def forward(self, x: Tensor) -> Tensor:
        rows = x.float().contiguous().numpy(force=True)
        # Some operators refuse an empty batch.
        scores = self.on_array(rows if len(rows) else np.zeros((1, *rows.shape[1:]), np.float32))
        return torch.from_numpy(scores[: len(rows)]).to(x.device, x.dtype)

    def get_extra_state(self) -> Tensor:
        return torch.frombuffer(bytearray(self.content), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        self._hold(state.cpu().numpy().tobytes())

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_sessions": {}}

    def saved(self) -> Saved:
        return Saved({"external": self.external}, {"onnx": self.get_extra_state()})

    @classmethod
    def restored(cls, saved: Saved) -> "OnnxModel":
        data, tensors = saved
        return cls(tensors["onnx"].numpy().tobytes(), int(data["macs"]), bool(data["external"]))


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
