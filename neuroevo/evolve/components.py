"""The contracts between the loop, the designers and the tuners."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from neuroevo.data.inputs import InputProfile
from neuroevo.evolve.evaluator import RowEvaluator
from neuroevo.nets.batch import GraphBatch

# Given member, source and target, each [edges]: how steeply the loss would change along each new edge.
# A tuner's are called by all ranks together.
EdgeGradients = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True, kw_only=True)
class SearchSpace:
    """What a designer is asked for."""

    profile: InputProfile
    n_outputs: int
    population: int
    generations: int
    fitted: bool  # whether a tuner fits the weights, so that many new ones can be added at once
    large: bool = False  # whether gradients and many rows can train a large net from the start

    @property
    def n_inputs(self) -> int:
        return len(self.profile.centre)


class Designer(Protocol):
    """Proposes structures."""

    settled: np.ndarray  # [P]: members of the last ask() that blind weight mutation must leave alone

    def ask(self) -> GraphBatch: ...

    def tell(self, graphs: GraphBatch, losses: np.ndarray, gradients: EdgeGradients | None = None) -> None:
        """Take the graphs back, tuned, with their `[P]` losses."""

    def refresh(self, keep_best: bool) -> None:
        """The rows have changed. Keep the best of the last tell(), or reinsert the one kept before."""

    def record(self) -> dict[str, Any]:
        """A flat row for the run's history."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Tuned(NamedTuple):
    graphs: GraphBatch
    gradients: EdgeGradients | None = None
    record: dict[str, float] | None = None  # for the run's history


class Tuner(Protocol):
    """Changes only numbers, and keeps no state from one generation to the next.

    All ranks call it alike. It shares its work through `evaluator.ranks`, and leaves `rng` the same on each.
    """

    def tune(
        self,
        graphs: GraphBatch,
        settled: np.ndarray,
        evaluator: RowEvaluator,
        progress: float,
        rng: np.random.Generator,
    ) -> Tuned:
        """`progress` runs from 0 in the first generation towards 1."""

    def finish(self, champions: GraphBatch, evaluator: RowEvaluator, rng: np.random.Generator) -> GraphBatch:
        """A last, longer effort on the champions, kept where validation agrees."""
