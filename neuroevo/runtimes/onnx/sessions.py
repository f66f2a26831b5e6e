"""onnxruntime's sessions, set up as a stage needs them."""

import os
from functools import cache
from importlib import import_module
from typing import Any

import torch

from neuroevo.core.forking import keep_in_children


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
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    keep_in_children(session)
    return session


def run_and_release(session: Any, outputs: list[str], feeds: dict[str, Any]) -> list[Any]:
    """Run `session` on an unusually large input. Otherwise it would keep that much memory for good."""
    options = imported("onnxruntime").RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    return session.run(outputs, feeds, options)


@cache
def _products_saturate() -> bool:
    """As 8-bit ones do on processors that lack VNNI. The cure doubles the time, so others are spared it."""
    from onnx import ValueInfoProto, helper

    from neuroevo.runtimes.onnx.saturation import trial_nodes

    graph = helper.make_graph(trial_nodes("exact"), "saturation", [], [ValueInfoProto(name="exact")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    options = (runtime := imported("onnxruntime")).SessionOptions()
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return not session.run(None, {})[0]
