"""A schedule's gradients, for torch."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from neuroevo.nets.schedule import Schedule


class Run(torch.autograd.Function):
    """`[N, inputs]` to `[P * outputs, N]`. Of several tiles it keeps none, and backward runs them again."""

    @staticmethod
    def forward(ctx: Any, numbers: Tensor, x: Tensor, schedule: Schedule) -> Tensor:
        ctx.save_for_backward(numbers, x)
        ctx.schedule, ctx.kept = schedule, None
        if not 0 < len(x) <= schedule.tile:
            return schedule.forward(numbers.detach(), x)
        ctx.kept = values, _ = schedule.trace(numbers.detach(), x)
        return values.index_select(0, schedule.outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        numbers, x = (tensor.detach() for tensor in ctx.saved_tensors)
        schedule, tile = ctx.schedule, ctx.schedule.tile
        for_numbers = None if len(x) else torch.zeros_like(numbers)
        for_x = torch.empty_like(x) if ctx.needs_input_grad[1] else None
        for start in range(0, len(x), tile):
            span = slice(start, start + tile)
            values, sums = ctx.kept or schedule.trace(numbers, x[span])
            delta = schedule.deltas(numbers, values, sums, upstream[:, span])
            gradient = schedule.number_gradient(values, delta)
            for_numbers = gradient if for_numbers is None else for_numbers.add_(gradient)
            if for_x is not None:
                for_x[span] = schedule.input_gradient(numbers, delta)
        return for_numbers, for_x, None
