"""onnxruntime as a `Runtime`."""

from copy import copy
from typing import Any

import torch

from neuroevo.runtimes.chains import link
from neuroevo.runtimes.onnx.options import ONNXRUNTIME
from neuroevo.runtimes.runtime import Compilation, Runtime, Samples


class OnnxRuntime(Runtime):
    """onnxruntime on a CPU. Narrow int8 convolutions run in the VNNI kernel, which gives the same bits."""

    name = ONNXRUNTIME
    differentiable = False

    def compile(self, model: Any, samples: Samples) -> Compilation:
        """Trace `model`, and check the trace at many batch sizes and lengths. This may raise any error."""
        from neuroevo.runtimes.onnx.trace import Trace  # onnx is slow to import

        trace = Trace(model, samples)
        trace.check(model)
        return trace

    def for_timing(self, model: Any) -> Any:
        if torch.get_num_threads() == 1:
            return model
        # Otherwise the model would keep a one-thread session, and its memory. A copy has its own sessions.
        parts = list(map(copy, (*model.before, model)))
        link(parts)
        return parts[-1]

    def label(self) -> str:
        from neuroevo.runtimes.onnx.sessions import imported

        # Several distributions, such as onnxruntime-gpu, provide this module.
        return f"{self.name} {imported(self.name).__version__}"
