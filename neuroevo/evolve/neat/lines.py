"""A species of one topology, with the strategy that evolves its weights and the record of its progress."""

import math
from dataclasses import dataclass
from typing import Any

from neuroevo.evolve.neat.genomes import Genomes
from neuroevo.nets.batch import GraphBatch
from neuroevo.optim.strategy import Strategy

TOLERANCE = 0.01
SMOOTHING = 0.2


@dataclass
class LossRecord:
    """The median loss goes on falling after a lucky sample, and under noise it alone counts."""

    first: float = math.inf  # the first generation's median
    lowest: float = math.inf
    median: float = math.inf  # smoothed over the generations
    lowest_mark: float = math.inf  # where each stood when it last made progress
    median_mark: float = math.inf
    idle: int = 0

    def loss(self, noisy: bool) -> float:
        return self.median if noisy else self.lowest

    def least_gain(self, noisy: bool) -> float:
        """What counts as progress: a share of the loss, or of all gains, as its zero may mean nothing."""
        loss = self.loss(noisy)
        return TOLERANCE * min(abs(loss), abs(self.first - loss)) if math.isfinite(loss) else 0.0

    def update(self, lowest: float, median: float, noisy: bool) -> bool:
        """Whether it has converged."""
        self.lowest, self.idle = min(self.lowest, lowest), self.idle + 1
        if self.first == math.inf:
            self.first = self.median = median
        elif math.isfinite(median):
            self.median += SMOOTHING * (median - self.median)
        least = self.least_gain(noisy)
        if self.lowest < self.lowest_mark - least and not noisy:
            self.lowest_mark, self.idle = self.lowest, 0
        if self.median < self.median_mark - least:
            self.median_mark, self.idle = self.median, 0
        return not noisy and median - self.lowest < least


@dataclass
class Line:
    genome: Genomes
    strategy: Strategy
    progress: LossRecord

    def __post_init__(self) -> None:
        self.graph = self.genome.graphs()[0]  # with the best weights so far or, under noise, the mean

    def tuned_genome(self) -> Genomes:
        return self.genome.with_numbers(GraphBatch.of([self.graph]))

    def state_dict(self) -> dict[str, Any]:
        return {
            "genome": self.genome.state_dict(),
            "numbers": self.graph.vector,
            "strategy": self.strategy.state_dict(),
            "progress": dict(vars(self.progress)),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Line":
        line = cls(
            Genomes.from_state(state["genome"]),
            Strategy(**state["strategy"]),
            LossRecord(**state["progress"]),
        )
        line.graph = line.graph.with_vector(state["numbers"])
        return line
