"""`Evolution.from_module` beside EvoTorch's PGPE, and `Evolution.run` on several workers.

Install EvoTorch with `pip install --no-deps evotorch`. It imports Ray, which can call outside hosts, but its
functional PGPE never uses it. So a stand-in takes the place of Ray.
"""

import os
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock

import pandas as pd
import torch
from common import Seeds, main, show, stopwatch, take_turns
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torchvision.datasets import MNIST

from neuroevo import Evolution
from neuroevo.nets.module_population import ModulePopulation, ModuleRunner
from neuroevo.nets.weights import ModuleTemplate, WeightBatch, Weights

POPULATION = 64
BATCH = 256


class EvoTorchPGPE:
    """EvoTorch's PGPE with ClipUp, set from one radius by the rules of its authors."""

    def __init__(self, module: nn.Module, radius: float) -> None:
        sys.modules.update(dict.fromkeys(("ray", "ray.util"), MagicMock()))
        from evotorch.algorithms import functional

        self._functional = functional
        self._template = ModuleTemplate(module)
        self._runner = ModuleRunner(self._template)
        self._state = functional.pgpe(
            center_init=torch.from_numpy(self._template.weights().vector),
            radius_init=radius,
            center_learning_rate=radius / 30,
            optimizer_config={"max_speed": radius / 15},
            stdev_learning_rate=0.1,
            objective_sense="min",
        )

    def ask(self) -> ModulePopulation:
        self._asked = self._functional.pgpe_ask(self._state, popsize=POPULATION)
        return ModulePopulation(self._runner, WeightBatch(self._asked.numpy()))

    def tell(self, losses: torch.Tensor) -> None:
        self._state = self._functional.pgpe_tell(self._state, self._asked, losses)

    @property
    def best(self) -> nn.Module:
        return self._template.with_weights(Weights(self._state.optimizer_state.center.numpy()))


def speed(*, sizes: Sequence[int] = (1000, 100_000, 1_000_000), rounds: int = 9) -> None:
    """Time `ask` and `tell` for 64 members, without running the nets."""

    def generation(search: Evolution | EvoTorchPGPE) -> None:
        search.tell(torch.rand(len(search.ask())))

    rows = {}
    for size in sizes:
        module = nn.Linear(size // 100, 100, bias=False)
        arms = {name: Evolution.from_module(module, optimizer=name) for name in ("pgpe", "cma", "ga")}
        arms["EvoTorch"] = EvoTorchPGPE(module, 1.0)
        rows[size] = (
            1000 * take_turns(arms, lambda arm: stopwatch(partial(generation, arm), calls=2), rounds).median()
        )
    show("Milliseconds a generation, by parameters", rows)


def _data(data_dir: Path | None, part: str) -> tuple[torch.Tensor, ...]:
    """Return the training rows, and the validation or test rows, of MNIST or else of the 8 x 8 digits."""
    if data_dir:
        train, test = (MNIST(data_dir, train=train) for train in (True, False))
        x, y = torch.cat([train.data, test.data]) / 255, torch.cat([train.targets, test.targets])
        ends = (50_000, 60_000)
    else:
        x, y = map(torch.tensor, load_digits(return_X_y=True))
        order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
        x, y, ends = x[order].view(-1, 8, 8).float() / 16, y[order], (1100, 1400)
    held = slice(*ends) if part == "validation" else slice(ends[1], None)
    return x[: ends[0]], y[: ends[0]], x[held], y[held]


class RowReader(nn.Module):
    """An LSTM that reads an image row by row."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(side, 32, batch_first=True)
        self.head = nn.Linear(32, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(x)[0][:, -1])


def _model(kind: str, side: int) -> nn.Module:
    if kind == "lstm":
        return RowReader(side)
    if kind == "mlp":
        return nn.Sequential(nn.Flatten(), nn.Linear(side**2, 128), nn.ReLU(), nn.Linear(128, 10))
    convolution = [nn.Unflatten(1, (1, side)), nn.Conv2d(1, 8, 4, 2), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*convolution, nn.Linear(8 * (side // 2 - 1) ** 2, 10))


def accuracy(
    *,
    data_dir: Path | None = None,
    models: Sequence[str] = ("mlp", "cnn", "lstm"),
    radii: Sequence[float] = (0.25, 0.5, 1, 2, 4),
    generations: int = 300,
    seeds: Seeds = range(3),
    part: str = "test",
) -> None:
    """Train classifiers from scratch with equal evaluations, on the same batches. `--data-dir` selects MNIST.

    Both methods run their nets through neuroevo's batched call, so only the optimisers differ.
    """
    x, y, held_x, held_y = _data(data_dir, part)

    def trained(search: Evolution | EvoTorchPGPE, seed: int) -> float:
        batches = torch.randint(len(x), (generations, BATCH), generator=torch.Generator().manual_seed(seed))
        for rows in batches:
            scores = search.ask()(x[rows])
            search.tell(cross_entropy(scores.mT, y[rows].expand(len(scores), -1), reduction="none").mean(1))
        return 100 * float((search.best(held_x).argmax(1) == held_y).float().mean())

    table = {}
    for kind in models:
        runs = []
        for seed in seeds:
            torch.manual_seed(seed)
            module = _model(kind, x.shape[1])
            arms = {"neuroevo": Evolution.from_module(module, POPULATION, seed)}
            arms |= {f"EvoTorch, radius {radius}": EvoTorchPGPE(module, radius) for radius in radii}
            runs.append({name: trained(search, seed) for name, search in arms.items()})
        table[f"{kind}, {sum(map(torch.numel, module.parameters())):,}"] = pd.DataFrame(runs).median()
    show(
        f"Percent right on the {part} rows after {generations * POPULATION:,} evaluations", table, decimals=1
    )


def _slow_fitness(net: nn.Module, loops: int) -> float:
    total = 0
    for number in range(loops):
        total += number % 7
    return float(net(torch.ones(1, 4)).square().sum())


def workers(*, loops: Sequence[int] = (50_000, 500_000), evaluations: int = 640, rounds: int = 3) -> None:
    """Time whole calls of `run` with a fitness in pure Python. Under torchrun, read the first column."""

    def seconds(count: int, fitness: partial) -> float:
        start = time.perf_counter()
        Evolution(4, 2).run(fitness, evaluations, workers=count)
        return time.perf_counter() - start

    rows = {}
    for count in loops:
        fitness = partial(_slow_fitness, loops=count)
        arms = {"1 worker": 1} if "TORCHELASTIC_RUN_ID" in os.environ else {"1 worker": 1, "2 workers": 2}
        times = take_turns(arms, partial(seconds, fitness=fitness), rounds).median()
        rows[f"{count:,} loops"] = {**times, "speed-up": times.iloc[0] / times.iloc[-1]}
    show(f"Seconds for {evaluations} evaluations", rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(speed, accuracy, workers)
