"""The trade-off between size and loss that a search has found."""

from typing import Any

import numpy as np

from neuroevo.evolve.evaluator import Evaluator
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph

MAX_CHAMPIONS = 5


class Front:
    """Keeps the net with the lowest validation loss in each size class. The classes are powers of two of
    edges.
    """

    def __init__(self) -> None:
        self._best: dict[int, tuple[float, Graph]] = {}

    @property
    def best_loss(self) -> float:
        """The lowest validation loss of any net."""
        return min(loss for loss, _ in self._best.values())

    def offer(self, graphs: GraphBatch, fitness: np.ndarray, evaluator: Evaluator) -> None:
        """Validate the fittest graph of each size class, and keep it if it beats the net that is held."""
        order = np.argsort(fitness, kind="stable")
        sizes, first = np.unique(np.frexp(graphs.macs[order])[1], return_index=True)
        leaders = graphs.take(order[first])
        losses = evaluator.validation_losses(leaders).tolist()
        for size, loss, graph in zip(sizes.tolist(), losses, leaders, strict=True):
            if size not in self._best or loss < self._best[size][0]:
                self._best[size] = loss, graph.pruned()

    def adopt(self, graph: Graph, evaluator: Evaluator) -> None:
        """Replace the net of this graph's size class, unless that net is at least as small and as good."""
        size = graph.macs.bit_length()
        loss = float(evaluator.validation_losses(GraphBatch.of([graph]))[0])
        held = self._best.get(size)
        if held is None or loss < held[0] or graph.macs < held[1].macs:
            self._best[size] = loss, graph

    def champions(self) -> list[Graph]:
        """Return the nets that beat all smaller ones, smallest first, and at most `MAX_CHAMPIONS`."""
        front: list[tuple[float, Graph]] = []
        for _, (loss, graph) in sorted(self._best.items()):
            if not front or loss < front[-1][0]:
                front.append((loss, graph))
        return [graph for _, graph in front[-MAX_CHAMPIONS:]]

    def state_dict(self) -> dict[str, Any]:
        return {
            str(size): {"verdict": np.array([loss]), "graph": graph.state_dict()}
            for size, (loss, graph) in self._best.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best = {
            int(size): (float(entry["verdict"][0]), Graph(**entry["graph"])) for size, entry in state.items()
        }
