"""What every tuner is."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from neuroevo.nets.batch import GraphBatch

# Given member, source and target, each [edges]: how steeply the loss would change along each new edge.
# A tuner's are called by all ranks together.
EdgeGradients = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


class Generation(NamedTuple):
    """What a tuner is given."""

    graphs: GraphBatch
    settled: np.ndarray  # [P]: the members that blind weight mutation should leave alone
    progress: float  # from 0 in the first generation towards 1


class Tuned(NamedTuple):
    graphs: GraphBatch
    gradients: EdgeGradients | None = None
    record: dict[str, float] | None = None  # for the run's history


class SearchSize(NamedTuple):
    population: int
    generations: int
    restarts: int = 1


class Tuner(ABC):
    """It changes only weights and biases, and keeps no state from one generation to the next.

    Under torchrun all ranks call it alike. It may share its work through `evaluator.ranks`, and must leave
    `rng` the same on each.
    """

    fits_weights: ClassVar[bool] = True  # so well that a designer may add many new ones at once
    uses_gradients: ClassVar[bool] = False

    @property
    def distils(self) -> bool:
        """Whether it learns a fallback's logits in place of the labels."""
        return False

    @abstractmethod
    def tune(self, generation: Generation, evaluator: Any, rng: np.random.Generator) -> Tuned:
        """`evaluator` is an `Evaluator` and, for a tuner that uses gradients, a `RowEvaluator`."""

    def finish(self, champions: GraphBatch, evaluator: Any, rng: np.random.Generator) -> GraphBatch:
        """A last, longer effort on the champions."""
        return champions

    def search_size(self, large: bool, distilled: bool) -> SearchSize:
        """The defaults of the search settings, for `large` data or not."""
        return SearchSize(8, 60) if large else SearchSize(12, 20)

    def for_restart(self, index: int) -> Self:
        return self
