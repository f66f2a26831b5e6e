"""Importing OpenVINO in such a way that it sends no telemetry."""

import sys
import threading
from functools import cache
from importlib import import_module
from typing import Any

# Importing this package sends an event to Google Analytics, and writes an id into the home folder. It is
# OpenVINO's only user of `openvino-telemetry`, and a runtime that reads ONNX does not need it.
CONVERTER = "openvino.tools.ovc"
_IMPORTING = threading.Lock()


def openvino() -> Any:
    """Return the module `openvino`. If the program has not imported it yet, leave out its model converter.

    The program's own code can still use the converter, which is then imported as usual.
    """
    with _IMPORTING:
        if "openvino" in sys.modules:
            return import_module("openvino")
        modules: dict[str, Any] = sys.modules
        modules[CONVERTER] = None  # its import then fails, which OpenVINO allows for
        try:
            module: Any = import_module("openvino")
        finally:
            del modules[CONVERTER]
        module.__getattr__ = _converter_on_demand
        return module


@cache
def precisions() -> tuple[str, ...]:
    """Return the floating-point formats that OpenVINO has on this processor, or none if it does not work."""
    try:
        capabilities = openvino().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    except (ImportError, RuntimeError):  # the latter if it has no plugin for this processor
        return ()
    return ("float32", "bfloat16") if "BF16" in capabilities else ("float32",)


def _converter_on_demand(name: str) -> Any:
    if name not in ("convert_model", "tools"):
        raise AttributeError(f"module 'openvino' has no attribute {name!r}")
    converter = import_module(CONVERTER)
    return converter.convert_model if name == "convert_model" else import_module("openvino.tools")
