"""Tuners that need no gradients: CMA-ES or the GA optimises the weights of each net on the real objective."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from neuroevo.core.errors import InputError, check_range
from neuroevo.evolve.evaluator import Evaluator, RowEvaluator, Sample
from neuroevo.evolve.tuners.base import Generation, Trials, Tuned, Tuner
from neuroevo.evolve.tuners.least_squares import with_fitted_outputs
from neuroevo.evolve.tuners.weight_search import (
    CMASearch,
    GASearch,
    Tunable,
    TuningEffort,
    WeightSearch,
    weights_and_biases,
)
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.optim.coding import RealCoding
from neuroevo.optim.ga import GA, GAOperators

FINISH_EVALUATIONS = 8  # a champion gets this multiple of the evaluations of a generation
FINISH_ROWS = 4  # and this multiple of the rows
LEAST_SQUARES_ROWS = 8  # least squares gets this multiple of the rows
OUTPUT_COST = 40  # scoring an output takes about as long as running this many edges
RECORDED = ("selection", "crossover", "mutation", "population_size")  # the GA's values that reach the history
NEEDS_ROWS = "tuner.least_squares needs rows with targets, and here there is only a fitness."


class _Job(NamedTuple):
    """The tuning of one net, as it is passed between ranks."""

    graph: Graph
    rng: np.random.Generator
    paused: WeightSearch | None = None
    record: dict[str, float] | None = None


def streams(rng: np.random.Generator, count: int) -> list[np.random.Generator]:
    """Return a generator for each net, so that the result does not depend on which rank tunes it."""
    return [np.random.default_rng(seed) for seed in rng.integers(2**62, size=count)]


def better_of(
    before: GraphBatch, after: GraphBatch, losses: Callable[[GraphBatch], np.ndarray]
) -> GraphBatch:
    """Take each net from whichever batch gives it the lower loss. The batches have the same topologies."""
    improved = losses(after) < losses(before)
    weight = np.where(improved[before.edge_owner], after.weight, before.weight)
    bias = np.where(improved[before.node_owner], after.bias, before.bias)
    return replace(before, weight=weight, bias=bias)


@dataclass(kw_only=True)
class BlackBoxTuner(Tuner):
    """Tunes the nets one after another. All the weight vectors that it tries for one net run as one batch."""

    evaluations: int = 320  # the weight vectors that are scored for each net in each generation
    population_size: int = 32  # the population of the optimiser that tunes one net
    rows: int = 2048  # the training rows on which a weight vector is scored
    sigma: float = 0.2  # the first step size; it falls to a quarter during the run
    # On rows, solve for the weights into the outputs. The optimiser then tunes only their gains and biases.
    least_squares: bool = False

    def __post_init__(self) -> None:
        check_range("tuner.population_size", self.population_size, 4)
        check_range("tuner.evaluations", self.evaluations, self.population_size)
        check_range("tuner.rows", self.rows, 1)
        check_range("tuner.sigma", self.sigma, 1e-9)

    @abstractmethod
    def _begin(self, start: np.ndarray, effort: TuningEffort, rng: np.random.Generator) -> WeightSearch:
        """Start the search for the weights of one net."""

    def _effort(self, generation: Generation) -> TuningEffort:
        return TuningEffort(self.sigma * 0.25**generation.progress, self.evaluations, self.population_size)

    def tune(self, generation: Generation, evaluator: Evaluator, rng: np.random.Generator) -> Tuned:
        graphs = self._solved(generation.graphs, evaluator, rng) if self.least_squares else generation.graphs
        # Drawing a sample takes longer than running small nets on it, so all nets get the same samples.
        samples = evaluator.samples(self.evaluations // self.population_size, self.rows, rng, graphs)
        return self._tune_each(graphs, self._effort(generation), samples, evaluator, rng)

    def trials(self, generation: Generation, rng: np.random.Generator) -> Trials:
        if self.least_squares:
            raise InputError(NEEDS_ROWS)
        tuned = []
        for graph, stream in zip(generation.graphs, streams(rng, len(generation.graphs)), strict=True):
            batch = GraphBatch.of([graph] * self.population_size)
            requests = self._begin(graph.vector, self._effort(generation), stream).run()
            try:
                vectors, _ = next(requests)
                while True:
                    weight, bias = weights_and_biases(graph, vectors, len(batch))
                    losses = yield replace(batch, weight=weight, bias=bias)
                    vectors, _ = requests.send(losses[: len(vectors)])
            except StopIteration as end:
                tuned.append(graph.with_vector(end.value))
        return Tuned(GraphBatch.of(tuned))

    def finish(self, champions: GraphBatch, evaluator: Evaluator, rng: np.random.Generator) -> GraphBatch:
        # In a cascade the final loss depends on a few confident mistakes, so it needs more rows.
        effort = TuningEffort(self.sigma / 4, FINISH_EVALUATIONS * self.evaluations, self.population_size)
        iterations = effort.evaluations // effort.population_size
        samples = evaluator.samples(iterations, FINISH_ROWS * self.rows, rng, champions, final=True)
        tuned = self._tune_each(champions, effort, samples, evaluator, rng)
        return better_of(champions, tuned.graphs, evaluator.validation_losses)

    def _tune_each(
        self,
        graphs: GraphBatch,
        effort: TuningEffort,
        samples: Sequence[Sample],
        evaluator: Evaluator,
        rng: np.random.Generator,
    ) -> Tuned:
        """Tune every graph, and share the work among the ranks."""

        def advance(job: _Job, share: float) -> _Job:
            if self.least_squares:
                tunable = Tunable.outputs(job.graph, evaluator.device)
            else:
                tunable = Tunable.whole(job.graph, effort.population_size, evaluator.device)
            search = job.paused or self._begin(
                tunable.start, effort._replace(n_samples=len(samples)), job.rng
            )
            graph = tunable.tuned_by(search.run(share), samples)
            return _Job(graph, job.rng, record=search.record()) if graph else job._replace(paused=search)

        jobs = list(map(_Job, graphs, streams(rng, len(graphs))))
        costs = graphs.sizes + OUTPUT_COST * graphs.n_outputs
        jobs = evaluator.ranks.relay(advance, jobs, costs.tolist())
        records = [job.record for job in jobs if job.record]
        names = [name for record in records[:1] for name in record if name.startswith(RECORDED)]
        means = {f"tuner_{name}": float(np.mean([record[name] for record in records])) for name in names}
        return Tuned(GraphBatch.of(job.graph for job in jobs), record=means)

    def _solved(self, graphs: GraphBatch, evaluator: Evaluator, rng: np.random.Generator) -> GraphBatch:
        """Return the graphs with the weights into their outputs fitted by least squares."""
        if not isinstance(evaluator, RowEvaluator):
            raise InputError(NEEDS_ROWS)
        (rows,) = evaluator.sampler.draws(1, LEAST_SQUARES_ROWS * self.rows, rng, graphs)
        evaluator.counter.count += len(graphs) * len(rows.x) * evaluator.ranks.leads
        costs = graphs.sizes.tolist()
        solved = evaluator.ranks.map(lambda graph: with_fitted_outputs(graph, rows), list(graphs), costs)
        return GraphBatch.of(solved)


@dataclass(kw_only=True)
class CMATuner(BlackBoxTuner):
    """Tunes the weights of each net with CMA-ES."""

    def _begin(self, start: np.ndarray, effort: TuningEffort, rng: np.random.Generator) -> WeightSearch:
        return CMASearch(start, effort, rng)


@dataclass(kw_only=True)
class GATuner(BlackBoxTuner):
    """Tunes the weights of each net with the genetic algorithm."""

    ga: GAOperators = field(default_factory=GAOperators)

    def _begin(self, start: np.ndarray, effort: TuningEffort, rng: np.random.Generator) -> WeightSearch:
        generations = math.ceil(effort.evaluations / effort.population_size)
        config = self.ga.sized(effort.population_size)
        return GASearch(GA(RealCoding(start, effort.sigma), config, generations, rng), effort)


@dataclass(kw_only=True)
class AutoTuner(GATuner):
    """Tunes each net with CMA-ES or, if the net is very large, with the genetic algorithm.

    The `ga` settings apply only to the nets that the GA tunes.
    """

    # The GA tunes nets with more weights and biases than this. The default is the largest size that was
    # measured, and CMA-ES won at every size up to it.
    crossover_point: int = 90_634

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("tuner.crossover_point", self.crossover_point, 0)

    def _begin(self, start: np.ndarray, effort: TuningEffort, rng: np.random.Generator) -> WeightSearch:
        if len(start) > self.crossover_point:
            return super()._begin(start, effort, rng)
        return CMASearch(start, effort, rng)
