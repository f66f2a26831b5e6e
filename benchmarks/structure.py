"""Parity, the multiplexer and a sparse XOR: what the search over topologies earns over a fixed layer.

The controls are one layer of 12 nodes, whose weights `Evolution.from_module` evolves with CMA-ES. The tanh
layer has the best of seven settings on parity with other seeds, and the sine layer has those of the default's
wide layers. The loss is the mean squared error, and a task is solved when every output is within 0.5 of its
target. A run that reaches `--cap` counts with what it has spent.
"""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Literal

import pandas as pd
import torch
from common import Seeds, main, show
from torch import nn

from neuroevo import Evolution
from neuroevo.evolve.neat.founding import WIDE_OUTPUT_STEP, WIDE_SPREAD

WIDTH = 12
EDGE_PENALTY = 0.002
XOR_EVALUATIONS = 10_000


class Sine(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.sin()


def truth_table(task: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Return all rows of bits, and the target of each."""
    width = {"parity": 6, "multiplexer": 11, "xor": 8}[task]
    bits = torch.tensor(list(itertools.product([0, 1], repeat=width)))
    if task == "multiplexer":
        address = bits[:, :3] @ torch.tensor([4, 2, 1])
        return bits.float(), bits[torch.arange(len(bits)), 3 + address].float()
    return bits.float(), (bits if task == "parity" else bits[:, [2, 5]]).sum(1) % 2.0


def fixed_layer(
    n_inputs: int, seed: int, activation: nn.Module, spreads: tuple[float, float], step: float
) -> Evolution:
    """`spreads` are the first deviations of the sums into the hidden nodes and into the output."""
    torch.manual_seed(seed)
    layer = nn.Sequential(nn.Linear(n_inputs, WIDTH), activation, nn.Linear(WIDTH, 1))
    for parameter in layer[0].parameters():
        nn.init.normal_(parameter, std=spreads[0] / math.sqrt(n_inputs + 1))
    for parameter in layer[2].parameters():
        nn.init.normal_(parameter, std=spreads[1] / math.sqrt(WIDTH))
    return Evolution.from_module(layer, population=32, seed=seed, optimizer="cma", step=step)


METHODS = {
    "default": lambda n_inputs, seed: Evolution(n_inputs, 1, seed=seed),
    "tanh": partial(fixed_layer, activation=nn.Tanh(), spreads=(3, 0.6), step=0.3),
    "sine": partial(fixed_layer, activation=Sine(), spreads=(WIDE_SPREAD, WIDE_OUTPUT_STEP), step=1),
}


def solve(search: Evolution, x: torch.Tensor, y: torch.Tensor, cap: int) -> dict[str, float]:
    solved = False
    while not solved and search.evaluations < cap:
        errors = search.ask()(x)[..., 0] - y
        search.tell(errors.square().mean(1))
        solved = bool(errors.abs().amax(1).min() < 0.5)
    return {"solved": solved, "evaluations": search.evaluations}


def shrink(search: Evolution, x: torch.Tensor, y: torch.Tensor) -> dict[str, float]:
    """Search with a penalty for each edge, which is a constant for a fixed layer."""
    fixed_edges = WIDTH * (x.shape[1] + 1)
    while search.evaluations < XOR_EVALUATIONS:
        nets = search.ask()
        edges = nets.graphs.macs if hasattr(nets, "graphs") else fixed_edges
        search.tell((nets(x)[..., 0] - y).square().mean(1).numpy() + EDGE_PENALTY * edges)
    best = search.best
    return {
        "solved": bool((best(x)[:, 0] - y).abs().max() < 0.5),
        "edges": getattr(best, "macs", fixed_edges),
    }


def compare(
    *,
    tasks: Sequence[Literal["parity", "multiplexer", "xor"]] = ("parity", "multiplexer", "xor"),
    methods: Sequence[Literal[*METHODS]] = tuple(METHODS),
    seeds: Seeds = range(9),
    cap: int = 40_000,
) -> None:
    for task, low in itertools.product(tasks, (-1, 0)):
        bits, y = truth_table(task)
        x = low + (1 - low) * bits
        table = pd.DataFrame(
            {"method": name} | (shrink(search, x, y) if task == "xor" else solve(search, x, y, cap))
            for seed in seeds
            for name, search in ((name, METHODS[name](x.shape[1], seed)) for name in methods)
        )
        figures = {"solved": "sum", table.columns[-1]: ["median", "max"]}
        show(
            f"{task}, inputs of {low} and 1, {len(seeds)} seeds",
            table.groupby("method", sort=False).agg(figures),
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(compare)
