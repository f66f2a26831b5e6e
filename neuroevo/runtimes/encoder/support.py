"""Finding out whether the fused kernel can run on this machine."""

from functools import cache

from neuroevo.core.jit import compiled_module


@cache
def has_instructions() -> bool:
    """Return whether numba can compile the kernel for this processor."""
    vectors = compiled_module("neuroevo.kernels.encoder_vectors")
    return vectors is not None and vectors.is_supported()
