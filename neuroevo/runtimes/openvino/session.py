"""A session that runs an ONNX graph in OpenVINO on the CPU."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from neuroevo.core.forking import keep_in_children
from neuroevo.runtimes.openvino.library import openvino, precisions
from neuroevo.runtimes.openvino.rewrites import add_index_check, fuse_hard_sigmoids

PRECISION_HINTS = {"float32": "f32", "bfloat16": "bf16"}


class OpenVinoSession:
    """Runs a model like an onnxruntime session. Calls from several threads take turns.

    The model is compiled on first use: with fixed shapes, which is fastest, for a single row and for
    `call_rows` rows, and otherwise for batches of any shape. In bfloat16 the last layer still adds and
    writes in float32, so scores do not tie.

    Args:
        source: the serialised ONNX graph, or its file.
        precision: the number format of the graph's float layers, a key of `PRECISION_HINTS`.
        threads: the number of threads for one call.
        call_rows: the rows in most calls, if that is known.

    Raises:
        ImportError: if OpenVINO is not installed.
    """

    def __init__(
        self, source: bytes | Path, precision: str, threads: int, call_rows: int | None = None
    ) -> None:
        self._library = openvino()
        # A core keeps the threads of freed models for later ones. In a forked process those threads do not
        # exist, and compiling would wait for them forever. So the core is freed together with this model.
        self._core = self._library.Core()
        self._model = self._core.read_model(source)
        fuse_hard_sigmoids(self._model)
        self._checks_indices = add_index_check(self._model)
        self._inputs = [port.get_node().get_friendly_name() for port in self._model.inputs]
        self._row_shapes = [port.get_partial_shape()[1:] for port in self._model.inputs]
        self._fixed_counts = {1, call_rows} if all(shape.is_static for shape in self._row_shapes) else set()
        self._is_supported = precision in precisions()
        self._settings = {
            "INFERENCE_PRECISION_HINT": PRECISION_HINTS[precision],
            "INFERENCE_NUM_THREADS": threads,
            "NUM_STREAMS": 1,
            "ENABLE_CPU_PINNING": False,  # it would tie the caller's thread to one core
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,  # only what the graph itself rounds may be in int8
        }
        self._requests: dict[int | None, Any] = {}  # by their fixed number of rows
        self._lock = threading.Lock()
        keep_in_children(self)

    def run(self, outputs: Sequence[str], feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        """Return all the `outputs` of the graph, for contiguous inputs by name."""
        tensor = self._library.Tensor
        arrays = [feeds[name] if feeds[name].flags.writeable else feeds[name].copy() for name in self._inputs]
        tensors = {number: tensor(array, shared_memory=True) for number, array in enumerate(arrays)}
        count = len(arrays[0]) if len(arrays[0]) in self._fixed_counts else None
        with self._lock:
            if count not in self._requests:
                self._requests[count] = self._compiled(count)
            results = list(self._requests[count].infer(tensors, False, False).values())
        if self._checks_indices and not results.pop():
            raise IndexError("An index is outside its embedding table.")
        return results

    def _compiled(self, count: int | None) -> Any:
        """Return the base class of an `InferRequest`. The subclass spends 16 µs on converting arguments."""
        if not self._is_supported:  # OpenVINO would return nonsense
            raise ValueError("This processor has no bfloat16 instructions.")
        model = self._model
        if count:
            model = model.clone()
            shapes = (self._library.PartialShape([count, *shape.to_shape()]) for shape in self._row_shapes)
            model.reshape(dict(enumerate(shapes)))
        request = self._core.compile_model(model, "CPU", self._settings).create_infer_request()
        return super(self._library.InferRequest, request)
