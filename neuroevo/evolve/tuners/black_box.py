"""Tuning without gradients: CMA-ES or the GA on one net's numbers, against the real objective."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np
import torch
from joblib import wrap_non_picklable_objects
from torch import Tensor

from neuroevo.core.errors import check_range
from neuroevo.evolve.components import Tuned
from neuroevo.evolve.evaluator import Batch, RowEvaluator, score, sizes_of
from neuroevo.evolve.objectives import Objective
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.nets.modules import PopulationNet
from neuroevo.optim.cmaes import CMAES
from neuroevo.optim.ga import GA, GAConfig
from neuroevo.optim.real_coding import RealCoding

Variants = Callable[[np.ndarray, Tensor], Tensor]  # vectors [P, D] and inputs to outputs [P, N, outputs]
FINISH_EFFORT, FINISH_ROWS = 8, 4  # a champion gets these multiples of a generation's evaluations and rows
MAX_DRAWN_VALUES = 2**26
OUTPUT_COST = 40  # scoring an output takes about as long as running this many edges
RECORDED = ("selection", "crossover", "mutation", "population_size")


class Trial(NamedTuple):
    """What one search of a net's numbers is given."""

    objective: Objective
    sigma: float
    evaluations: int
    population_size: int
    batches: list[Batch]


class Search(Protocol):
    """One search of a net's numbers. It holds no rows, so it can pause and go on at another rank."""

    def advance(self, run: Variants, trial: Trial, share: float) -> None:
        """Go on until this share of the trial's evaluations is spent."""

    def result(self, run: Variants, trial: Trial) -> np.ndarray: ...

    def record(self) -> dict[str, float]: ...


class _Effort(NamedTuple):
    graph: Graph
    rng: np.random.Generator
    paused: Search | None = None
    record: dict[str, float] | None = None


def streams(rng: np.random.Generator, count: int) -> list[np.random.Generator]:
    """A generator for each member, so that it is no matter which rank tunes it."""
    return [np.random.default_rng(seed) for seed in rng.integers(2**62, size=count)]


