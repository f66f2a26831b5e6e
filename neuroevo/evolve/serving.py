"""The expected cost of serving a cascade of evolved nets, which is the fitness of a whole cascade."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from neuroevo.cascade.choice import Option, expected_costs
from neuroevo.cascade.cost import MacCost, StageCost
from neuroevo.cascade.harm import disagreement_chance
from neuroevo.cascade.outputs import Classification
from neuroevo.cascade.routing import POOLING, Work
from neuroevo.nets.graph import Graph
from neuroevo.runtimes.cost import Cost


@dataclass(frozen=True, kw_only=True)
class Serving:
    """What a search must know about the cascade that its nets will be stages of."""

    cost: MacCost
    last_resort: Cost  # of a row that all nets defer: the fallback, or its cheapest whole compressed model
    disagreement: float  # roughly the share of the rows on which the budget lets the answer differ
    max_stages: int
    teacher: Callable[[], Any]  # returns the fallback's scores for the validation rows
    features: Callable[[np.ndarray], Cost]  # returns the cost of computing these inputs of the nets
    frames: np.ndarray | None = None  # [inputs]: the time frame of each, if unread frames are not computed

    def costs(
        self,
        graphs: Sequence[Graph],
        outputs: Sequence[Tensor],
        shares: Sequence[float],
        rows: np.ndarray | slice = slice(None),
    ) -> list[float]:
        """Return the cost per row of a cascade with these graphs as its stages, for each of the `shares`.

        Args:
            graphs: the nets, in the order in which they run.
            outputs: the `[N, outputs]` outputs of each net on the validation rows that `rows` selects.
            shares: the shares of the rows on which the cascade may disagree with the fallback.
            rows: positions among the validation rows.
        """
        features = self.features(np.unique(np.concatenate([graph.inputs_read for graph in graphs])))
        output = Classification(self.teacher().shape[1])
        options = []
        for number, (graph, scores) in enumerate(zip(graphs, outputs, strict=True)):
            if not scores.isfinite().all():
                return [np.inf] * len(shares)
            scores = scores.cpu()
            net = self.cost.of_model(graph, graph.macs)
            cost = StageCost(
                Work({number: net.row, POOLING: features.row}),
                Work({number: net.call, POOLING: features.call}),
            )
            chance = disagreement_chance(scores[:, : output.n_scores], self.teacher().cpu()[rows])
            options.append(Option(cost, output.confidence(scores).numpy(), chance))
        costs = expected_costs(options, self.last_resort, self.cost, shares)
        return [self.cost.per_row() + cost for cost in costs]
