"""Large sparse products on a GPU. A Triton kernel is faster than `embedding_bag`, with equal results."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

# A smaller product takes no longer than its launch, and is not worth the seconds that compiling takes.
MIN_SAMPLES = 512
MIN_MACS = 2**25


def cuda_product(columns: Tensor, offsets: Tensor, weights: Tensor, dense: Tensor) -> Tensor | None:
    """Multiply a CSR matrix by `dense`, `[columns, samples]`. Return None to leave it to `embedding_bag`."""
    large = dense.shape[1] >= MIN_SAMPLES and len(columns) * dense.shape[1] >= MIN_MACS
    if not large or dense.dtype != torch.float32 or (product := _kernel(dense.device)) is None:
        return None
    with torch.cuda.device(dense.device):
        return product(columns, offsets, weights.contiguous(), dense.contiguous())


@cache
def _kernel(device: torch.device) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor] | None:
    """Return the kernel, or None if Triton is missing, has no C compiler or does not support the GPU.

    Only a trial run shows which is the case.
    """
    index = torch.arange(2, dtype=torch.int32, device=device)
    ones = torch.ones(1, MIN_SAMPLES, device=device)
    try:
        from neuroevo.nets.triton_kernel import product

        with torch.cuda.device(device):
            product(index[:1], index, ones[0], ones)
    except Exception:
        return None
    return product
