"""What HyperNEAT, CGP, SANE and ESP share. Their nets all fill in one template of possible nodes and edges,
so a population is a few rectangular arrays.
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

MAX_TEMPLATE_EDGES = 50_000_000  # over a population; each takes about 100 bytes while it runs


class TemplateDesigner(GraphDesigner):
    evolves_weights = True

    def check(self, tuner: Tuner, search: SearchSettings, shape: tuple[int, ...] | None = None) -> None:
        if isinstance(tuner, MutationTuner) and tuner != MutationTuner():
            raise InputError(
                f"designer={self.name} mutates its own weights, so the settings of tuner=mutation have no "
                "effect. Drop them, and set designer.power instead."
            )


def check_edges(designer: str, nets: int, edges: int, fix: str) -> None:
    if nets * edges > MAX_TEMPLATE_EDGES:
        raise InputError(
            f"designer={designer} would build {nets:,} x {edges:,} edges, and the limit is "
            f"{MAX_TEMPLATE_EDGES:,} in all. Use {fix}."
        )


def usual_width(space: SearchSpace, unfitted: int) -> int:
    """Of a hidden layer. A tuner can fit far more weights than mutation can find."""
    fitted = min(max(len(space.profile.usable) // 10, 16), 64)
    return max(fitted if space.fitted else unfitted, 2 * space.n_outputs)


class Template(NamedTuple):
    """Nodes are numbered as in `Graph`. An array that is the same for all members needs no `P` axis."""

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
        """Each member with those `edges` and `nodes` that its masks mark, in the template's order."""
        edges = np.broadcast_to(edges, weight.shape)
        source, target, delayed = (
            np.broadcast_to(array, weight.shape)[edges] for array in (self.source, self.target, self.delayed)
        )
        if nodes is None:
            nodes = np.ones(bias.shape, dtype=bool)
        else:
            number = np.pad(nodes, ((0, 0), (self.n_inputs, 0)), constant_values=True).cumsum(1) - 1
            member = edges.nonzero()[0]
            source, target = number[member, source], number[member, target]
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
