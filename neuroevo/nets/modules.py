"""Graphs as torch modules."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from neuroevo.core.errors import InputError
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.nets.schedule import Schedule
from neuroevo.nets.structured import Structured


class _Run(torch.autograd.Function):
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


class PopulationNet(Structured):
    """Different topologies in one pass: `[N, inputs]` to `[P, N, outputs]`.

    Its one parameter, `numbers`, holds every weight and bias in the order of execution.
    Images may come unflattened. On a CPU a member's outputs do not depend on the others, to the last bit.
    """

    _alone = False

    def __init__(self, graphs: Iterable[Graph], device: torch.device | str = "cpu") -> None:
        super().__init__()
        self._structure = batch = GraphBatch.of(graphs)
        self.n_outputs = batch.n_outputs
        self._schedule = Schedule(batch, torch.empty(0, device=device).device, self._alone)
        numbers = np.concatenate([batch.weight, batch.bias])[self._schedule.order]
        self.numbers = nn.Parameter(torch.as_tensor(numbers, dtype=torch.float32, device=device))

    @property
    def schedule(self) -> Schedule:
        if self._schedule.device != self.numbers.device:
            # The parts decide the order of `numbers`, so they stay as they were.
            self._schedule = Schedule(
                self._structure, self.numbers.device, self._alone, self._schedule.in_parts
            )
        return self._schedule

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._schedule = self.schedule  # now, or its tensors would stay on the device that was left
        return self

    def structure(self) -> list[Any]:
        batch = self._structure
        arrays = (batch.edge_starts, batch.node_starts, batch.source, batch.target, batch.activation)
        joined = np.concatenate([*arrays, self._schedule.order]).astype("<i8")
        return [int(batch.n_inputs), int(batch.n_outputs), hashlib.sha256(joined.data).hexdigest()]

    @property
    def macs(self) -> int:
        """Multiply-accumulates per sample, over all members."""
        return int(self._structure.macs.sum())

    @property
    def graphs(self) -> GraphBatch:
        """The members, with their present weights."""
        weight, bias = self.split(self.numbers)
        return replace(self._structure, weight=weight, bias=bias)

    def split(self, like_numbers: Tensor) -> list[np.ndarray]:
        """Reorder `numbers`, or its gradient, as the graphs' `weight` and `bias`."""
        natural = np.empty(len(like_numbers), dtype=np.float32)
        natural[self._schedule.order] = like_numbers.detach().cpu().numpy()
        return np.split(natural, [len(self._structure.weight)])

    def load_numbers(self, weight: np.ndarray, bias: np.ndarray) -> None:
        """Give the same topologies other weights and biases, the members' end to end."""
        natural = np.concatenate([weight.ravel(), bias.ravel()], dtype=np.float32)
        self.numbers.detach().copy_(torch.from_numpy(natural[self._schedule.order]))

    def forward(self, x: Tensor) -> Tensor:
        batch, numbers = self._structure, self.numbers
        schedule = self._schedule if self._schedule.device == numbers.device else self.schedule
        if x.ndim < 2 or x.shape[1:].numel() != batch.n_inputs:
            raise InputError(f"Expected inputs of shape [N, {batch.n_inputs}], not {list(x.shape)}.")
        x, n = x.flatten(1), x.shape[0]
        if not (numbers.requires_grad or x.requires_grad):
            outputs = schedule.forward(numbers, x)
        elif torch.is_grad_enabled():
            outputs = _Run.apply(numbers, x, schedule)
        else:  # embedding_bag prepares for a backward pass whenever its weights require a gradient
            outputs = schedule.forward(numbers.detach(), x)
        # Samples stay the innermost axis in memory, which keeps reductions over the outputs vectorised.
        return outputs.view(len(batch), batch.n_outputs, n).mT


class SparseNet(PopulationNet):
    """One graph, trainable: `[N, inputs]` to `[N, outputs]`."""

    _alone = True

    def __init__(self, graph: Graph, device: torch.device | str = "cpu") -> None:
        super().__init__([graph], device)

    @property
    def graph(self) -> Graph:
        return self.graphs[0]

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)[0]
