"""OpenVINO as a `Runtime`."""

from importlib.metadata import version

from neuroevo.runtimes.onnx.options import OPENVINO
from neuroevo.runtimes.onnx.runtime import OnnxRuntime
from neuroevo.runtimes.openvino.library import precisions


class OpenVinoRuntime(OnnxRuntime):
    """OpenVINO on a CPU. It runs the same traces as onnxruntime."""

    name = OPENVINO

    def is_available(self) -> bool:
        return bool(precisions())

    def precisions(self) -> tuple[str, ...]:
        return precisions()

    def label(self) -> str:
        return f"{self.name} {version(self.name) if self.is_available() else '(not installed)'}"
