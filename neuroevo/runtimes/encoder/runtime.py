"""The fused kernel for transformer encoders as a `Runtime`."""

from importlib.metadata import version
from typing import Any

from neuroevo.runtimes.encoder.support import has_instructions
from neuroevo.runtimes.onnx.options import ENCODER_KERNEL
from neuroevo.runtimes.onnx.runtime import OnnxRuntime
from neuroevo.runtimes.runtime import Compilation, Samples


class EncoderRuntime(OnnxRuntime):
    """neuroevo's own kernel for the layers of a transformer encoder, on processors with AVX-512 VNNI.

    onnxruntime runs the rest of the graph, and the whole of it on other processors.
    """

    name = ENCODER_KERNEL

    def is_available(self) -> bool:
        return has_instructions()

    def compile(self, model: Any, samples: Samples) -> Compilation:
        """Return the parts that `compress.encoders.serving.QuantiseEncoder` has made. It needs no trace."""
        return Compilation(model)

    def label(self) -> str:
        return f"{self.name} {version('neuroevo')}"
