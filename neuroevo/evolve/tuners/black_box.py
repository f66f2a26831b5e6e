"""Tuning without gradients: CMA-ES or the GA on one net's numbers, against the real objective."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from joblib import wrap_non_picklable_objects

from neuroevo.core.errors import InputError, check_range
from neuroevo.evolve.evaluator import Evaluator, RowEvaluator, RowSample, Sample, score
from neuroevo.evolve.tuners.base import Generation, Tuned, Tuner
from neuroevo.evolve.tuners.least_squares import with_fitted_outputs
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.nets.modules import PopulationNet
from neuroevo.optim.cmaes import CMAES
from neuroevo.optim.coding import RealCoding
from neuroevo.optim.ga import GA, GAOperators

# Vectors [P, D] to their [P] losses on a sample.
Losses = Callable[[np.ndarray, Any], np.ndarray]
FINISH_EFFORT, FINISH_ROWS = 8, 4  # a champion gets these multiples of a generation's evaluations and rows
SOLVED_ROWS = 8  # and least squares this multiple of the rows
OUTPUT_COST = 40  # scoring an output takes about as long as running this many edges
RECORDED = ("selection", "crossover", "mutation", "population_size")


class Trial(NamedTuple):
    """What one search of a net's numbers is given."""

    sigma: float
    evaluations: int
    population_size: int
    samples: Sequence[Sample]


class WeightSearch(Protocol):
    """One search of a net's numbers. It holds no sample, so it can pause and go on at another rank."""

    def advance(self, losses: Losses, trial: Trial, share: float) -> None:
        """Go on until this share of the trial's evaluations is spent."""

    def result(self, losses: Losses, trial: Trial) -> np.ndarray: ...

    def record(self) -> dict[str, float]: ...


class _Effort(NamedTuple):
    graph: Graph
    rng: np.random.Generator
    paused: WeightSearch | None = None
    record: dict[str, float] | None = None


def streams(rng: np.random.Generator, count: int) -> list[np.random.Generator]:
    """A generator for each member, so that it is no matter which rank tunes it."""
    return [np.random.default_rng(seed) for seed in rng.integers(2**62, size=count)]


def losses_of(graph: Graph, population: int, device: torch.device) -> Losses:
    """Compile `population` copies of one topology once, to score them with any numbers."""
    net = PopulationNet([graph] * population, device).requires_grad_(False)

    def losses(vectors: np.ndarray, sample: Sample) -> np.ndarray:
        filled = np.resize(vectors, (population, vectors.shape[1]))  # the GA's population may shrink
        net.load_numbers(*np.split(filled, [len(graph.weight)], axis=1))
        return sample(net)[: len(vectors)]

    return losses


class Tunable(NamedTuple):
    """Some numbers of one net."""

    start: np.ndarray
    losses: Losses
    graph_with: Callable[[np.ndarray], Graph]

    @classmethod
    def whole(cls, graph: Graph, population: int, device: torch.device) -> "Tunable":
        return cls(graph.vector, losses_of(graph, population, device), graph.with_vector)

    @classmethod
    def outputs(cls, graph: Graph, device: torch.device) -> "Tunable":
        """The gain and the bias of each output, for samples of rows. The net runs once for all candidates."""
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


def better_of(
    before: GraphBatch, after: GraphBatch, losses: Callable[[GraphBatch], np.ndarray]
) -> GraphBatch:
    """Two versions of the same topologies, each member from the one with the lower loss."""
    improved = losses(after) < losses(before)
    weight = np.where(improved[before.edge_owner], after.weight, before.weight)
    return replace(before, weight=weight, bias=np.where(improved[before.node_owner], after.bias, before.bias))


