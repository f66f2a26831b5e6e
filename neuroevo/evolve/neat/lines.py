"""A species of one topology, with the strategy that evolves its weights and a record of its progress."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from neuroevo.evolve.neat.genomes import Genomes
from neuroevo.nets.batch import GraphBatch
from neuroevo.optim.strategy import DISTRIBUTION, Strategy

TOLERANCE = 0.01  # a smaller relative gain is not progress
SMOOTHING = 0.2  # the weight of the newest generation in the smoothed median


@dataclass
class LossRecord:
    """Tracks whether a species still improves.

    The median loss is tracked beside the lowest loss, because it keeps falling after a lucky sample. Under
    noise, only the median counts.
    """

    first: float = math.inf  # the first generation's median
    lowest: float = math.inf
    median: float = math.inf  # smoothed over the generations
    lowest_mark: float = math.inf  # the values of those two when each last made progress
    median_mark: float = math.inf
    idle: int = 0  # generations since either made progress

    def loss(self, noisy: bool) -> float:
        """Return the loss by which the species is judged."""
        return self.median if noisy else self.lowest

    def least_gain(self, noisy: bool) -> float:
        """Return the smallest gain that counts as progress.

        It is a share of the loss, or of the total gain so far if that is smaller, because a loss of zero may
        have no special meaning.
        """
        loss = self.loss(noisy)
        return TOLERANCE * min(abs(loss), abs(self.first - loss)) if math.isfinite(loss) else 0.0

    def update(self, lowest: float, median: float, noisy: bool) -> bool:
        """Take a generation's lowest and median loss, and return whether the species has converged."""
        self.lowest = min(self.lowest, lowest)
        self.idle += 1
        if self.first == math.inf:
            self.first = self.median = median
        elif math.isfinite(median):
            self.median += SMOOTHING * (median - self.median)
        least = self.least_gain(noisy)
        if self.lowest < self.lowest_mark - least and not noisy:
            self.lowest_mark = self.lowest
            self.idle = 0
        if self.median < self.median_mark - least:
            self.median_mark = self.median
            self.idle = 0
        return not noisy and median - self.lowest < least


@dataclass
class Line:
    """A species whose members all have one topology, and differ only in their weights."""

    genome: Genomes
    strategy: Strategy
    progress: LossRecord
    shrinking: bool = False  # whether it has ended, and its next generation tries smaller versions of it
    shrunk: bool = False  # whether it began as such a version

    def __post_init__(self) -> None:
        # The graph holds the best weights so far or, under noise, the mean of the strategy.
        self.graph = self.genome.graphs()[0]

    def tuned_genome(self) -> Genomes:
        """Return the genome with the weights that have been evolved for it."""
        return self.genome.with_numbers(GraphBatch.of([self.graph]))

    def state_dict(self) -> dict[str, Any]:
        """Return the state between two generations, when the strategy has no samples that await losses."""
        return {
            "genome": self.genome.state_dict(),
            "numbers": self.graph.vector,
            "strategy": {name: getattr(self.strategy, name) for name in DISTRIBUTION},
            "progress": dict(vars(self.progress)),
            "flags": [self.shrinking, self.shrunk],
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], rng: np.random.Generator) -> Self:
        """Restore a species from `state_dict`. Its strategy draws from `rng`."""
        strategy = Strategy(state["numbers"], np.ones(len(state["numbers"])), rng)
        strategy.load_state_dict(strategy.state_dict() | state["strategy"])
        flags = state.get("flags", [])  # the files of earlier releases have none
        line = cls(Genomes.from_state(state["genome"]), strategy, LossRecord(**state["progress"]), *flags)
        line.graph = line.graph.with_vector(state["numbers"])
        return line
