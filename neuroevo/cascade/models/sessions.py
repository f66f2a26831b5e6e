"""onnxruntime's sessions, set up as a stage needs them."""

import ctypes
import os
from functools import cache
from importlib import import_module
from typing import Any
from weakref import WeakSet

import numpy as np
import torch

_SESSIONS = WeakSet[Any]()


def _keep_inherited() -> None:
    """A forked process can run its parent's sessions, but freeing one waits for threads that it lacks."""
    for session in _SESSIONS:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):  # Windows does not fork
    os.register_at_fork(after_in_child=_keep_inherited)


def imported(name: str) -> Any:
    """A module of onnxruntime, whose official builds report to Microsoft unless told not to beforehand."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return import_module(name)


def session_of(content: bytes) -> Any:
    """With as many threads as PyTorch now has."""
    onnxruntime = imported("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    options.add_session_config_entry("session.load_model_format", "ONNX")
    # Threads that spin on after a call would take the cores from the fallback.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.x64quantprecision", str(int(_products_saturate())))
    _SESSIONS.add(session := onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"]))
    return session


@cache
def _products_saturate() -> bool:
    """As 8-bit ones do on processors that lack VNNI. The cure doubles the time, so others are spared it."""
    from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["x", "w"], ["y"])],
        "saturation",
        [helper.make_tensor_value_info("x", TensorProto.UINT8, [8, 64])],
        [ValueInfoProto(name="y")],
        [numpy_helper.from_array(np.full((64, 64), 127, np.int8), "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    options = (runtime := imported("onnxruntime")).SessionOptions()
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return bool((session.run(None, {"x": np.full((8, 64), 255, np.uint8)})[0] != 64 * 255 * 127).any())
