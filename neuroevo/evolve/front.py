"""The size-against-error front: the best net on validation rows at each size."""

from typing import Any

import numpy as np

from neuroevo.evolve.evaluator import Evaluator
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph

MAX_CHAMPIONS = 5


class Front:
    """Sizes are classed by powers of two."""

    def __init__(self) -> None:
        self._best: dict[int, tuple[float, Graph]] = {}

    @property
    def best_loss(self) -> float:
        return min(loss for loss, _ in self._best.values())

    def offer(self, graphs: GraphBatch, fitness: np.ndarray, evaluator: Evaluator) -> None:
        """Only the fittest of each size is shown the validation rows."""
        order = np.argsort(fitness, kind="stable")
        sizes, first = np.unique(np.frexp(graphs.macs[order])[1], return_index=True)
        leaders = graphs.take(order[first])
        for size, loss, graph in zip(
            sizes.tolist(), evaluator.validation_losses(leaders).tolist(), leaders, strict=True
        ):
            if size not in self._best or loss < self._best[size][0]:
                self._best[size] = loss, graph.pruned()

    def adopt(self, graph: Graph, evaluator: Evaluator) -> None:
        """Take a net in the place of the one of its size, unless that is both smaller and better."""
        size, loss = graph.macs.bit_length(), float(evaluator.validation_losses(GraphBatch.of([graph]))[0])
        held = self._best.get(size)
        if held is None or loss < held[0] or graph.macs < held[1].macs:
            self._best[size] = loss, graph

    def champions(self) -> list[Graph]:
        """Smallest first, each better than all smaller ones."""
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
