"""Creating onnxruntime sessions with the options that a stage needs."""

import os
from functools import cache
from importlib import import_module
from typing import Any

import torch

from neuroevo.core.forking import keep_in_children

FATAL_ONLY = 4  # a logging level of onnxruntime


def imported(name: str) -> Any:
    """Import a module of onnxruntime. Its official builds send telemetry unless that is turned off first."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return import_module(name)


def session_of(content: bytes, can_saturate: bool = True, is_small: bool = False) -> Any:
    """Return a CPU session for a serialised model, with as many threads as PyTorch currently uses.

    `can_saturate` is False if the model's weights are known to be safe in the fastest int8 products.
    A model that `is_small` gets one thread, as waking another would take longer than its work.
    """
    onnxruntime = imported("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1 if is_small else torch.get_num_threads()
    options.log_severity_level = FATAL_ONLY
    options.add_session_config_entry("session.load_model_format", "ONNX")
    # Threads that keep spinning after a call would take the cores from the fallback.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if can_saturate and _products_saturate():
        options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    keep_in_children(session)
    return session


def run_and_release(session: Any, outputs: list[str], feeds: dict[str, Any]) -> list[Any]:
    """Run `session` on an unusually large input. Then release the memory, which it would otherwise keep."""
    options = imported("onnxruntime").RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    return session.run(outputs, feeds, options)


@cache
def _products_saturate() -> bool:
    """Return whether int8 products saturate, as they do without VNNI. Avoiding that doubles their time."""
    from onnx import ValueInfoProto, helper

    from neuroevo.runtimes.onnx.saturation import trial_nodes

    graph = helper.make_graph(trial_nodes("exact"), "saturation", [], [ValueInfoProto(name="exact")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    runtime = imported("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return not session.run(None, {})[0]
