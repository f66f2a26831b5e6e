"""Creating onnxruntime sessions with the options that a stage needs."""

import os
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from neuroevo.core.forking import keep_in_children

FATAL_ONLY = 4  # a logging level of onnxruntime


def imported(name: str) -> Any:
    """Import a module of onnxruntime. Its official builds send telemetry unless that is turned off first."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return import_module(name)


def session_of(
    source: bytes | Path, threads: int = 1, can_saturate: bool = True, saves_memory: bool = False
) -> Any:
    """Return a CPU session for a serialised model, or for the model in a file.

    Args:
        source: the model.
        threads: the threads for one call. For a small model, waking another takes longer than its work.
        can_saturate: False if the model's weights are known to be safe in the fastest int8 products.
        saves_memory: leave a file's matrices mapped, instead of copying them into a faster order.
    """
    onnxruntime = imported("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = FATAL_ONLY
    options.add_session_config_entry("session.load_model_format", "ONNX")
    # Threads that keep spinning after a call would take the cores from the fallback.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.disable_prepacking", str(int(saves_memory)))
    options.enable_mem_pattern = not saves_memory
    if can_saturate and products_saturate():
        options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    keep_in_children(session)
    return session


def run_and_release(session: Any, outputs: list[str], feeds: dict[str, Any]) -> list[Any]:
    """Run `session`, and then release the working memory, which it would otherwise keep."""
    options = imported("onnxruntime").RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    return session.run(outputs, feeds, options)


@cache
def products_saturate() -> bool:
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