@dataclass(kw_only=True)
class BlackBoxTuner(Tuner):
    """Each genome is tuned in turn, and all candidates for it run in one pass."""

    evaluations: int = 320  # candidates scored for each genome in each generation
    population_size: int = 32  # the population of the optimiser that tunes one genome
    rows: int = 2048  # training rows behind one evaluation
    sigma: float = 0.2  # the first step size; it falls to a quarter over the run
    # On rows: solve for the weights into the outputs. The optimiser then tunes only their gains and biases.
    least_squares: bool = False

    def __post_init__(self) -> None:
        check_range("tuner.population_size", self.population_size, 4)
        check_range("tuner.evaluations", self.evaluations, self.population_size)
        check_range("tuner.rows", self.rows, 1)
        check_range("tuner.sigma", self.sigma, 1e-9)

    @abstractmethod
    def _begin(self, start: np.ndarray, trial: Trial, rng: np.random.Generator) -> WeightSearch: ...

    def _search_all(
        self, graphs: GraphBatch, trial: Trial, evaluator: Evaluator, rng: np.random.Generator
    ) -> tuple[GraphBatch, list[dict[str, float]]]:
        def advance(effort: _Effort, share: float) -> _Effort:
            start, losses, graph_with = (
                Tunable.outputs(effort.graph, evaluator.device)
                if self.least_squares
                else Tunable.whole(effort.graph, trial.population_size, evaluator.device)
            )
            search = effort.paused or self._begin(start, trial, effort.rng)
            search.advance(losses, trial, share)
            if share < 1:  # CMA-ES holds closures, which plain pickle cannot send
                return effort._replace(paused=effort.paused or wrap_non_picklable_objects(search))
            return _Effort(graph_with(search.result(losses, trial)), effort.rng, None, search.record())

        efforts = list(map(_Effort, graphs, streams(rng, len(graphs))))
        costs = graphs.sizes + OUTPUT_COST * graphs.n_outputs
        done = evaluator.ranks.relay(advance, efforts, costs.tolist())
        return GraphBatch.of(one.graph for one in done), [one.record for one in done if one.record]

    def _solved(self, graphs: GraphBatch, evaluator: Evaluator, rng: np.random.Generator) -> GraphBatch:
        if not self.least_squares:
            return graphs
        if not isinstance(evaluator, RowEvaluator):
            raise InputError("tuner.least_squares needs rows with targets, and here there is only a fitness.")
        (rows,) = evaluator.sampler.draws(1, SOLVED_ROWS * self.rows, rng, graphs)
        evaluator.counter.count += len(graphs) * len(rows.x) * evaluator.ranks.leads
        return GraphBatch.of(
            evaluator.ranks.map(
                lambda graph: with_fitted_outputs(graph, rows), list(graphs), graphs.sizes.tolist()
            )
        )

    def tune(self, generation: Generation, evaluator: Evaluator, rng: np.random.Generator) -> Tuned:
        graphs, size = self._solved(generation.graphs, evaluator, rng), self.population_size
        # Drawing a sample costs more than running small nets on it, so all genomes get the same.
        samples = evaluator.samples(self.evaluations // size, self.rows, rng, graphs)
        trial = Trial(self.sigma * 0.25**generation.progress, self.evaluations, size, samples)
        tuned, records = self._search_all(graphs, trial, evaluator, rng)
        names = [name for record in records[:1] for name in record if name.startswith(RECORDED)]
        means = {f"tuner_{name}": float(np.mean([one[name] for one in records])) for name in names}
        return Tuned(tuned, record=means)

    def finish(self, champions: GraphBatch, evaluator: Evaluator, rng: np.random.Generator) -> GraphBatch:
        """In a cascade the final loss hangs on a few confident mistakes, so it needs more rows."""
        evaluations, size = FINISH_EFFORT * self.evaluations, self.population_size
        samples = evaluator.samples(evaluations // size, FINISH_ROWS * self.rows, rng, champions, final=True)
        tuned, _ = self._search_all(
            champions, Trial(self.sigma / 4, evaluations, size, samples), evaluator, rng
        )
        return better_of(champions, tuned, evaluator.validation_losses)


@dataclass(kw_only=True)
class CMATuner(BlackBoxTuner):
    def _begin(self, start: np.ndarray, trial: Trial, rng: np.random.Generator) -> WeightSearch:
        return _CMASearch(start, trial, rng)


@dataclass(kw_only=True)
class GATuner(BlackBoxTuner):
    ga: GAOperators = field(default_factory=GAOperators)

    def _begin(self, start: np.ndarray, trial: Trial, rng: np.random.Generator) -> WeightSearch:
        generations = math.ceil(trial.evaluations / self.population_size)
        return _GASearch(
            GA(RealCoding(start, trial.sigma), self.ga.sized(self.population_size), generations, rng)
        )


@dataclass(kw_only=True)
class AutoTuner(GATuner, CMATuner):
    # The GA tunes nets with more numbers. In benchmarks/tuner_crossover.py CMA-ES wins up to here.
    crossover_point: int = 90_634

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("tuner.crossover_point", self.crossover_point, 0)

    def _begin(self, start: np.ndarray, trial: Trial, rng: np.random.Generator) -> WeightSearch:
        method = GATuner if len(start) > self.crossover_point else CMATuner
        return method._begin(self, start, trial, rng)


class _GASearch(NamedTuple):
    """Survivors keep their losses, so every generation sees the same rows."""

    ga: GA

    def advance(self, losses: Losses, trial: Trial, share: float) -> None:
        while self.ga.evaluations + len(vectors := self.ga.ask()) <= share * trial.evaluations:
            self.ga.tell(losses(vectors, trial.samples[0]))

    def result(self, losses: Losses, trial: Trial) -> np.ndarray:
        return self.ga.best

    def record(self) -> dict[str, float]:
        return self.ga.record()


class _CMASearch:
    """The iterations take the trial's samples in turn."""

    def __init__(self, start: np.ndarray, trial: Trial, rng: np.random.Generator) -> None:
        self.start, self.iteration = start, 0
        self.cma = CMAES(start, trial.sigma, rng, trial.population_size)

    def advance(self, losses: Losses, trial: Trial, share: float) -> None:
        while self.iteration < share * (trial.evaluations // trial.population_size):
            self.cma.tell(losses(self.cma.ask(), trial.samples[self.iteration % len(trial.samples)]))
            self.iteration += 1

    def result(self, losses: Losses, trial: Trial) -> np.ndarray:
        if len(trial.samples) > 1:  # the best candidate is then mostly the luckiest
            return self.cma.mean
        finalists = np.stack([self.start, self.cma.mean, self.cma.best])
        return finalists[losses(finalists, trial.samples[0]).argmin()]

    def record(self) -> dict[str, float]:
        return {}


def run_cma(start: np.ndarray, losses: Losses, trial: Trial, rng: np.random.Generator) -> np.ndarray:
    if not len(start):
        return start
    search = _CMASearch(start, trial, rng)
    search.advance(losses, trial, 1)
    return search.result(losses, trial)
