"""The search over graphs on rows of data.

`SearchCore` evolves the graphs. This module scores them on rows, keeps the best net of each size, and prunes
the winner. All ranks tune and score. Only rank 0 keeps the best nets and chooses the rows.
"""

import math
from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch

from neuroevo.core.seeds import generator
from neuroevo.data.inputs import subsample
from neuroevo.data.instance_selection import InstanceSelection
from neuroevo.evolve.core import SearchCore
from neuroevo.evolve.front import Front
from neuroevo.evolve.population import Population, SearchSpace
from neuroevo.evolve.search import Designer, Problem, RowSearch
from neuroevo.evolve.tuners.base import Generation, SearchSize
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.nets.modules import PopulationNet
from neuroevo.train import pruning

MIN_SELECTED_ROWS = 256
MAX_JUDGED_ROWS = 50_000  # where instance selection scores a net on all rows, it samples at most this many
PROGRESS_AFTER_PRUNING = 0.8  # a pruned net is tuned as if the search had come this far
DEFAULT_HALVINGS = 4  # the rounds of pruning when a fallback is distilled


class GraphDesigner(Designer):
    """A designer that proposes graphs. It works with any tuner, on rows and in `Evolution`."""

    # If it evolves the weights itself, `Evolution` adds no tuner unless the user names one.
    evolves_weights: ClassVar[bool] = False
    untuned_population: ClassVar[int] = 100  # the default population of `Evolution` without a tuner

    @abstractmethod
    def population(self, space: SearchSpace, rng: np.random.Generator) -> Population:
        """Create the population of one search. The search saves and restores the state of `rng`."""

    def restructured(self, graph: Graph, space: SearchSpace, rng: np.random.Generator) -> Graph:
        """Return a graph with a slightly different topology, as the child of a net in a front or an archive.

        By default the graph is unchanged, and new topologies come only from the population.
        """
        return graph

    def search(self, problem: Problem, size: SearchSize, index: int) -> RowSearch:
        return GraphSearch(self, problem, size, index)


