"""What the designers HyperNEAT, CGP, SANE and ESP share.

All their nets fill in one template of possible nodes and edges, so a population is a few rectangular arrays.
"""

from typing import NamedTuple

import numpy as np

from neuroevo.core.errors import InputError
from neuroevo.evolve.loop import GraphDesigner
from neuroevo.evolve.population import SearchSpace
from neuroevo.evolve.search import SearchSettings
from neuroevo.evolve.tuners.base import Tuner
from neuroevo.evolve.tuners.mutation import MutationTuner
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.topology import starts_of

MAX_TEMPLATE_EDGES = 50_000_000  # in a whole population; each edge takes about 100 bytes while it runs


class TemplateDesigner(GraphDesigner):
    """A designer that fills in a template, and that mutates the weights itself."""

    evolves_weights = True

    def check(self, tuner: Tuner, search: SearchSettings, shape: tuple[int, ...] | None = None) -> None:
        if isinstance(tuner, MutationTuner) and tuner != MutationTuner():
            raise InputError(
                f"designer={self.name} mutates its own weights, so the settings of tuner=mutation have no "
                "effect. Drop them, and set designer.power instead."
            )


def check_edges(designer: str, nets: int, edges: int, fix: str) -> None:
    """Refuse a population that would not fit in memory. `fix` tells the user what to change."""
    if nets * edges > MAX_TEMPLATE_EDGES:
        raise InputError(
            f"designer={designer} would build {nets:,} x {edges:,} edges, and the limit is "
            f"{MAX_TEMPLATE_EDGES:,} in all. Use {fix}."
        )


def usual_width(space: SearchSpace, unfitted: int) -> int:
    """Return the default width of a hidden layer: `unfitted`, or more if a tuner fits the weights."""
    fitted = min(max(len(space.profile.usable) // 10, 16), 64)
    return max(fitted if space.fitted else unfitted, 2 * space.n_outputs)


class Template(NamedTuple):
    """The possible nodes and edges, numbered as in `Graph`. An array that all members share needs no `P`
    axis.
    """

    n_inputs: int
    n_outputs: int
    source: np.ndarray  # [P, edges]
    target: np.ndarray  # [P, edges]
    delayed: np.ndarray  # [P, edges]
    activation: np.ndarray  # [P, outputs + hidden]

    def filled(
        self,
        weight: np.ndarray,
        bias: np.ndarray,
        edges: np.ndarray | bool = True,
        nodes: np.ndarray | None = None,
    ) -> GraphBatch:
        """Build the graphs of a population. Edges and nodes keep the order of the template.

        Args:
            weight: `[P, edges]`.
            bias: `[P, outputs + hidden]`.
            edges: A mask of the edges that each member has.
            nodes: A mask of the nodes that each member has, or None for all of them.
        """
        edges = np.broadcast_to(edges, weight.shape)
        source, target, delayed = (
            np.broadcast_to(array, weight.shape)[edges] for array in (self.source, self.target, self.delayed)
        )
        if nodes is None:
            nodes = np.ones(bias.shape, dtype=bool)
        else:
            number = np.pad(nodes, ((0, 0), (self.n_inputs, 0)), constant_values=True).cumsum(1) - 1
            member = edges.nonzero()[0]
            source = number[member, source]
            target = number[member, target]
        return GraphBatch(
            self.n_inputs,
            self.n_outputs,
            starts_of(edges.sum(1)),
            starts_of(nodes.sum(1)),
            source,
            target,
            weight[edges].astype(np.float32, copy=False),
            bias[nodes].astype(np.float32, copy=False),
            np.broadcast_to(self.activation, bias.shape)[nodes].astype(np.uint8),
            delayed,
        )
