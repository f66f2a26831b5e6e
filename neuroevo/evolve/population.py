"""The interface between a designer and the search that runs it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from neuroevo.core.errors import InputError
from neuroevo.data.inputs import InputProfile
from neuroevo.evolve.tuners.base import EdgeGradients
from neuroevo.nets.activations import require_built_in
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph

MAX_POPULATION = 1_000_000


@dataclass(frozen=True, kw_only=True)
class SearchSpace:
    """The kind and the number of graphs that a designer should propose."""

    profile: InputProfile
    n_outputs: int
    population: int
    generations: int
    fitted: bool  # whether a tuner fits the weights, so that many edges can be added at once
    large: bool = False  # whether there are gradients and enough rows to train a large net from the start
    recurrent: bool = False  # whether edges may be delayed
    tuned: bool = True  # whether there is any tuner; without one, the designer must change the weights
    own_activations: bool = False  # whether nodes may have activations that the user has added

    @property
    def n_inputs(self) -> int:
        """The number of inputs of each graph."""
        return len(self.profile.centre)

    def checked(self, asked: GraphBatch, designer: str) -> GraphBatch:
        """Return the graphs of a designer as a batch, or raise an InputError if they do not fit."""
        graphs = GraphBatch.of(asked)
        if (graphs.n_inputs, graphs.n_outputs) != (self.n_inputs, self.n_outputs):
            raise InputError(
                f"The designer {designer} gave graphs of {graphs.n_inputs} inputs and {graphs.n_outputs} "
                f"outputs. Use space.n_inputs ({self.n_inputs}) and space.n_outputs ({self.n_outputs})."
            )
        if not self.recurrent and graphs.delayed.any():
            raise InputError(f"The designer {designer} gave delayed edges, though space.recurrent is false.")
        if not self.own_activations:
            require_built_in([graphs.activation.max()], "A search on rows")
        return graphs


class Population(ABC):
    """The state of a designer during one search. It proposes graphs, and learns from their losses."""

    # [P]: the members of the last ask() whose weights random mutation should not change.
    settled: np.ndarray | None = None
    # False promises that a result of state_dict() never changes later, which spares the search a copy of it.
    changes_state_in_place = True
    noisy = False  # whether the loss of one net varies; `Evolution` sets this before each tell()

    @abstractmethod
    def ask(self) -> GraphBatch:
        """Return the graphs of the next generation, as a batch or a list."""

    @abstractmethod
    def tell(self, graphs: GraphBatch, losses: np.ndarray, gradients: EdgeGradients | None = None) -> None:
        """Take back the graphs of the last `ask`, with tuned weights, and their `[P]` losses.

        `gradients` is given only by a tuner that can tell which new edges would help.
        """

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Return NumPy arrays and JSON values from which an interrupted search can continue."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a result of `state_dict`."""

    def refresh(self, keep_best: bool) -> None:  # noqa: B027
        """React to a change of the training rows, after which earlier losses are out of date.

        If `keep_best` is true, the best member of the last `tell` is the best so far and should be
        remembered. Otherwise, the member that was remembered before should return to the population.
        """

    def start_from(self, graph: Graph) -> None:
        """Make the search start around this net. It is called before the first `ask`."""
        raise InputError("This designer cannot start from a given net. Use designer='neat'.")

    def favourite(self) -> Graph | None:
        """Return a net that should beat the average member, such as the mean of the distribution."""
        return None

    def record(self) -> dict[str, Any]:
        """Return values for this generation's row of the history."""
        return {}
