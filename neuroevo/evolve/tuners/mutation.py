"""NEAT's own weight mutation: blind changes, which selection then judges."""

from dataclasses import dataclass, replace

import numpy as np

from neuroevo.core.errors import check_range
from neuroevo.evolve.components import Tuned
from neuroevo.evolve.evaluator import RowEvaluator
from neuroevo.nets.batch import GraphBatch


@dataclass(kw_only=True)
class MutationTuner:
    probability: float = 0.8  # that a genome's weights are mutated at all
    power: float = 0.5  # the largest standard deviation of a change; each genome draws its own below it
    replace_share: float = 0.02  # of a mutated genome's numbers, drawn afresh

    def __post_init__(self) -> None:
        check_range("tuner.probability", self.probability, 0, 1)
        check_range("tuner.power", self.power, 0)
        check_range("tuner.replace_share", self.replace_share, 0, 1)

    def tune(
        self,
        graphs: GraphBatch,
        settled: np.ndarray,
        evaluator: RowEvaluator,
        progress: float,
        rng: np.random.Generator,
    ) -> Tuned:
        chosen = ~settled & (rng.random(len(graphs)) < self.probability)
        power = self.power * 10 ** -rng.random(len(graphs))

        def mutated(numbers: np.ndarray, owner: np.ndarray) -> np.ndarray:
            noise = rng.standard_normal(len(numbers))
            changed = np.where(
                rng.random(len(numbers)) < self.replace_share, noise, numbers + power[owner] * noise
            )
            return np.where(chosen[owner], changed, numbers).astype(np.float32)

        weight, bias = mutated(graphs.weight, graphs.edge_owner), mutated(graphs.bias, graphs.node_owner)
        return Tuned(replace(graphs, weight=weight, bias=bias))

    def finish(self, champions: GraphBatch, evaluator: RowEvaluator, rng: np.random.Generator) -> GraphBatch:
        return champions
