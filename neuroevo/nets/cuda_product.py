"""Large sparse products on a card, where a Triton kernel is faster than embedding_bag, with the same bits."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

# A smaller product takes no longer than its launch, and would not repay the seconds of compiling.
MIN_SAMPLES, MIN_MACS = 512, 2**25


def cuda_product(columns: Tensor, offsets: Tensor, weights: Tensor, dense: Tensor) -> Tensor | None:
    """A CSR matrix times `dense`, `[columns, samples]`; None where embedding_bag should do it."""
    large = dense.shape[1] >= MIN_SAMPLES and len(columns) * dense.shape[1] >= MIN_MACS
    if not large or dense.dtype != torch.float32 or (product := _kernel(dense.device)) is None:
        return None
    with torch.cuda.device(dense.device):
        return product(columns, offsets, weights.contiguous(), dense.contiguous())


@cache
def _kernel(device: torch.device) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor] | None:
    """None if Triton is absent, lacks a C compiler or does not know the card. Only a trial shows that."""
    index, ones = torch.arange(2, dtype=torch.int32, device=device), torch.ones(1, MIN_SAMPLES, device=device)
    try:
        from neuroevo.nets.triton_kernel import product

        with torch.cuda.device(device):
            product(index[:1], index, ones[0], ones)
    except Exception:
        return None
    return product