def variants_of(graph: Graph, population: int, evaluator: RowEvaluator) -> Variants:
    """Compile `population` copies of one topology once, to run them with any numbers."""
    net = PopulationNet([graph] * population, evaluator.device).requires_grad_(False)

    def run(vectors: np.ndarray, x: Tensor) -> Tensor:
        filled = np.resize(vectors, (population, vectors.shape[1]))  # the GA's population may shrink
        net.load_numbers(*np.split(filled, [len(graph.weight)], axis=1))
        return evaluator.run(net, x)[: len(vectors)]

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

    def _begin(self, start: np.ndarray, trial: Trial, rng: np.random.Generator) -> Search:
        raise NotImplementedError

    @torch.no_grad()
    def _search_all(
        self, graphs: GraphBatch, trial: Trial, evaluator: RowEvaluator, rng: np.random.Generator
    ) -> tuple[GraphBatch, list[dict[str, float]]]:
        def advance(effort: _Effort, share: float) -> _Effort:
            graph, run = effort.graph, variants_of(effort.graph, trial.population_size, evaluator)
            search = effort.paused or self._begin(graph.vector, trial, effort.rng)
            search.advance(run, trial, share)
            if share < 1:  # CMA-ES holds closures, which plain pickle cannot send
                return effort._replace(paused=effort.paused or wrap_non_picklable_objects(search))
            return _Effort(graph.with_vector(search.result(run, trial)), effort.rng, None, search.record())

        efforts = list(map(_Effort, graphs, streams(rng, len(graphs))))
        costs = sizes_of(graphs) + OUTPUT_COST * graphs.n_outputs
        done = evaluator.ranks.relay(advance, efforts, costs.tolist())
        return GraphBatch.of(one.graph for one in done), [one.record for one in done if one.record]

    def tune(
        self,
        graphs: GraphBatch,
        settled: np.ndarray,
        evaluator: RowEvaluator,
        progress: float,
        rng: np.random.Generator,
    ) -> Tuned:
        trial = self.trial(self.sigma * 0.25**progress, self.evaluations, evaluator, rng, graphs)
        tuned, records = self._search_all(graphs, trial, evaluator, rng)
        names = [name for record in records[:1] for name in record if name.startswith(RECORDED)]
        means = {f"tuner_{name}": float(np.mean([one[name] for one in records])) for name in names}
        return Tuned(tuned, record=means)

    def finish(self, champions: GraphBatch, evaluator: RowEvaluator, rng: np.random.Generator) -> GraphBatch:
        """Against the judge. In a cascade that hangs on a few confident mistakes, so it needs more rows."""
        settings = replace(self, rows=FINISH_ROWS * self.rows)
        trial = settings.trial(self.sigma / 4, FINISH_EFFORT * self.evaluations, evaluator, rng, champions)
        trial = trial._replace(objective=evaluator.goal.judge)
        tuned, _ = self._search_all(champions, trial, evaluator, rng)
        return better_of(champions, tuned, evaluator.verdicts)

    def trial(
        self,
        sigma: float,
        evaluations: int,
        evaluator: RowEvaluator,
        rng: np.random.Generator,
        readers: GraphBatch | None = None,
    ) -> Trial:
        """Drawing rows costs more than running small nets on them, so all genomes get the same."""
        room = MAX_DRAWN_VALUES // (self.rows * evaluator.train.x[0].numel())
        count = (
            max(2, min(evaluations // self.population_size, room)) if evaluator.draws_vary(self.rows) else 1
        )
        batches = evaluator.draws(count, self.rows, rng, readers)
        return Trial(evaluator.goal.objective, sigma, evaluations, self.population_size, batches)


@dataclass(kw_only=True)
class CMATuner(BlackBoxTuner):
    def _begin(self, start: np.ndarray, trial: Trial, rng: np.random.Generator) -> Search:
        return _CMASearch(start, trial, rng)


@dataclass(kw_only=True)
class GATuner(BlackBoxTuner):
    ga: GAConfig = field(default_factory=GAConfig)

    def _begin(self, start: np.ndarray, trial: Trial, rng: np.random.Generator) -> Search:
        config = replace(self.ga, population_size=self.population_size)
        generations = math.ceil(trial.evaluations / self.population_size)
        return _GASearch(GA(RealCoding(start, trial.sigma), config, generations, rng))


class _GASearch(NamedTuple):
    """Survivors keep their losses, so every generation sees the same rows."""

    ga: GA

    def advance(self, run: Variants, trial: Trial, share: float) -> None:
        x, y = trial.batches[0]
        while self.ga.evaluations + len(vectors := self.ga.ask()) <= share * trial.evaluations:
            self.ga.tell(score(trial.objective, run(vectors, x), y))

    def result(self, run: Variants, trial: Trial) -> np.ndarray:
        return self.ga.best

    def record(self) -> dict[str, float]:
        return self.ga.record()


class _CMASearch:
    """The iterations take the trial's batches in turn."""

    def __init__(self, start: np.ndarray, trial: Trial, rng: np.random.Generator) -> None:
        self.start, self.iteration = start, 0
        self.cma = CMAES(start, trial.sigma, rng, trial.population_size)

    def advance(self, run: Variants, trial: Trial, share: float) -> None:
        while self.iteration < share * (trial.evaluations // trial.population_size):
            x, y = trial.batches[self.iteration % len(trial.batches)]
            self.cma.tell(score(trial.objective, run(self.cma.ask(), x), y))
            self.iteration += 1

    def result(self, run: Variants, trial: Trial) -> np.ndarray:
        if len(trial.batches) > 1:  # the best candidate is then mostly the luckiest
            return self.cma.mean
        finalists, (x, y) = np.stack([self.start, self.cma.mean, self.cma.best]), trial.batches[0]
        return finalists[score(trial.objective, run(finalists, x), y).argmin()]

    def record(self) -> dict[str, float]:
        return {}


@torch.no_grad()
def run_cma(start: np.ndarray, run: Variants, trial: Trial, rng: np.random.Generator) -> np.ndarray:
    if not len(start):
        return start
    search = _CMASearch(start, trial, rng)
    search.advance(run, trial, 1)
    return search.result(run, trial)
