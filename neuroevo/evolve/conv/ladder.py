"""The ladder: a trained net, pruned again and again to about half. Any rung may become a stage."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from neuroevo.nets.graph import Graph
from neuroevo.nets.topology import depths
from neuroevo.train.pruning import CUTS, can_halve, prune_with_adamw
from neuroevo.train.trainer import AdamW

FOCUS = 0.5  # the share of a batch that is drawn from the hardest views
LAYERS = 5
NODE_EDGES, INPUT_EDGES = 2.8, 5.3  # so many edges take as long as a node, or as reading an input


class Rung(NamedTuple):
    edges: int
    focus: float = FOCUS


@dataclass(frozen=True)
class Recipe:
    """How to cut a cascade from the trained net. As it comes, it is the fixed recipe."""

    stages: tuple[Rung, ...] = ()  # smallest first
    inputs: np.ndarray | None = None  # [inputs]: those that may be read
    favour: tuple[float, ...] = (
        0.0,
    ) * LAYERS  # the logarithm of a factor on the importance of a layer's edges
    thrift: float = 0.0  # how far an edge is charged for keeping its two nodes alive

    def rungs(self, first: int, count: int) -> list[Rung]:
        """The halves of `first` edges, of which the nearest gives its place to each stage."""
        rungs = [Rung(first >> step) for step in range(1, count + 1)]
        for stage in self.stages if rungs else ():
            rungs[int(np.clip(round(np.log2(first / stage.edges)), 1, count)) - 1] = stage
        return rungs

    def narrowed(self, graph: Graph) -> Graph:
        """Without the other inputs. They are scaled, so that zero stands for the mean of each."""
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
        graph, training = self.narrowed(graph), training.focused(rung.focus)
        if not can_halve(graph):
            return graph
        return prune_with_adamw(graph, min(rung.edges, graph.macs), training, steps, rng, self._factors, cuts)

    def _factors(self, graph: Graph) -> np.ndarray | float:
        if not (self.thrift or any(self.favour)):
            return 1.0
        source, target = graph.source, graph.target
        layer = depths(source, target, graph.n_inputs + len(graph.bias))[target].clip(max=LAYERS) - 1
        upkeep = np.where(source < graph.n_inputs, INPUT_EDGES, NODE_EDGES) / np.bincount(source)[source]
        upkeep += NODE_EDGES / np.bincount(target)[target]
        return np.exp(self.favour)[layer] / (1 + self.thrift * upkeep)
