"""Evolving whole cascades. A genome is a `Recipe`, and its fitness the expected cost of a row at the budget.

A trial cuts each stage from the next larger rung of a quick ladder, and so inherits its weights. Trials race:
all get a few steps, and the best quarter several times as many.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from neuroevo.core.seeds import generator
from neuroevo.data.inputs import subsample
from neuroevo.evolve.conv.ladder import LAYERS, Recipe, Rung
from neuroevo.evolve.evaluator import RowEvaluator
from neuroevo.evolve.serving import Serving
from neuroevo.nets.graph import Graph
from neuroevo.nets.modules import PopulationNet
from neuroevo.optim.coding import BinaryCoding
from neuroevo.optim.ga import GA, GAConfig
from neuroevo.train.trainer import AdamW

LEVELS = (1, 0.25, 0.5, 2, 4)  # the front's shares of disagreement, in budgets; the first is the fitness
SURVIVORS, LONGER, TRIAL_CUTS = 0.25, 3, 2
LARGEST_STAGE = 64_000  # edges; a trial of a larger one would cost as much as many others
# Each gene's least and greatest value, and its bits.
SHAPING = [(-1.5, 1.5, 3)] * LAYERS + [(0.0, 2.0, 2)]  # each layer's favour, and the thrift
FOCUS, KEPT_FRAMES, FRAME_FAVOUR = (
    (0.2, 0.9, 3),
    (-3.0, 0.0, 5),
    (-1.0, 1.0, 2),
)  # the last two are logarithms


class Genes:
    """The count of stages; a size and a focus for each; the shaping; and which frames are read."""

    def __init__(self, ladder: Sequence[Graph], serving: Serving, importance: np.ndarray | None) -> None:
        """`importance` is that of each frame to the trained net."""
        self.n_stages, self._frames, self._importance = serving.max_stages, serving.frames, importance
        least = max(ladder[-1].macs, 1)
        size = np.log2(least), np.log2(max(min(LARGEST_STAGE, ladder[0].macs), 2 * least)), 4
        genes = [(0.51, self.n_stages + 0.49, 3), *[size, FOCUS] * self.n_stages, *SHAPING]
        table = np.array(
            genes if importance is None else [*genes, KEPT_FRAMES, *[FRAME_FAVOUR] * len(importance)]
        )
        self.coding = BinaryCoding(table[:, :2], (table[:, 1] - table[:, 0]) / (2 ** table[:, 2] - 1.5))

    def recipe(self, values: np.ndarray) -> Recipe:
        count, stages, shaping, frames = np.split(values, np.cumsum([1, 2 * self.n_stages, len(SHAPING)]))
        used = stages.reshape(-1, 2)[: round(count[0])].tolist()
        rungs = sorted({round(2**size): Rung(round(2**size), focus) for size, focus in used}.values())
        inputs = None
        if self._importance is not None and self._frames is not None:
            ranked = np.argsort(-self._importance * np.exp(frames[1:]), kind="stable")
            inputs = np.isin(self._frames, ranked[: max(round(np.exp(frames[0]) * len(ranked)), 1)])
        return Recipe(tuple(rungs), inputs, tuple(shaping[:-1].tolist()), float(shaping[-1]))


class CascadeEvolution:
    """`steps_for` gives the training steps of a short trial, for a stage of so many edges."""

    def __init__(
        self,
        ladder: list[Graph],
        training: AdamW,
        steps_for: Callable[[int], int],
        evaluator: RowEvaluator,
        serving: Serving,
        population: int,
        generations: int,
        selects: bool,
        seed: int,
        most_rows: int,
    ) -> None:
        self.ladder, self._training, self._steps_for = ladder, training, steps_for
        self._evaluator, self._serving, self._seed = evaluator, serving, seed
        self.genes = Genes(ladder, serving, evaluator.ranks.first(self._importance_of_frames))
        self._population, self._most_rows = population, most_rows
        config = GAConfig(population_size=population)
        self._ga = GA(self.genes.coding, config, generations, generator(seed, "ga")) if selects else None
        self.best, self.front = np.zeros(0), np.full(len(LEVELS), np.inf)

    def _importance_of_frames(self) -> np.ndarray | None:
        if (frames := self._serving.frames) is None:
            return None
        graph = self.ladder[len(self.ladder) // 2]
        felt, _, variance = self._training.statistics(graph, generator(self._seed, "frames"))
        reads = graph.source < graph.n_inputs
        importance = graph.weight**2 * variance[graph.source] * felt[graph.target]
        return np.bincount(frames[graph.source[reads]], importance[reads], frames.max() + 1)

    @property
    def winner(self) -> Recipe:
        return self.genes.recipe(self.best)

    def ask(self, rng: np.random.Generator) -> np.ndarray:
        """Without selection, every genome is drawn afresh."""
        coding = self.genes.coding
        return self._ga.ask() if self._ga else coding.decode(coding.sample(self._population, rng))

    def step(self, rng: np.random.Generator) -> dict[str, Any]:
        """A generation, and its row of the history."""
        genomes = self.ask(rng)
        recipes = [self.genes.recipe(genome) for genome in genomes]
        costs = self.race(recipes)
        if self._ga:
            self._ga.tell(costs[:, 0])
        if not len(self.best) or costs[:, 0].min() < self.front[0]:
            self.best = genomes[costs[:, 0].argmin()]
        self.front = np.minimum(self.front, costs.min(0))
        shares = [level * self._serving.disagreement for level in LEVELS]
        return {
            **{key: value for key, value in (self._ga.record() if self._ga else {}).items() if "/" in key},
            **{
                f"front {share:.3g}": float(cost)
                for share, cost in sorted(zip(shares, self.front, strict=True))
            },
            "population_size": len(recipes),
            "fitness": float(self.front[0]),
            "stages": ", ".join(str(stage.edges) for stage in self.winner.stages),
            "best_macs": self.winner.stages[-1].edges,
            "mean_macs": float(np.mean([stage.edges for one in recipes for stage in one.stages])),
        }

    def race(self, recipes: Sequence[Recipe]) -> np.ndarray:
        """`[recipes, LEVELS]` costs. One that was left behind ranks after all that went on."""
        ranks, sizes = self._evaluator.ranks, [sum(stage.edges for stage in one.stages) for one in recipes]
        costs = np.array(ranks.map(lambda one: self.trial(one, 1), recipes, sizes))
        leaders = np.argsort(costs[:, 0], kind="stable")[: max(round(SURVIVORS * len(recipes)), 1)].tolist()
        longer = ranks.map(
            lambda one: self.trial(recipes[one], LONGER), leaders, [sizes[one] for one in leaders]
        )
        costs = np.maximum(costs, np.nextafter(np.max(longer, 0), np.inf))
        costs[leaders] = longer
        return costs

    @torch.no_grad()
    def trial(self, recipe: Recipe, length: int) -> list[float]:
        """Every trial learns from the same batches, so that chance tells no two apart."""
        evaluator, graphs = self._evaluator, []
        for stage in recipe.stages:
            larger = (one for one in map(recipe.narrowed, self.ladder[::-1]) if one.macs >= stage.edges)
            steps, rng = length * self._steps_for(stage.edges), generator(self._seed, "trial")
            graphs.append(
                recipe.cut(next(larger, self.ladder[0]), stage, self._training, steps, rng, TRIAL_CUTS)
            )
        rows = subsample(len(evaluator.validation.x), self._most_rows)
        outputs = evaluator.counter.run(PopulationNet(graphs, evaluator.device), evaluator.validation.x[rows])
        shares = [level * self._serving.disagreement for level in LEVELS]
        return self._serving.costs(graphs, list(outputs), shares, rows)

    def state_dict(self) -> dict[str, Any]:
        return {"ga": self._ga and self._ga.state_dict(), "best": self.best, "front": self.front}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self.front = state["best"], state["front"]
        if self._ga:
            self._ga.load_state_dict(state["ga"])
