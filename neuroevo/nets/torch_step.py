"""One step in plain PyTorch: for gradients, for exporters, and for machines without a compiler."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from neuroevo.nets.activation_codes import FIRST_OWN, N_CODES, OWN, SIGMOID
from neuroevo.nets.activations import name_of_code
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.operations import OPERATIONS
from neuroevo.nets.recurrence import NONE, STATE_LIMIT, StepValues
from neuroevo.nets.topology import depths

SCOPE = {name: getattr(torch, name) for name in ("where", "exp", "tanh", "sin", "abs")}
STEPS = [[eval(f"lambda a: {step}", SCOPE) for step in steps] for steps in OPERATIONS]
STEPS[SIGMOID] = [torch.sigmoid]  # the gradient of the written-out formula is NaN far from 0


class TorchStep:
    """Computes a population's step in a matrix `[values, N]`, which starts as the inputs and states.

    Nodes are grouped into runs of one depth and one activation, and each run appends its rows to the matrix.
    """

    def __init__(self, graphs: GraphBatch, order: np.ndarray, device: torch.device) -> None:
        step = StepValues.of(graphs)
        places = np.argsort(order)
        n_read = len(graphs) * step.width
        self.n_outputs = graphs.n_outputs
        depth = depths(step.source, step.target, n_read + len(graphs.bias))[n_read:]
        run = N_CODES * depth + graphs.activation
        by_run = np.argsort(run, kind="stable")
        row = np.append(np.arange(n_read), n_read + np.argsort(by_run))
        self.runs: list[tuple[Any, ...]] = []
        for key in np.unique(run).tolist():
            nodes = np.flatnonzero(run == key)
            edges = np.flatnonzero(run[step.target - n_read] == key)
            targets = np.searchsorted(nodes, step.target[edges] - n_read)
            indices = places[len(graphs.weight) + nodes], places[edges], row[step.source[edges]], targets
            self.runs.append((key % N_CODES, *(torch.as_tensor(index, device=device) for index in indices)))
        results = np.where(step.results == NONE, len(row), row[step.results])  # the last row holds zeros
        self.results = torch.as_tensor(results, device=device)

    def __call__(self, numbers: Tensor, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs and the next state. Like `x` and `state`, they are `[P, N, values]`."""
        values = torch.cat([x, state], 2).transpose(1, 2).flatten(0, 1)
        for code, biases, weights, sources, targets in self.runs:
            total = numbers[biases, None].expand(-1, values.shape[1])
            if sources.numel():
                products = numbers[weights, None] * values[sources]
                total = total.scatter_add(0, targets[:, None].expand_as(products), products)
            if code >= FIRST_OWN:
                total = OWN[name_of_code(code)](total.clone())
            else:
                for operation in STEPS[code]:
                    total = operation(total)
            values = torch.cat([values, total])
        results = torch.cat([values, torch.zeros_like(values[:1])])[self.results].transpose(1, 2)
        y, after = results[..., : self.n_outputs], results[..., self.n_outputs :]
        return y.contiguous(), after.clamp(-STATE_LIMIT, STATE_LIMIT)
