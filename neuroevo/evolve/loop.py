"""The one loop that joins a designer, a tuner and an objective, and chooses the rows.

All ranks tune and score. The designer, the front and the choice of rows live on rank 0, which sends each
population out, so the ranks cannot drift apart however they round.
"""

import math
from typing import Any

import numpy as np

from neuroevo.core.seeds import generator
from neuroevo.data.inputs import thinned
from neuroevo.data.instance_selection import InstanceSelection
from neuroevo.evolve import pruning as thinning
from neuroevo.evolve.components import Designer, EdgeGradients, Tuner
from neuroevo.evolve.evaluator import RowEvaluator
from neuroevo.evolve.front import Front
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph

MAX_JUDGED_ROWS = 50_000  # instance selection's "all rows", sampled beyond this


class Evolution:
    def __init__(
        self,
        designer: Designer,
        tuner: Tuner,
        evaluator: RowEvaluator,
        *,
        generations: int,
        fitness_rows: int,
        seed: int,
        halvings: int = 0,
        selection: InstanceSelection | None = None,
    ) -> None:
        self.designer, self.tuner, self.evaluator, self.selection = designer, tuner, evaluator, selection
        self.generations, self.fitness_rows, self.seed = generations, fitness_rows, seed
        self.halvings, self.generation = halvings, 0
        self.front = Front()
        # Under instance selection: the best net on all training rows, and its fitness there.
        self._kept: Graph | None = None
        self._kept_fitness = math.inf

    def step(self) -> dict[str, Any]:
        """Run one generation, and give its row of the history."""
        evaluator, rng = self.evaluator, generator(self.seed, "generation", self.generation)
        ranks, progress = evaluator.ranks, self.generation / self.generations
        asked, settled, rows = ranks.first(self._ask)
        if rows is not None:
            evaluator.rows = rows
        graphs, gradients, tuning = self.tuner.tune(asked, settled, evaluator, progress, rng)
        fitness = evaluator.fitness(graphs, evaluator.draws(1, self.fitness_rows, rng, graphs)[0])

        def tell(gradients: EdgeGradients | None) -> None:
            self.designer.tell(graphs, fitness, gradients)

        if gradients:
            ranks.lead(tell, gradients)
        else:
            ranks.first(lambda: tell(None))
        self.generation += 1
        row = ranks.first(lambda: self._take_stock(graphs, fitness, tuning))
        return row | {"row_evaluations": evaluator.collect_evaluations()}

    def _ask(self) -> tuple[GraphBatch, np.ndarray, np.ndarray | None]:
        return self.designer.ask(), self.designer.settled, self.selection.rows if self.selection else None

    def _take_stock(
        self, graphs: GraphBatch, fitness: np.ndarray, tuning: dict[str, float] | None
    ) -> dict[str, Any]:
        self.front.offer(graphs, fitness, self.evaluator)
        best = graphs.take(fitness.argmin(0, keepdims=True))
        if self.selection and (self.selection.due(self.generation) or self.generation == self.generations):
            self._redraw(self.selection, best)
        return {
            "step": self.generation,
            **self.designer.record(),
            **(tuning or {}),
            "population_size": len(graphs),
            "fitness": float(fitness.min()),
            "validation_loss": self.front.best_verdict,
            "best_macs": int(best.macs[0]),
            "mean_macs": float(graphs.macs.mean()),
        }

    def _redraw(self, selection: InstanceSelection, best: GraphBatch) -> None:
        evaluator = self.evaluator
        x, y = evaluator.plain(selection.rows)
        selection.update(evaluator.goal.objective.right(next(evaluator.outputs(best, x)), y)[0].cpu().numpy())
        everything = thinned(len(evaluator.train), MAX_JUDGED_ROWS)
        fitness = float(evaluator.fitness(best, evaluator.plain(everything))[0])
        if improved := fitness < self._kept_fitness or self._kept is None:
            self._kept, self._kept_fitness = best[0].pruned(), fitness
        self.designer.refresh(keep_best=improved)

    def finish(self) -> list[Graph]:
        """The champions, after the tuner's last effort on all training rows. They read scaled inputs."""
        self.evaluator.rows = np.arange(len(self.evaluator.train))
        champions = self.evaluator.ranks.first(self._champions)
        finished = self.tuner.finish(champions, self.evaluator, generator(self.seed, "finish"))
        self.evaluator.collect_evaluations()
        return list(finished)

    def _champions(self) -> GraphBatch:
        best, rng = self.front.champions()[-1], generator(self.seed, "thinning")
        for graph in thinning.halvings(best, self.halvings, self.tuner, self.evaluator, rng):
            self.front.adopt(graph, self.evaluator)
        return GraphBatch.of(self.front.champions() + ([self._kept] if self._kept else []))

    def state_dict(self) -> dict[str, Any]:
        """Rank 0's is the whole state, and continues on any number of ranks."""
        return {
            "generation": self.generation,
            "evaluations": self.evaluator.evaluations,
            "designer": self.designer.state_dict(),
            "front": self.front.state_dict(),
            "selection": self.selection.state_dict() if self.selection else None,
            "kept": self._kept.state_dict() if self._kept else None,
            "kept_fitness": np.array([self._kept_fitness]),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Only rank 0 needs more than the generation."""
        self.generation = state["generation"]
        if not self.evaluator.ranks.leads:
            return
        self.evaluator.evaluations = state["evaluations"]
        self.designer.load_state_dict(state["designer"])
        self.front.load_state_dict(state["front"])
        if self.selection:
            self.selection.load_state_dict(state["selection"])
        self._kept = Graph(**state["kept"]) if state["kept"] else None
        self._kept_fitness = float(state["kept_fitness"][0])
