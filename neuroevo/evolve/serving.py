"""What a cascade of evolved nets is expected to cost in service: the fitness of a whole cascade."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from neuroevo.cascade.choice import Option, expected_costs
from neuroevo.cascade.cost import MacCost, StageCost
from neuroevo.cascade.harm import disagreement_chance
from neuroevo.cascade.routing import POOLING, Work
from neuroevo.nets.graph import Graph
from neuroevo.nets.margin import margin
from neuroevo.runtimes.cost import Cost


@dataclass(frozen=True, kw_only=True)
class Serving:
    cost: MacCost
    last_resort: Cost  # of a row that every net defers: the fallback, or its cheapest whole copy
    disagreement: float  # the share of the rows on which the budget lets the answer differ, roughly
    max_stages: int
    teacher: Callable[[], Any]  # the fallback's scores for the validation rows
    features: Callable[[np.ndarray], Cost]  # of making these inputs for the nets
    frames: np.ndarray | None = None  # [inputs]: the frame of each, if a frame that is not read is not made

    def costs(
        self,
        graphs: Sequence[Graph],
        outputs: Sequence[Tensor],
        shares: Sequence[float],
        rows: np.ndarray | slice = slice(None),
    ) -> list[float]:
        """Of one row, through these stages in turn, at each of these `shares` of disagreement.

        `outputs` are the stages' on those of the validation `rows`.
        """
        features = self.features(np.unique(np.concatenate([graph.inputs_read for graph in graphs])))
        options, n_classes = [], self.teacher().shape[1]
        for number, (graph, scores) in enumerate(zip(graphs, outputs, strict=True)):
            if not scores.isfinite().all():
                return [np.inf] * len(shares)
            own, scores = self.cost.of_model(graph, graph.macs), scores.cpu()
            price = StageCost(
                Work({number: own.row, POOLING: features.row}),
                Work({number: own.call, POOLING: features.call}),
            )
            chance = disagreement_chance(scores[:, :n_classes], self.teacher().cpu()[rows])
            options.append(Option(price, margin(scores, n_classes).numpy(), chance))
        return [
            self.cost.per_row() + one for one in expected_costs(options, self.last_resort, self.cost, shares)
        ]
