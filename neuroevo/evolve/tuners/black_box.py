"""Tuning without gradients: CMA-ES or the GA on one net's numbers, against the real objective."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from neuroevo.errors import check_range
from neuroevo.evolve.arena import Arena, Batch, score
from neuroevo.evolve.roles import Tuned
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.nets.modules import PopulationNet
from neuroevo.optim.cmaes import CMAES
from neuroevo.optim.ga import GA, GAConfig
from neuroevo.optim.real_coding import RealCoding

Variants = Callable[[np.ndarray, Tensor], Tensor]  # vectors [P, D] and inputs to outputs [P, N, outputs]
FINISH_EFFORT = 8  # a champion gets this many times a generation's evaluations


def variants_of(graph: Graph, population: int, arena: Arena) -> Variants:
    """Compile `population` copies of one topology once, to run them with any numbers."""
    net = PopulationNet([graph] * population, arena.device).requires_grad_(False)

    def run(vectors: np.ndarray, x: Tensor) -> Tensor:
        filled = np.resize(vectors, (population, vectors.shape[1]))  # the GA's population may shrink
        net.load_numbers(*np.split(filled, [len(graph.weight)], axis=1))
        return arena.run(net, x)[: len(vectors)]

    return run


def better_of(
    before: GraphBatch, after: GraphBatch, losses: Callable[[GraphBatch], np.ndarray]
) -> GraphBatch:
    """Two versions of the same topologies, each member from the one with the lower loss."""
    improved = losses(after) < losses(before)
    weight = np.where(improved[before.edge_owner], after.weight, before.weight)
    return replace(before, weight=weight, bias=np.where(improved[before.node_owner], after.bias, before.bias))


@dataclass(kw_only=True)
class BlackBoxTuner:
    """Each genome is tuned in turn, and all candidates for it run in one pass."""

    evaluations: int = 320  # for each genome in each generation
    population_size: int = 32
    rows: int = 2048  # behind one evaluation
    sigma: float = 0.2  # the first step size; it falls to a quarter over the run

    def __post_init__(self) -> None:
        check_range("tuner.population_size", self.population_size, 4)
        check_range("tuner.evaluations", self.evaluations, self.population_size)
        check_range("tuner.rows", self.rows, 1)
        check_range("tuner.sigma", self.sigma, 1e-9)

    def _search(
        self, graph: Graph, sigma: float, evaluations: int, arena: Arena, rng: np.random.Generator
    ) -> Graph:
        raise NotImplementedError

    def tune(
        self, graphs: GraphBatch, settled: np.ndarray, arena: Arena, progress: float, rng: np.random.Generator
    ) -> Tuned:
        sigma = self.sigma * 0.25**progress
        return Tuned(
            GraphBatch.of(self._search(graph, sigma, self.evaluations, arena, rng) for graph in graphs)
        )

    def finish(self, champions: GraphBatch, arena: Arena, rng: np.random.Generator) -> GraphBatch:
        budget = FINISH_EFFORT * self.evaluations
        tuned = GraphBatch.of(self._search(graph, self.sigma / 4, budget, arena, rng) for graph in champions)
        return better_of(champions, tuned, arena.verdicts)


@dataclass(kw_only=True)
class CMATuner(BlackBoxTuner):
    def _search(
        self, graph: Graph, sigma: float, evaluations: int, arena: Arena, rng: np.random.Generator
    ) -> Graph:
        run = variants_of(graph, self.population_size, arena)
        return graph.with_vector(run_cma(graph.vector, run, self, sigma, evaluations, arena, rng))


@dataclass(kw_only=True)
class GATuner(BlackBoxTuner):
    ga: GAConfig = field(default_factory=GAConfig)

    def _search(
        self, graph: Graph, sigma: float, evaluations: int, arena: Arena, rng: np.random.Generator
    ) -> Graph:
        config = replace(self.ga, population_size=self.population_size)
        search = GA(
            RealCoding(graph.vector, sigma), config, math.ceil(evaluations / self.population_size), rng
        )
        run, batch = variants_of(graph, self.population_size, arena), arena.draw(self.rows, rng)
        while search.evaluations + len(vectors := search.ask()) <= evaluations:
            search.tell(score(arena.goal.objective, run(vectors, batch.x), batch.y))
        return graph.with_vector(search.best)


@torch.no_grad()
def run_cma(
    start: np.ndarray,
    run: Variants,
    settings: BlackBoxTuner,
    sigma: float,
    evaluations: int,
    arena: Arena,
    rng: np.random.Generator,
) -> np.ndarray:
    """Each iteration sees fresh rows where there are more than one batch of them."""
    if not len(start):
        return start
    search = CMAES(start, sigma, rng, settings.population_size)
    noisy, batch = arena.draws_vary(settings.rows), arena.draw(settings.rows, rng)

    def losses(vectors: np.ndarray, rows: Batch) -> np.ndarray:
        return score(arena.goal.objective, run(vectors, rows.x), rows.y)

    for _ in range(evaluations // settings.population_size):
        search.tell(losses(search.ask(), batch))
        batch = arena.draw(settings.rows, rng) if noisy else batch
    if noisy:  # the best candidate is then mostly the luckiest
        return search.mean
    finalists = np.stack([start, search.mean, search.best])
    return finalists[losses(finalists, batch).argmin()]
