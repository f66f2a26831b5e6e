"""Evolving whole cascades. A genome is a `Recipe`, and its fitness is the expected cost of a row within the
budget.

A trial prunes each stage from the next larger rung of a quickly trained ladder, and so inherits its weights.
Every recipe gets a short trial, and the best quarter get a longer one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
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
from neuroevo.optim.race import Race
from neuroevo.optim.state import Stateful
from neuroevo.train.trainer import AdamW

# Costs are recorded at these multiples of the allowed disagreement. The cost at the first is the fitness.
LEVELS = (1, 0.25, 0.5, 2, 4)
SURVIVORS = 0.25  # the share of the recipes that get a second trial
LONGER = 3  # the second trial trains this many times as long
TRIAL_CUTS = 2  # a trial prunes in this many parts
LARGEST_STAGE = 64_000  # in edges; the trial of a larger stage would take as long as many others
# The genes, each as its lowest value, its highest value and its number of bits.
SHAPING = [(-1.5, 1.5, 3)] * LAYERS + [(0.0, 2.0, 2)]  # `Recipe.favour` for each layer, then `Recipe.thrift`
FOCUS = (0.2, 0.9, 3)  # `Rung.focus`
KEPT_FRAMES = (-3.0, 0.0, 5)  # the logarithm of the share of the frames that are read
FRAME_FAVOUR = (-1.0, 1.0, 2)  # the logarithm of a factor on the importance of a frame


class Genes:
    """The coding of a `Recipe` for the GA.

    The genes are the number of stages, a size and a focus for each stage, the shaping of the layers, and, for
    inputs that are made of frames such as a spectrogram, which frames are read.
    """

    def __init__(self, ladder: Sequence[Graph], serving: Serving, importance: np.ndarray | None) -> None:
        """`importance` says how much the trained net relies on each frame, or is None without frames."""
        self.n_stages = serving.max_stages
        self._frames = serving.frames
        self._importance = importance
        least = max(ladder[-1].macs, 1)
        size = np.log2(least), np.log2(max(min(LARGEST_STAGE, ladder[0].macs), 2 * least)), 4
        genes = [(0.51, self.n_stages + 0.49, 3), *[size, FOCUS] * self.n_stages, *SHAPING]
        if importance is not None:
            genes += [KEPT_FRAMES, *[FRAME_FAVOUR] * len(importance)]
        table = np.array(genes)
        self.coding = BinaryCoding(table[:, :2], (table[:, 1] - table[:, 0]) / (2 ** table[:, 2] - 1.5))

    def recipe(self, values: np.ndarray) -> Recipe:
        """Convert the decoded values of one genome to a recipe."""
        count, stages, shaping, frames = np.split(values, np.cumsum([1, 2 * self.n_stages, len(SHAPING)]))
        used = stages.reshape(-1, 2)[: round(count[0])].tolist()
        rungs = sorted({round(2**size): Rung(round(2**size), focus) for size, focus in used}.values())
        inputs = None
        if self._importance is not None and self._frames is not None:
            ranked = np.argsort(-self._importance * np.exp(frames[1:]), kind="stable")
            inputs = np.isin(self._frames, ranked[: max(round(np.exp(frames[0]) * len(ranked)), 1)])
        return Recipe(tuple(rungs), inputs, tuple(shaping[:-1].tolist()), float(shaping[-1]))


@dataclass
class CascadeEvolution(Stateful):
    """Searches for the recipe that gives the cheapest cascade."""

    ladder: list[Graph]  # the nets that trials are pruned from, largest first
    training: AdamW  # retrains a net while it is pruned
    steps_for: Callable[[int], int]  # the training steps of a short trial, for a stage of this many edges
    evaluator: RowEvaluator
    serving: Serving  # gives the cost of a cascade
    population: int
    generations: int
    selects: bool  # if false, all recipes are random, as a baseline
    seed: int
    most_rows: int  # the most validation rows on which a trial is scored

    saved = ("_ga", "best", "front")

    def __post_init__(self) -> None:
        self.genes = Genes(self.ladder, self.serving, self.evaluator.ranks.first(self._importance_of_frames))
        config = GAConfig(population_size=self.population)
        rng = generator(self.seed, "ga")
        self._ga = GA(self.genes.coding, config, self.generations, rng) if self.selects else None
        self._shares = [level * self.serving.disagreement for level in LEVELS]
        self.best = np.zeros(0)  # the genome of the winner
        self.front = np.full(len(LEVELS), np.inf)  # the lowest cost so far at each of LEVELS

    def _importance_of_frames(self) -> np.ndarray | None:
        if (frames := self.serving.frames) is None:
            return None
        graph = self.ladder[len(self.ladder) // 2]
        sensitivity, _, variance = self.training.statistics(graph, generator(self.seed, "frames"))
        reads = graph.source < graph.n_inputs
        importance = graph.weight**2 * variance[graph.source] * sensitivity[graph.target]
        return np.bincount(frames[graph.source[reads]], importance[reads], frames.max() + 1)

    @property
    def winner(self) -> Recipe:
        """The recipe with the lowest cost so far."""
        return self.genes.recipe(self.best)

    def ask(self, rng: np.random.Generator) -> np.ndarray:
        """Return the genomes of the next generation. Without selection, they are all random."""
        coding = self.genes.coding
        return self._ga.ask() if self._ga else coding.decode(coding.sample(self.population, rng))

    def step(self, rng: np.random.Generator) -> dict[str, Any]:
        """Run one generation, and return its row of the history."""
        genomes = self.ask(rng)
        recipes = [self.genes.recipe(genome) for genome in genomes]
        costs = self.race(recipes)
        if self._ga:
            self._ga.tell(costs[:, 0])
        if not len(self.best) or costs[:, 0].min() < self.front[0]:
            self.best = genomes[costs[:, 0].argmin()]
        self.front = np.minimum(self.front, costs.min(0))
        ga_record = self._ga.record() if self._ga else {}
        front = sorted(zip(self._shares, self.front, strict=True))
        return {
            **{key: value for key, value in ga_record.items() if "/" in key},  # the operators' probabilities
            **{f"front {share:.3g}": float(cost) for share, cost in front},
            "population_size": len(recipes),
            "fitness": float(self.front[0]),
            "stages": ", ".join(str(stage.edges) for stage in self.winner.stages),
            "best_macs": self.winner.stages[-1].edges,
            "mean_macs": float(np.mean([stage.edges for recipe in recipes for stage in recipe.stages])),
        }

    def race(self, recipes: Sequence[Recipe]) -> np.ndarray:
        """Return the `[recipes, LEVELS]` costs. A recipe that dropped out ranks after all that did not."""
        race = Race.of(len(recipes))
        costs = self._trials(recipes, length=1)
        race.tell(costs[:, :1])
        race.keep_best(max(round(SURVIVORS * len(recipes)), 1))
        final_costs = self._trials([recipes[index] for index in race.running], LONGER)
        costs = np.maximum(costs, np.nextafter(final_costs.max(0), np.inf))
        costs[race.running] = final_costs
        return costs

    def _trials(self, recipes: Sequence[Recipe], length: int) -> np.ndarray:
        sizes = [sum(stage.edges for stage in recipe.stages) for recipe in recipes]
        return np.array(self.evaluator.ranks.map(lambda recipe: self.trial(recipe, length), recipes, sizes))

    @torch.no_grad()
    def trial(self, recipe: Recipe, length: int) -> list[float]:
        """Build the stages of a recipe, and return the cost of their cascade at each of `LEVELS`.

        All trials train on the same batches, so that their differences are not due to chance.
        """
        evaluator = self.evaluator
        graphs = []
        for stage in recipe.stages:
            larger = (rung for rung in map(recipe.narrowed, self.ladder[::-1]) if rung.macs >= stage.edges)
            steps = length * self.steps_for(stage.edges)
            rng = generator(self.seed, "trial")
            source = next(larger, self.ladder[0])
            graphs.append(recipe.cut(source, stage, self.training, steps, rng, TRIAL_CUTS))
        rows = subsample(len(evaluator.validation.x), self.most_rows)
        outputs = evaluator.counter.run(PopulationNet(graphs, evaluator.device), evaluator.validation.x[rows])
        return self.serving.costs(graphs, list(outputs), self._shares, rows)
