"""Optimising the weights and biases of one net with a gradient-free optimiser."""

from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch

from neuroevo.evolve.evaluator import RowSample, Sample, score
from neuroevo.nets.graph import Graph
from neuroevo.nets.modules import PopulationNet
from neuroevo.optim.cmaes import CMAES
from neuroevo.optim.ga import GA

# A generator that yields `[P, D]` vectors with the index of the sample to score them on, and receives their
# `[P]` losses. It returns the tuned vector, or None if it has paused.
Requests = Generator[tuple[np.ndarray, int], np.ndarray, np.ndarray | None]


class TuningEffort(NamedTuple):
    """The settings of the search for one net's weights."""

    sigma: float  # the first step size
    evaluations: int
    population_size: int
    n_samples: int = 1  # the number of different samples of cases on which vectors can be scored


class WeightSearch(Protocol):
    """The search for one net's weights. It holds no data, so it can pause and continue on another rank."""

    def run(self, share: float = 1) -> Requests:
        """Continue until this share of the evaluations is spent."""

    def record(self) -> dict[str, float]:
        """Return values for the history of the run."""


class GASearch(NamedTuple):
    """A `WeightSearch` by the GA. Survivors keep their losses, so all generations use the same sample."""

    ga: GA
    effort: TuningEffort

    def run(self, share: float = 1) -> Requests:
        while self.ga.evaluations + len(vectors := self.ga.ask()) <= share * self.effort.evaluations:
            self.ga.tell((yield vectors, 0))
        return self.ga.best if share == 1 else None

    def record(self) -> dict[str, float]:
        return self.ga.record()


class CMASearch:
    """A `WeightSearch` by CMA-ES. Its iterations use the samples in turn."""

    def __init__(self, start: np.ndarray, effort: TuningEffort, rng: np.random.Generator) -> None:
        self._start = start
        self._effort = effort
        self._iteration = 0
        self._cma = CMAES(start, effort.sigma, rng, effort.population_size)

    def run(self, share: float = 1) -> Requests:
        effort = self._effort
        cma = self._cma
        while self._iteration < share * (effort.evaluations // effort.population_size):
            cma.tell((yield cma.ask(), self._iteration % effort.n_samples))
            self._iteration += 1
        if share < 1:
            return None
        if effort.n_samples > 1:  # the best candidate is then mostly the one that got the easiest sample
            return cma.mean
        finalists = np.stack([self._start, cma.mean, cma.best])
        losses = yield finalists, 0
        return finalists[losses.argmin()]

    def record(self) -> dict[str, float]:
        return {}


class Tunable(NamedTuple):
    """The numbers of one net that are tuned, as a vector, and the means to score other such vectors."""

    start: np.ndarray  # [D]
    losses: Callable[[np.ndarray, Any], np.ndarray]  # from [P, D] vectors and a sample to [P] losses
    graph_with: Callable[[np.ndarray], Graph]

    @classmethod
    def whole(cls, graph: Graph, population: int, device: torch.device) -> Self:
        """Tune all weights and biases. The topology is compiled once, for up to `population` vectors."""
        net = PopulationNet([graph] * population, device).requires_grad_(False)

        def losses(vectors: np.ndarray, sample: Sample) -> np.ndarray:
            net.load_numbers(*weights_and_biases(graph, vectors, population))
            return sample(net)[: len(vectors)]

        return cls(graph.vector, losses, graph.with_vector)

    @classmethod
    def outputs(cls, graph: Graph, device: torch.device) -> Self:
        """Tune only a gain and an offset for each output, on rows. The net runs once for all vectors."""
        net = PopulationNet([graph], device).requires_grad_(False)

        def losses(vectors: np.ndarray, sample: RowSample) -> np.ndarray:
            numbers = torch.as_tensor(vectors, dtype=torch.float32, device=device)
            gain, offset = numbers[:, :, None].chunk(2, dim=1)
            outputs = sample.counter.run(net, sample.rows.x).transpose(1, 2) * (1 + gain / 4) + offset
            return score(sample.objective, outputs.transpose(1, 2), sample.rows.y)

        def graph_with(vector: np.ndarray) -> Graph:
            gain, offset = np.split(vector, 2)
            return graph.with_outputs(1 + gain / 4, offset)

        return cls(np.zeros(2 * graph.n_outputs), losses, graph_with)

    def tuned_by(self, requests: Requests, samples: Sequence[Sample]) -> Graph | None:
        """Answer the requests of a search on the samples. Return the tuned graph, or None if it paused."""
        try:
            vectors, index = next(requests)
            while True:
                vectors, index = requests.send(self.losses(vectors, samples[index]))
        except StopIteration as end:
            return None if end.value is None else self.graph_with(end.value)


def weights_and_biases(graph: Graph, vectors: np.ndarray, population: int) -> list[np.ndarray]:
    """Return the weights and the biases of `population` nets of this topology, each as one flat array.

    If there are fewer vectors, as when the GA's population has shrunk, they are repeated.
    """
    filled = np.resize(vectors, (population, vectors.shape[1])).astype(np.float32)
    return [part.ravel() for part in np.split(filled, [len(graph.weight)], axis=1)]
