"""Batch normalisation over the rows of all ranks. PyTorch's SyncBatchNorm works only on CUDA."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


@contextmanager
def shared_statistics(network: nn.Module, group: Any) -> Iterator[None]:
    """Inside the block, the BatchNorm2d layers of `network` use the rows of all ranks of `group`.

    The network then trains as it would on the whole batch in one process.
    """
    layers = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)]
    for layer in layers:
        vars(layer)["forward"] = partial(_normalised, layer, group)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


class _SumOverRanks(torch.autograd.Function):
    """A differentiable sum over ranks. Every rank's loss depends on it, so its gradient is summed too."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = part.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(upstream, ctx.group), None


def _normalised(layer: Any, group: Any, x: Tensor) -> Tensor:
    """Normalise this rank's `[N, channels, height, width]` part of the batch, which may be empty."""
    if not layer.training:
        return nn.BatchNorm2d.forward(layer, x)
    axes = (0, 2, 3)
    totals = _SumOverRanks.apply(torch.cat([x.sum(axes), x.new_tensor([x[:, 0].numel()])]), group)
    count = totals[-1].detach()
    mean = totals[:-1] / count
    centred = x - mean[:, None, None]
    variance = _SumOverRanks.apply(centred.square().sum(axes), group) / count
    with torch.no_grad():
        layer.running_mean.lerp_(mean, layer.momentum)
        layer.running_var.lerp_(variance * count / (count - 1), layer.momentum)
        layer.num_batches_tracked += 1
    gain = layer.weight * (variance + layer.eps).rsqrt()
    return centred * gain[:, None, None] + layer.bias[:, None, None]
