"""Evaluators turn graphs into losses, so that designers and gradient-free tuners need not know about the
data.
"""

import math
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

MAX_OUTPUT_VALUES = 2**21  # on a CPU, a population with more output values than this is scored in chunks
GPU_OUTPUT_VALUES = 2**27  # a GPU takes much larger chunks, because each chunk needs an upload
CHUNK_MACS = 2**26  # a population with more work than this is split too, so that ranks can share it
CHUNK_EDGES_PER_INPUT = 16  # each chunk duplicates the inputs, so it needs enough edges to be worth that
MAX_DRAWN_VALUES = 2**26  # the most input values in all the samples of one call

# Maps a compiled population to its [P] losses, always on the same cases.
Sample = Callable[[Net], np.ndarray]


class Evaluator(Protocol):
    """What a gradient-free tuner may ask for. Losses are `[P]` arrays, and lower is better."""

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
        """Draw samples of training cases. Each is a function from a `PopulationNet` to its losses.

        Args:
            count: The number of samples wanted. There may be fewer, and there is only one if all would be
                equal.
            size: The most cases in a sample.
            rng: The source of the random draws.
            graphs: If given, the samples are cheaper to draw, but are valid only for these topologies.
            final: Whether to score with the objective of validation.

        Returns:
            The samples, which stay valid until the next call.
        """

    def validation_losses(self, graphs: GraphBatch) -> np.ndarray:
        """Return the `[P]` losses on cases that no net was fitted to."""


@dataclass(frozen=True)
class RowSample:
    """A `Sample` of training rows."""

    rows: Minibatch
    objective: Objective
    counter: EvaluationCounter

    def __call__(self, net: Net) -> np.ndarray:
        with torch.no_grad():
            return score(self.objective, self.counter.run(net, self.rows.x), self.rows.y)


class RowEvaluator:
    """An `Evaluator` on rows of data. It shares a population among `ranks`, with the same result on any
    number.
    """

    def __init__(
        self, sampler: Sampler, validation: Rows, fitness: Fitness, ranks: Ranks | None = None
    ) -> None:
        self.sampler = sampler
        self.fitness = fitness
        self.ranks = ranks or Ranks()
        self.device = sampler.device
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
        batches = self.sampler.draws(count, size, rng, graphs)
        return [RowSample(rows, objective, self.counter) for rows in batches]

    def validation_losses(self, graphs: GraphBatch) -> np.ndarray:
        return self.losses(graphs, self.validation, self.fitness.judge)

    def penalized_losses(self, graphs: GraphBatch, rows: Minibatch) -> np.ndarray:
        """Return what selection minimises: the `[P]` losses plus the penalties for edges and inputs."""
        fitness = self.fitness
        losses = self.losses(graphs, rows, fitness.objective) + fitness.mac_penalty * graphs.macs
        return losses + fitness.input_penalty * graphs.n_inputs_read if fitness.input_penalty else losses

    @torch.no_grad()
    def losses(self, graphs: GraphBatch, rows: Minibatch, objective: Objective) -> np.ndarray:
        """Return the `[P]` losses of the graphs on these rows. A large population is scored in chunks."""
        chunks = _chunks(graphs, len(rows.x), self.device, self.ranks.size)

        def on_device(chunk: np.ndarray) -> Tensor:
            net = PopulationNet(graphs.take(chunk) if len(chunks) > 1 else graphs, self.device)
            return _checked_losses(objective, self.counter.run(net, rows.x), rows.y)

        def scored(share: list[int]) -> list[np.ndarray]:
            """Score the chunks of this rank, and wait for the device only once."""
            losses = [on_device(chunks[index]) for index in share]
            return np.split(torch.cat(losses).cpu().numpy(), np.cumsum(list(map(len, losses)))[:-1])

        return np.concatenate(self.ranks.map_shares(scored, [graphs.sizes[chunk].sum() for chunk in chunks]))


def _chunks(graphs: GraphBatch, rows: int, device: torch.device, n_ranks: int) -> list[np.ndarray]:
    """Split the indices of the graphs into chunks.

    On a CPU the chunks do not depend on the number of ranks, so neither does any rounding.
    """
    on_cpu = device.type == "cpu"
    members = max(1, (MAX_OUTPUT_VALUES if on_cpu else GPU_OUTPUT_VALUES) // (rows * graphs.n_outputs))
    edges = max(CHUNK_MACS // rows, CHUNK_EDGES_PER_INPUT * graphs.n_inputs)
    count = max(math.ceil(len(graphs) / members), len(graphs.weight) // edges if on_cpu else n_ranks)
    even = count + count % 2 if count > 1 and on_cpu else count
    return np.array_split(np.arange(len(graphs)), min(even, len(graphs)))


def _checked_losses(
    objective: Callable[[Tensor, Tensor], Tensor], outputs: Tensor, targets: Tensor
) -> Tensor:
    losses = objective(outputs, targets).double()
    if losses.shape != outputs.shape[:1]:
        raise InputError(
            f"Expected one loss for each of {len(outputs)} nets, not shape {tuple(losses.shape)}."
        )
    return losses.masked_fill(losses.isnan() | ~outputs.sum((1, 2)).isfinite(), torch.inf)


def score(objective: Callable[[Tensor, Tensor], Tensor], outputs: Tensor, targets: Tensor) -> np.ndarray:
    """Return the `[P]` losses of `[P, N, outputs]`. A net with a NaN loss or a non-finite output gets
    infinity.
    """
    return _checked_losses(objective, outputs, targets).cpu().numpy()
