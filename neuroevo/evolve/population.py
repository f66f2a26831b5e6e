"""The ask-and-tell side of a designer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from neuroevo.core.errors import InputError
from neuroevo.data.inputs import InputProfile
from neuroevo.evolve.tuners.base import EdgeGradients
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph


@dataclass(frozen=True, kw_only=True)
class SearchSpace:
    """What a designer is asked for."""

    profile: InputProfile
    n_outputs: int
    population: int
    generations: int
    fitted: bool  # whether a tuner fits the weights, so that many new ones can be added at once
    large: bool = False  # whether gradients and many rows can train a large net from the start
    recurrent: bool = False  # whether edges may be delayed
    tuned: bool = True  # false: there is no tuner at all, so the designer must vary the weights itself

    @property
    def n_inputs(self) -> int:
        return len(self.profile.centre)

    def checked(self, asked: GraphBatch, designer: str) -> GraphBatch:
        graphs = GraphBatch.of(asked)
        if (graphs.n_inputs, graphs.n_outputs) != (self.n_inputs, self.n_outputs):
            raise InputError(
                f"The designer {designer} gave graphs of {graphs.n_inputs} inputs and {graphs.n_outputs} "
                f"outputs. Use space.n_inputs ({self.n_inputs}) and space.n_outputs ({self.n_outputs})."
            )
        if not self.recurrent and graphs.delayed.any():
            raise InputError(f"The designer {designer} gave delayed edges, though space.recurrent is false.")
        return graphs


class Population(ABC):
    """It proposes graphs, and learns from their losses."""

    settled: np.ndarray | None = None  # [P]: members of the last ask() that blind mutation should leave alone
    noisy = False  # `Evolution` sets it before each tell(): whether one net's loss varies

    @abstractmethod
    def ask(self) -> GraphBatch:
        """A list of graphs will do too."""

    @abstractmethod
    def tell(self, graphs: GraphBatch, losses: np.ndarray, gradients: EdgeGradients | None = None) -> None:
        """Take the graphs back, tuned, with their `[P]` losses."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """NumPy arrays and JSON values, from which an interrupted search goes on."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def refresh(self, keep_best: bool) -> None:  # noqa: B027
        """The rows have changed. Keep the best of the last tell(), or reinsert the one kept before."""

    def start_from(self, graph: Graph) -> None:
        """Before the first ask(): search around this net."""
        raise InputError("This designer cannot start from a given net. Use designer='neat'.")

    def favourite(self) -> Graph | None:
        """A net that should beat the members on average, such as the mean that they were drawn around."""
        return None

    def record(self) -> dict[str, Any]:
        """A flat row for the run's history."""
        return {}