class GraphSearch(RowSearch):
    """Evolves the graphs of a `GraphDesigner` on the rows of a problem."""

    saved = ("front", "selection", "_kept", "_pruned")
    rebuilt: ClassVar = {"_kept": Graph, "_pruned": Graph}

    def __init__(self, designer: GraphDesigner, problem: Problem, size: SearchSize, index: int) -> None:
        super().__init__(designer.name, problem, index)
        halvings = self.settings.halvings
        self.generations = size.generations
        self.pruning_rounds = (
            DEFAULT_HALVINGS * (problem.teacher is not None) if halvings is None else halvings
        )
        self.space = SearchSpace(
            profile=problem.profile,
            n_outputs=problem.fitness.objective.n_outputs,
            population=size.population,
            generations=size.generations,
            fitted=self.tuner.fits_weights,
            large=self.tuner.uses_gradients and problem.large,
        )
        self._core = SearchCore(designer, self.space, self.tuner, self.seed, self.evaluator)
        self.population = self._core.population
        self._pruning_rng = generator(self.seed, "thinning")  # another name would change seeded results
        self.front = Front()
        self.selection = self._selection(problem)
        # With instance selection: the best net on all training rows, and its fitness on them.
        self._kept: Graph | None = None
        self._kept_fitness = math.inf
        self._pruned: Graph | None = None

    def _selection(self, problem: Problem) -> InstanceSelection | None:
        """Return the instance selection of this search, or None if it scores on all rows."""
        settings = self.settings.instance_selection
        y = problem.train.y
        # Selection saves no time if gradient steps or scoring use only minibatches anyway.
        helps = not self.tuner.uses_gradients and len(y) <= self.settings.fitness_rows
        enabled = helps and not problem.augment.active if settings.enabled is None else settings.enabled
        if not enabled:
            return None
        selection = InstanceSelection(
            np.zeros(len(y)) if y.is_floating_point() else y.cpu().numpy(),
            share=settings.share,
            period=settings.period or min(50, max(1, self.generations // 10)),
            min_rows=MIN_SELECTED_ROWS,
            generator=generator(self.seed, "instance selection"),
        )
        return None if selection.takes_all_rows else selection

    def _evolve(self, rng: np.random.Generator) -> dict[str, Any]:
        sampler = self.evaluator.sampler
        if selection := self.selection:
            sampler.rows = self.ranks.first(lambda: selection.rows)
        graphs = self._core.ask(rng)
        (rows,) = sampler.draws(1, self.settings.fitness_rows, rng, graphs)
        fitness = self.evaluator.penalized_losses(graphs, rows)
        if self.settings.selection == "random":
            self._core.tell(generator(self.seed, "lots", self.steps).permutation(fitness))
        else:
            self._core.tell(fitness)
        row = self.ranks.first(lambda: self._end_generation(graphs, fitness))
        if selection:
            sampler.rows = np.arange(len(sampler.train))
        return row

    def _end_generation(self, graphs: GraphBatch, fitness: np.ndarray) -> dict[str, Any]:
        """Update the front and the selected rows, and return the generation's row of the history."""
        self.front.offer(graphs, fitness, self.evaluator)
        best = graphs.take(fitness.argmin(0, keepdims=True))
        done = self.steps + 1
        if self.selection and (self.selection.due(done) or done == self.generations):
            self._redraw(self.selection, best)
        return {
            **self.population.record(),
            **self._core.tuner_record,
            "population_size": len(graphs),
            "fitness": float(fitness.min()),
            "validation_loss": self.front.best_loss,
            "best_macs": int(best.macs[0]),
            "mean_macs": float(graphs.macs.mean()),
        }

    @torch.no_grad()
    def _redraw(self, selection: InstanceSelection, best: GraphBatch) -> None:
        """Select new rows, preferring those that `best` gets wrong, and keep the best net on all rows."""
        evaluator = self.evaluator
        sampler = evaluator.sampler
        x, y = sampler.plain(selection.rows)
        outputs = evaluator.counter.run(PopulationNet(best, evaluator.device), x)
        selection.update(evaluator.fitness.objective.right(outputs, y)[0].cpu().numpy())
        everything = sampler.plain(subsample(len(sampler.train), MAX_JUDGED_ROWS))
        fitness = float(evaluator.penalized_losses(best, everything)[0])
        if improved := fitness < self._kept_fitness or self._kept is None:
            self._kept = best[0].pruned()
            self._kept_fitness = fitness
        self.population.refresh(keep_best=improved)

    def _prune(self, _: np.random.Generator) -> None:
        rng = self._pruning_rng

        def retrained(graph: Graph) -> Graph:
            alone = Generation(GraphBatch.of([graph]), np.ones(1, dtype=bool), PROGRESS_AFTER_PRUNING)
            return self.tuner.tune(alone, self.evaluator, rng).graphs[0]

        def halve() -> None:
            if pruning.can_halve(graph := self._pruned or self.front.champions()[-1]):
                self._pruned = pruning.prune(graph, graph.macs // 2, self.evaluator.trainer, rng, retrained)
                self.front.adopt(self._pruned, self.evaluator)

        self.ranks.first(halve)

    def champions(self) -> list[Graph]:
        best = self.ranks.first(lambda: GraphBatch.of([*self.front.champions(), *filter(None, [self._kept])]))
        return list(self.tuner.finish(best, self.evaluator, generator(self.seed, "finish")))

    def state_dict(self) -> dict[str, Any]:
        designer = self._core.state_dict()["designer"]
        return super().state_dict() | {
            "designer": designer["population"],
            "rngs": {"designer": designer["rng"], "thinning": self._pruning_rng.bit_generator.state},
            "kept_fitness": np.array([self._kept_fitness]),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        designer = {"population": state["designer"], "rng": state["rngs"]["designer"]}
        self._core.restore({"designer": designer, "told": []}, self.steps)
        self._pruning_rng.bit_generator.state = state["rngs"]["thinning"]
        self._kept_fitness = float(state["kept_fitness"][0])
