"""Counting the multiply-accumulates of a conventional module. Evolved nets are counted from their graphs."""

import copy

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode


def count_macs(module: nn.Module, sample: Tensor) -> int:
    """MACs per sample, for inputs like `sample[0]`. The module is left as it was."""
    # A batch of two, because the counter misses matrix-vector products.
    batch = torch.stack([sample[0], sample[0]])
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        copy.deepcopy(module).eval()(batch)
    return counter.get_total_flops() // (2 * len(batch))
