"""OpenVINO as a `Runtime`."""

from functools import cache
from importlib.metadata import version

from neuroevo.runtimes.onnx.options import OPENVINO
from neuroevo.runtimes.onnx.runtime import OnnxRuntime
from neuroevo.runtimes.openvino.library import openvino


class OpenVinoRuntime(OnnxRuntime):
    """OpenVINO on a CPU. It runs the same traces as onnxruntime."""

    name = OPENVINO

    def is_available(self) -> bool:
        return _capabilities() is not None

    def precisions(self) -> tuple[str, ...]:
        return ("float32", "bfloat16") if "BF16" in (_capabilities() or ()) else ("float32",)

    def label(self) -> str:
        return f"{self.name} {version(self.name) if self.is_available() else '(not installed)'}"


@cache
def _capabilities() -> list[str] | None:
    """Return the number formats for which this processor has instructions, or None without OpenVINO."""
    try:
        return openvino().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    except (ImportError, RuntimeError):  # the latter if it has no plugin for this processor
        return None
