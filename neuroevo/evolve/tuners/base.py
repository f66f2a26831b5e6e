"""The interface of a tuner, which fits the weights and biases of the graphs that a designer proposes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from neuroevo.evolve.tuners.threaded import as_generator
from neuroevo.nets.batch import GraphBatch

# Takes the member, the source and the target of possible new edges, each [edges], and returns how steeply the
# loss would change along each of them. All ranks must call it together.
EdgeGradients = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


class Generation(NamedTuple):
    """The graphs that a tuner is to fit."""

    graphs: GraphBatch
    settled: np.ndarray  # [P]: the members whose weights random mutation should not change
    progress: float  # it rises from 0 in the first generation towards 1


class Tuned(NamedTuple):
    """The graphs with their new weights and biases, and what else the tuner found out."""

    graphs: GraphBatch
    gradients: EdgeGradients | None = None
    record: dict[str, float] | None = None  # values for the history of the run


# A generator that yields graphs to be scored, receives their [P] losses, and at last returns its result.
Trials = Generator[GraphBatch, np.ndarray, Tuned]


class SearchSize(NamedTuple):
    """How many searches run, for how long, and with how many nets."""

    population: int
    generations: int
    restarts: int = 1


class Tuner(ABC):
    """Changes only weights and biases, and keeps no state from one generation to the next.

    Under torchrun, all ranks call it with the same arguments. It may share its work through
    `evaluator.ranks`, and must leave `rng` in the same state on every rank.
    """

    fits_weights: ClassVar[bool] = True  # whether it is good enough for a designer to add many edges at once
    uses_gradients: ClassVar[bool] = False

    @property
    def distils(self) -> bool:
        """Whether it learns the logits of a fallback instead of the labels."""
        return False

    @abstractmethod
    def tune(self, generation: Generation, evaluator: Any, rng: np.random.Generator) -> Tuned:
        """Return the graphs of `generation` with new weights and biases, and leave the originals unchanged.

        `evaluator` is an `Evaluator`. For a tuner that uses gradients, it is a `RowEvaluator`.
        """

    def trials(self, generation: Generation, rng: np.random.Generator) -> Trials:
        """Tune as a generator, for `Evolution`, where the losses arrive later: `losses = yield graphs`.

        By default, `tune` runs in a thread that waits for each batch of losses. The built-in tuners override
        this method, and need no thread.
        """
        return as_generator(lambda evaluator: self.tune(generation, evaluator, rng))

    def finish(self, champions: GraphBatch, evaluator: Any, rng: np.random.Generator) -> GraphBatch:
        """Tune the champions once more at the end of the search, with a larger effort."""
        return champions

    def search_size(self, large: bool, distilled: bool) -> SearchSize:
        """Return the default size of a search, for large or small data, with or without distillation."""
        return SearchSize(8, 60) if large else SearchSize(12, 20)

    def for_restart(self, index: int) -> Self:
        """Return the tuner for the search with this index, which may have other settings."""
        return self
