"""One step in plain torch operations: for gradients, for PyTorch's exporters, and where nothing compiles."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from neuroevo.nets.activations import SIGMOID
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.operations import OPERATIONS
from neuroevo.nets.recurrence import NONE, STATE_LIMIT, StepValues
from neuroevo.nets.topology import depths

SCOPE = {name: getattr(torch, name) for name in ("where", "exp", "tanh", "sin", "abs")}
STEPS = [[eval(f"lambda a: {step}", SCOPE) for step in steps] for steps in OPERATIONS]
STEPS[SIGMOID] = [torch.sigmoid]  # written out, its gradient is NaN far from 0


class TorchStep:
    """Values are `[values, N]`. Each run of nodes of one depth and one activation is appended in its turn."""

    def __init__(self, graphs: GraphBatch, order: np.ndarray, device: torch.device) -> None:
        step, places = StepValues.of(graphs), np.argsort(order)
        n_read, self.n_outputs = len(graphs) * step.width, graphs.n_outputs
        depth = depths(step.source, step.target, n_read + len(graphs.bias))[n_read:]
        run = 256 * depth + graphs.activation
        by_run = np.argsort(run, kind="stable")
        row = np.append(np.arange(n_read), n_read + np.argsort(by_run))
        self.runs: list[tuple[Any, ...]] = []
        for key in np.unique(run).tolist():
            nodes, edges = np.flatnonzero(run == key), np.flatnonzero(run[step.target - n_read] == key)
            targets = np.searchsorted(nodes, step.target[edges] - n_read)
            indices = places[len(graphs.weight) + nodes], places[edges], row[step.source[edges]], targets
            self.runs.append((key % 256, *(torch.as_tensor(one, device=device) for one in indices)))
        self.results = torch.as_tensor(
            np.where(step.results == NONE, len(row), row[step.results]), device=device
        )

    def __call__(self, numbers: Tensor, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        values = torch.cat([x, state], 2).transpose(1, 2).flatten(0, 1)
        for code, biases, weights, sources, targets in self.runs:
            total = numbers[biases, None].expand(-1, values.shape[1])
            if sources.numel():
                products = numbers[weights, None] * values[sources]
                total = total.scatter_add(0, targets[:, None].expand_as(products), products)
            for operation in STEPS[code]:
                total = operation(total)
            values = torch.cat([values, total])
        results = torch.cat([values, torch.zeros_like(values[:1])])[self.results].transpose(1, 2)
        y, after = results[..., : self.n_outputs], results[..., self.n_outputs :]
        return y.contiguous(), after.clamp(-STATE_LIMIT, STATE_LIMIT)
