"""A session that runs an ONNX graph in OpenVINO on the CPU."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from neuroevo.core.forking import keep_in_children
from neuroevo.runtimes.openvino.library import openvino
from neuroevo.runtimes.openvino.rewrites import add_index_check, fuse_hard_sigmoids

PRECISION_HINTS = {"float32": "f32", "bfloat16": "bf16"}


class OpenVinoSession:
    """Runs a model like an onnxruntime session. Calls from several threads take turns.

    The model is compiled on first use: for single rows of a fixed shape, which is the fastest form, or for
    batches of any shape. In bfloat16 the last layer still adds and writes in float32, so scores do not tie.

    Args:
        content: the serialised ONNX graph.
        precision: the number format of the graph's float layers, a key of `PRECISION_HINTS`.
        threads: the number of threads for one call.
    """

    def __init__(self, content: bytes, precision: str, threads: int) -> None:
        self._library = openvino()
        # A core keeps the threads of freed models for later ones. In a forked process those threads do not
        # exist, and compiling would wait for them forever. So the core is freed together with this model.
        self._core = self._library.Core()
        self._model = self._core.read_model(content)
        fuse_hard_sigmoids(self._model)
        self._checks_indices = add_index_check(self._model)
        self._inputs = [port.get_node().get_friendly_name() for port in self._model.inputs]
        self._row_shapes = [port.get_partial_shape()[1:] for port in self._model.inputs]
        self._has_fixed_rows = all(shape.is_static for shape in self._row_shapes)
        self._settings = {
            "INFERENCE_PRECISION_HINT": PRECISION_HINTS[precision],
            "INFERENCE_NUM_THREADS": threads,
            "NUM_STREAMS": 1,
            "ENABLE_CPU_PINNING": False,  # it would tie the caller's thread to one core
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,  # only what the graph itself rounds may be in int8
        }
        self._requests: dict[bool, Any] = {}  # by whether they are for single rows
        self._lock = threading.Lock()
        keep_in_children(self)

    def run(self, outputs: Sequence[str], feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        """Return all the `outputs` of the graph, for contiguous inputs by name."""
        tensor = self._library.Tensor
        arrays = [feeds[name] if feeds[name].flags.writeable else feeds[name].copy() for name in self._inputs]
        tensors = {number: tensor(array, shared_memory=True) for number, array in enumerate(arrays)}
        is_single = self._has_fixed_rows and len(arrays[0]) == 1
        with self._lock:
            if is_single not in self._requests:
                self._requests[is_single] = self._compiled(is_single)
            results = list(self._requests[is_single].infer(tensors, False, False).values())
        if self._checks_indices and not results.pop():
            raise IndexError("An index is outside its embedding table.")
        return results

    def _compiled(self, for_single_rows: bool) -> Any:
        """Return the base class of an `InferRequest`. The subclass spends 16 µs on converting arguments."""
        model = self._model
        if for_single_rows:
            model = model.clone()
            shapes = (self._library.PartialShape([1, *shape.to_shape()]) for shape in self._row_shapes)
            model.reshape(dict(enumerate(shapes)))
        request = self._core.compile_model(model, "CPU", self._settings).create_infer_request()
        return super(self._library.InferRequest, request)
