"""The ladder: a trained net that is pruned again and again to about half its size. Each rung may become a
stage.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from neuroevo.nets.graph import Graph
from neuroevo.nets.topology import depths
from neuroevo.train.pruning import CUTS, can_halve, prune_with_adamw
from neuroevo.train.trainer import AdamW

FOCUS = 0.5  # the share of a batch that is drawn from the hardest augmented samples
LAYERS = 5  # the layers of edges in the unrolled net
NODE_EDGES = 2.8  # a node takes as long to compute as this many edges
INPUT_EDGES = 5.3  # reading an input takes as long as this many edges


class Rung(NamedTuple):
    """One pruned net: its number of edges, and the share of hard samples in the batches that retrain it."""

    edges: int
    focus: float = FOCUS


@dataclass(frozen=True)
class Recipe:
    """How to prune the trained net into the stages of a cascade. The defaults are the recipe without
    evolution.
    """

    stages: tuple[Rung, ...] = ()  # smallest first
    inputs: np.ndarray | None = None  # [inputs]: a mask of the inputs that may be read
    # For each layer, the logarithm of a factor on the importance of its edges.
    favour: tuple[float, ...] = (0.0,) * LAYERS
    thrift: float = 0.0  # how strongly an edge is penalised for the cost of the two nodes that it needs

    def rungs(self, first: int, count: int) -> list[Rung]:
        """Return `count` rungs that halve `first` edges in turn. Each stage replaces the rung nearest in
        size.
        """
        rungs = [Rung(first >> step) for step in range(1, count + 1)]
        for stage in self.stages if rungs else ():
            rungs[int(np.clip(round(np.log2(first / stage.edges)), 1, count)) - 1] = stage
        return rungs

    def narrowed(self, graph: Graph) -> Graph:
        """Remove the inputs that may not be read. Inputs are centred, so this replaces each by its mean."""
        if self.inputs is None:
            return graph
        return graph.with_edges(np.r_[self.inputs, np.ones(len(graph.bias), bool)][graph.source]).pruned()

    def cut(
        self,
        graph: Graph,
        rung: Rung,
        training: AdamW,
        steps: int,
        rng: np.random.Generator,
        cuts: int = CUTS,
    ) -> Graph:
        """Prune the graph to the size of `rung` in `cuts` parts, with `steps` steps of retraining."""
        graph = self.narrowed(graph)
        training = training.focused(rung.focus)
        if not can_halve(graph):
            return graph
        return prune_with_adamw(graph, min(rung.edges, graph.macs), training, steps, rng, self._factors, cuts)

    def _factors(self, graph: Graph) -> np.ndarray | float:
        """Return the factors by which `favour` and `thrift` scale the importance of each edge."""
        if not (self.thrift or any(self.favour)):
            return 1.0
        source = graph.source
        target = graph.target
        layer = depths(source, target, graph.n_inputs + len(graph.bias))[target].clip(max=LAYERS) - 1
        upkeep = np.where(source < graph.n_inputs, INPUT_EDGES, NODE_EDGES) / np.bincount(source)[source]
        upkeep += NODE_EDGES / np.bincount(target)[target]
        return np.exp(self.favour)[layer] / (1 + self.thrift * upkeep)
