"""The size-against-error front: the best net on validation rows at each size."""

from typing import Any

import numpy as np

from neuroevo.evolve.evaluator import RowEvaluator
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph

MAX_CHAMPIONS = 5


class Front:
    """Sizes are classed by powers of two."""

    def __init__(self) -> None:
        self._best: dict[int, tuple[float, Graph]] = {}

    @property
    def best_verdict(self) -> float:
        return min(verdict for verdict, _ in self._best.values())

    def offer(self, graphs: GraphBatch, fitness: np.ndarray, evaluator: RowEvaluator) -> None:
        """Only the fittest of each size is shown the validation rows."""
        order = np.argsort(fitness, kind="stable")
        sizes, first = np.unique(np.frexp(graphs.macs[order])[1], return_index=True)
        leaders = graphs.take(order[first])
        for size, verdict, graph in zip(
            sizes.tolist(), evaluator.verdicts(leaders).tolist(), leaders, strict=True
        ):
            if size not in self._best or verdict < self._best[size][0]:
                self._best[size] = verdict, graph.pruned()

    def adopt(self, graph: Graph, evaluator: RowEvaluator) -> None:
        """Take a net in the place of the one of its size, unless that is both smaller and better."""
        size, verdict = graph.macs.bit_length(), float(evaluator.verdicts(GraphBatch.of([graph]))[0])
        held = self._best.get(size)
        if held is None or verdict < held[0] or graph.macs < held[1].macs:
            self._best[size] = verdict, graph

    def champions(self) -> list[Graph]:
        """Smallest first, each better than all smaller ones."""
        front: list[tuple[float, Graph]] = []
        for _, (verdict, graph) in sorted(self._best.items()):
            if not front or verdict < front[-1][0]:
                front.append((verdict, graph))
        return [graph for _, graph in front[-MAX_CHAMPIONS:]]

    def state_dict(self) -> dict[str, Any]:
        return {
            str(size): {"verdict": np.array([verdict]), "graph": graph.state_dict()}
            for size, (verdict, graph) in self._best.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best = {
            int(size): (float(entry["verdict"][0]), Graph(**entry["graph"])) for size, entry in state.items()
        }
