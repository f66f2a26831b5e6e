"""Evaluators: graphs in, a loss for each out. Designers and gradient-free tuners need know no more."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from neuroevo.core.errors import InputError
from neuroevo.core.ranks import Ranks
from neuroevo.data.rows import Rows
from neuroevo.evolve.fitness import Fitness
from neuroevo.evolve.objectives import Objective
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.modules import PopulationNet
from neuroevo.train.sampler import Minibatch, Sampler
from neuroevo.train.trainer import EvaluationCounter, Net, Trainer

MAX_OUTPUT_VALUES = 2**21  # a larger population is scored in chunks
# So is one with much work, for ranks to share. A chunk copies the inputs, so it needs edges to repay that.
CHUNK_MACS, CHUNK_EDGES_PER_INPUT = 2**26, 16
CARD_OUTPUT_VALUES = 2**27  # a card takes far larger chunks, as each costs an upload
MAX_DRAWN_VALUES = 2**26

Sample = Callable[[Net], np.ndarray]  # a compiled population's `[P]` losses, always on the same cases


class Evaluator(Protocol):
    device: torch.device
    ranks: Ranks

    def samples(
        self,
        count: int,
        size: int,
        rng: np.random.Generator,
        graphs: GraphBatch | None = None,
        final: bool = False,
    ) -> Sequence[Sample]:
        """About `count` samples of `size` training cases, good until the next call; one, if all are alike.

        They are cheaper if meant only for the topologies of `graphs`. `final` ones score as validation does.
        """

    def validation_losses(self, graphs: GraphBatch) -> np.ndarray:
        """`[P]`, on cases that nothing was fitted to."""


@dataclass(frozen=True)
class RowSample:
    rows: Minibatch
    objective: Objective
    counter: EvaluationCounter

    def __call__(self, net: Net) -> np.ndarray:
        with torch.no_grad():
            return score(self.objective, self.counter.run(net, self.rows.x), self.rows.y)


class RowEvaluator:
    """Rows with an objective. A population is shared among `ranks`, and scores the same on any number."""

    def __init__(
        self, sampler: Sampler, validation: Rows, fitness: Fitness, ranks: Ranks | None = None
    ) -> None:
        self.sampler, self.fitness = sampler, fitness
        self.ranks, self.device = ranks or Ranks(), sampler.device
        self.validation = Minibatch(sampler.scaled(validation.x), validation.y)
        self.counter = EvaluationCounter()
        self.trainer = Trainer(sampler, fitness.objective.surrogate, self.counter)

    def samples(
        self,
        count: int,
        size: int,
        rng: np.random.Generator,
        graphs: GraphBatch | None = None,
        final: bool = False,
    ) -> list[RowSample]:
        room = MAX_DRAWN_VALUES // (size * self.sampler.train.x[0].numel())
        count = max(2, min(count, room)) if self.sampler.draws_vary(size) else 1
        objective = self.fitness.judge if final else self.fitness.objective
        return [
            RowSample(rows, objective, self.counter) for rows in self.sampler.draws(count, size, rng, graphs)
        ]

    def validation_losses(self, graphs: GraphBatch) -> np.ndarray:
        return self.losses(graphs, self.validation, self.fitness.judge)

    def priced_losses(self, graphs: GraphBatch, rows: Minibatch) -> np.ndarray:
        """What selection minimises."""
        fitness = self.fitness
        losses = self.losses(graphs, rows, fitness.objective) + fitness.mac_price * graphs.macs
        return losses + fitness.input_price * graphs.n_inputs_read if fitness.input_price else losses

    @torch.no_grad()
    def losses(self, graphs: GraphBatch, rows: Minibatch, objective: Objective) -> np.ndarray:
        chunks = _chunks(graphs, len(rows.x), self.device, self.ranks.size)

        def on_device(chunk: np.ndarray) -> Tensor:
            net = PopulationNet(graphs.take(chunk) if len(chunks) > 1 else graphs, self.device)
            return _sound_losses(objective, self.counter.run(net, rows.x), rows.y)

        def scored(share: list[int]) -> list[np.ndarray]:
            """The host waits once, for the whole share."""
            losses = [on_device(chunks[index]) for index in share]
            return np.split(torch.cat(losses).cpu().numpy(), np.cumsum(list(map(len, losses)))[:-1])

        return np.concatenate(self.ranks.map_shares(scored, [graphs.sizes[chunk].sum() for chunk in chunks]))


def _chunks(graphs: GraphBatch, rows: int, device: torch.device, n_ranks: int) -> list[np.ndarray]:
    """On the CPU they never depend on the number of ranks, and so neither does any rounding."""
    on_cpu = device.type == "cpu"
    members = max(1, (MAX_OUTPUT_VALUES if on_cpu else CARD_OUTPUT_VALUES) // (rows * graphs.n_outputs))
    edges = max(CHUNK_MACS // rows, CHUNK_EDGES_PER_INPUT * graphs.n_inputs)
    count = max(-(-len(graphs) // members), len(graphs.weight) // edges if on_cpu else n_ranks)
    even = count + count % 2 if count > 1 and on_cpu else count
    return np.array_split(np.arange(len(graphs)), min(even, len(graphs)))


def _sound_losses(objective: Callable[[Tensor, Tensor], Tensor], outputs: Tensor, targets: Tensor) -> Tensor:
    losses = objective(outputs, targets).double()
    if losses.shape != outputs.shape[:1]:
        raise InputError(
            f"Expected one loss for each of {len(outputs)} nets, not shape {tuple(losses.shape)}."
        )
    return losses.masked_fill(losses.isnan() | ~outputs.sum((1, 2)).isfinite(), torch.inf)


def score(objective: Callable[[Tensor, Tensor], Tensor], outputs: Tensor, targets: Tensor) -> np.ndarray:
    """`[P]` losses, in which a net with a NaN loss or a non-finite output ranks last."""
    return _sound_losses(objective, outputs, targets).cpu().numpy()
