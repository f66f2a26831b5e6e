"""The search over graphs: a designer's population proposes them, a tuner fits them, and selection judges.

All ranks tune and score. The population, the front and the choice of rows live on rank 0, which sends each
generation out, so the ranks cannot drift apart however they round.
"""

import math
from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch

from neuroevo.core.seeds import generator
from neuroevo.data.inputs import subsample
from neuroevo.data.instance_selection import InstanceSelection
from neuroevo.evolve.front import Front
from neuroevo.evolve.population import Population, SearchSpace
from neuroevo.evolve.search import Designer, Problem, Search
from neuroevo.evolve.tuners.base import EdgeGradients, Generation, SearchSize
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.nets.modules import PopulationNet
from neuroevo.train import pruning

MIN_SELECTED_ROWS = 256
MAX_JUDGED_ROWS = 50_000  # instance selection's "all rows", sampled beyond this
AFTER_A_CUT = 0.8  # the tuner then works as it does this far into a search


class GraphDesigner(Designer):
    """A designer that proposes graphs, and so works with any tuner."""

    # For `Evolution`. One that evolves weights itself gets no tuner unless the user names one.
    evolves_weights: ClassVar[bool] = False
    untuned_population: ClassVar[int] = 100  # its default population then

    @abstractmethod
    def population(self, space: SearchSpace, rng: np.random.Generator) -> Population:
        """A new one for each search. The search saves and restores the state of `rng`."""

    def search(self, problem: Problem, size: SearchSize, index: int) -> Search:
        return GraphSearch(self, problem, size, index)


class GraphSearch(Search):
    def __init__(self, designer: GraphDesigner, problem: Problem, size: SearchSize, index: int) -> None:
        super().__init__(designer.name, problem, index)
        halvings, self.generations = self.settings.halvings, size.generations
        self.pruning_rounds = 4 * (problem.teacher is not None) if halvings is None else halvings
        self.space = SearchSpace(
            profile=problem.profile,
            n_outputs=problem.fitness.objective.n_outputs,
            population=size.population,
            generations=size.generations,
            fitted=self.tuner.fits_weights,
            large=self.tuner.uses_gradients and problem.large,
        )
        # A stream's name is part of what a seed gives.
        self._rngs = {name: generator(self.seed, name) for name in ("designer", "thinning")}
        self.population, self.front = designer.population(self.space, self._rngs["designer"]), Front()
        self.selection = self._selection(problem)
        # Under instance selection: the best net on all training rows, and its fitness there.
        self._kept: Graph | None = None
        self._kept_fitness = math.inf
        self._pruned: Graph | None = None

    def _selection(self, problem: Problem) -> InstanceSelection | None:
        settings, y = self.settings.instance_selection, problem.train.y
        # Gradient steps cost the same on few rows as on many, and so do batches far smaller than the data.
        helps = not self.tuner.uses_gradients and len(y) <= self.settings.fitness_rows
        if not (helps and not problem.augment.active if settings.enabled is None else settings.enabled):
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
        evaluator, sampler = self.evaluator, self.evaluator.sampler
        selection = self.selection
        generation, rows = self.ranks.first(lambda: (self._ask(), selection.rows if selection else None))
        if rows is not None:
            sampler.rows = rows
        graphs, gradients, tuning = self.tuner.tune(generation, evaluator, rng)
        fitness = evaluator.priced_losses(
            graphs, sampler.draws(1, self.settings.fitness_rows, rng, graphs)[0]
        )

        def tell(gradients: EdgeGradients | None) -> None:
            lots = self.settings.selection == "random"
            self.population.tell(
                graphs,
                generator(self.seed, "lots", self.steps).permutation(fitness) if lots else fitness,
                gradients,
            )

        if gradients:
            self.ranks.lead(tell, gradients)
        else:
            self.ranks.first(lambda: tell(None))
        row = self.ranks.first(lambda: self._take_stock(graphs, fitness, tuning or {}))
        if rows is not None:
            sampler.rows = np.arange(len(sampler.train))
        return row

    def _ask(self) -> Generation:
        graphs = self.space.checked(self.population.ask(), self.name)
        settled = np.zeros(len(graphs), bool) if self.population.settled is None else self.population.settled
        return Generation(graphs, settled, self.steps / self.generations)

    def _take_stock(
        self, graphs: GraphBatch, fitness: np.ndarray, tuning: dict[str, float]
    ) -> dict[str, Any]:
        self.front.offer(graphs, fitness, self.evaluator)
        best, done = graphs.take(fitness.argmin(0, keepdims=True)), self.steps + 1
        if self.selection and (self.selection.due(done) or done == self.generations):
            self._redraw(self.selection, best)
        return {
            **self.population.record(),
            **tuning,
            "population_size": len(graphs),
            "fitness": float(fitness.min()),
            "validation_loss": self.front.best_loss,
            "best_macs": int(best.macs[0]),
            "mean_macs": float(graphs.macs.mean()),
        }

    @torch.no_grad()
    def _redraw(self, selection: InstanceSelection, best: GraphBatch) -> None:
        evaluator, sampler = self.evaluator, self.evaluator.sampler
        x, y = sampler.plain(selection.rows)
        outputs = evaluator.counter.run(PopulationNet(best, evaluator.device), x)
        selection.update(evaluator.fitness.objective.right(outputs, y)[0].cpu().numpy())
        everything = sampler.plain(subsample(len(sampler.train), MAX_JUDGED_ROWS))
        fitness = float(evaluator.priced_losses(best, everything)[0])
        if improved := fitness < self._kept_fitness or self._kept is None:
            self._kept, self._kept_fitness = best[0].pruned(), fitness
        self.population.refresh(keep_best=improved)

    def _prune(self, _: np.random.Generator) -> None:
        rng = self._rngs["thinning"]

        def retrained(graph: Graph) -> Graph:
            alone = Generation(GraphBatch.of([graph]), np.ones(1, dtype=bool), AFTER_A_CUT)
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
        return super().state_dict() | {
            "designer": self.population.state_dict(),
            "front": self.front.state_dict(),
            "selection": self.selection and self.selection.state_dict(),
            "kept": self._kept and self._kept.state_dict(),
            "kept_fitness": np.array([self._kept_fitness]),
            "pruned": self._pruned and self._pruned.state_dict(),
            "rngs": {name: rng.bit_generator.state for name, rng in self._rngs.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.population.load_state_dict(state["designer"])
        self.front.load_state_dict(state["front"])
        if self.selection:
            self.selection.load_state_dict(state["selection"])
        self._kept, self._pruned = (state[name] and Graph(**state[name]) for name in ("kept", "pruned"))
        self._kept_fitness = float(state["kept_fitness"][0])
        for name, saved in state["rngs"].items():
            self._rngs[name].bit_generator.state = saved
