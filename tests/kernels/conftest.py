import os

import numpy as np
import pytest
import torch

from neuroevo.cascade import compiled, module

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def interpreted(patch):
    """Serve the CPU's tensors through Triton's interpreter, in tiles so small that every loop repeats."""
    import triton.language as tl
    from triton.language.extra import libdevice

    def through_numpy(function):
        def apply(x):
            return tl.tensor(type(x.handle)(function(x.handle.data), x.handle.dtype), x.type)

        return apply

    for name in ("exp", "tanh", "sin", "cos", "log"):  # the interpreter lacks these
        patch.setattr(libdevice, name, through_numpy(getattr(np, name)))
    from neuroevo.kernels import cuda

    for name, size in {"WIDTH": 32, "CHUNK": 8, "READS": 16, "SHORT_SPAN": 16}.items():
        patch.setattr(cuda, name, size)
    patch.setattr(module, "compiled_for", compiled.OnCuda.of)


@pytest.fixture(scope="module", params=["interpreter"] if INTERPRETED else ["numba", "gpu"])
def device(request):
    """Where each back end serves."""
    if request.param == "gpu" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    pytest.importorskip("numba" if request.param == "numba" else "triton")
    with pytest.MonkeyPatch.context() as patch:
        if INTERPRETED:
            interpreted(patch)
        yield "cuda" if request.param == "gpu" else "cpu"
