"""CMA-ES or the GA, by the number of weights."""

from dataclasses import dataclass

import numpy as np

from neuroevo.errors import check_range
from neuroevo.evolve.arena import Arena
from neuroevo.evolve.tuners.black_box import CMATuner, GATuner, Trial
from neuroevo.nets.graph import Graph


@dataclass(kw_only=True)
class AutoTuner(GATuner, CMATuner):
    # The GA tunes nets with more numbers. In benchmarks/tuner_crossover.py CMA-ES wins up to here.
    crossover_point: int = 90_634

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("tuner.crossover_point", self.crossover_point, 0)

    def _search(self, graph: Graph, trial: Trial, arena: Arena, rng: np.random.Generator) -> Graph:
        method = GATuner if len(graph.vector) > self.crossover_point else CMATuner
        return method._search(self, graph, trial, arena, rng)
