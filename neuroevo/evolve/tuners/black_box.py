"""Tuning without gradients: CMA-ES or the GA on one net's numbers, against the real objective."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neuroevo.errors import check_range
from neuroevo.evolve.arena import Arena, Batch, score
from neuroevo.evolve.objectives import Objective
from neuroevo.evolve.roles import Tuned
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.nets.modules import PopulationNet
from neuroevo.optim.cmaes import CMAES
from neuroevo.optim.ga import GA, GAConfig
from neuroevo.optim.real_coding import RealCoding

Variants = Callable[[np.ndarray, Tensor], Tensor]  # vectors [P, D] and inputs to outputs [P, N, outputs]
FINISH_EFFORT, FINISH_ROWS = 8, 4  # a champion gets these multiples of a generation's evaluations and rows
MAX_DRAWN_VALUES = 2**26
RECORDED = ("selection", "crossover", "mutation", "population_size")


class Trial(NamedTuple):
    """What one search of a net's numbers is given."""

    objective: Objective
    sigma: float
    evaluations: int
    population_size: int
    batches: list[Batch]
    records: list[dict[str, float]]  # each GA search adds its last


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

    def _search(self, graph: Graph, trial: Trial, arena: Arena, rng: np.random.Generator) -> Graph:
        raise NotImplementedError

    def tune(
        self, graphs: GraphBatch, settled: np.ndarray, arena: Arena, progress: float, rng: np.random.Generator
    ) -> Tuned:
        trial = self.trial(self.sigma * 0.25**progress, self.evaluations, arena, rng)
        tuned = GraphBatch.of(self._search(graph, trial, arena, rng) for graph in graphs)
        names = [name for record in trial.records[:1] for name in record if name.startswith(RECORDED)]
        means = {f"tuner_{name}": float(np.mean([one[name] for one in trial.records])) for name in names}
        return Tuned(tuned, record=means)

    def finish(self, champions: GraphBatch, arena: Arena, rng: np.random.Generator) -> GraphBatch:
        """Against the judge. In a cascade that hangs on a few confident mistakes, so it needs more rows."""
        settings = replace(self, rows=FINISH_ROWS * self.rows)
        trial = settings.trial(self.sigma / 4, FINISH_EFFORT * self.evaluations, arena, rng)
        trial = trial._replace(objective=arena.goal.judge)
        tuned = GraphBatch.of(self._search(graph, trial, arena, rng) for graph in champions)
        return better_of(champions, tuned, arena.verdicts)

    def trial(self, sigma: float, evaluations: int, arena: Arena, rng: np.random.Generator) -> Trial:
        """Drawing rows costs more than running small nets on them, so all genomes get the same."""
        room = MAX_DRAWN_VALUES // (self.rows * arena.train.x[0].numel())
        count = max(2, min(evaluations // self.population_size, room)) if arena.draws_vary(self.rows) else 1
        batches = [arena.draw(self.rows, rng) for _ in range(count)]
        # Stored as the nets read them, one input's values after another.
        batches = [Batch(x.T.contiguous().T, y) for x, y in batches]
        return Trial(arena.goal.objective, sigma, evaluations, self.population_size, batches, [])


@dataclass(kw_only=True)
class CMATuner(BlackBoxTuner):
    def _search(self, graph: Graph, trial: Trial, arena: Arena, rng: np.random.Generator) -> Graph:
        run = variants_of(graph, self.population_size, arena)
        return graph.with_vector(run_cma(graph.vector, run, trial, rng))


@dataclass(kw_only=True)
class GATuner(BlackBoxTuner):
    ga: GAConfig = field(default_factory=GAConfig)

    def _search(self, graph: Graph, trial: Trial, arena: Arena, rng: np.random.Generator) -> Graph:
        """Survivors keep their losses, so every generation sees the same rows."""
        config = replace(self.ga, population_size=self.population_size)
        generations = math.ceil(trial.evaluations / self.population_size)
        search = GA(RealCoding(graph.vector, trial.sigma), config, generations, rng)
        run, batch = variants_of(graph, self.population_size, arena), trial.batches[0]
        while search.evaluations + len(vectors := search.ask()) <= trial.evaluations:
            search.tell(score(trial.objective, run(vectors, batch.x), batch.y))
        trial.records.append(search.record())
        return graph.with_vector(search.best)


@torch.no_grad()
def run_cma(start: np.ndarray, run: Variants, trial: Trial, rng: np.random.Generator) -> np.ndarray:
    """The iterations take the trial's batches in turn."""
    if not len(start):
        return start
    search = CMAES(start, trial.sigma, rng, trial.population_size)

    def losses(vectors: np.ndarray, rows: Batch) -> np.ndarray:
        return score(trial.objective, run(vectors, rows.x), rows.y)

    for batch in islice(cycle(trial.batches), trial.evaluations // trial.population_size):
        search.tell(losses(search.ask(), batch))
    if len(trial.batches) > 1:  # the best candidate is then mostly the luckiest
        return search.mean
    finalists = np.stack([start, search.mean, search.best])
    return finalists[losses(finalists, trial.batches[0]).argmin()]
