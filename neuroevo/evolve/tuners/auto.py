"""CMA-ES or the GA, by the number of weights."""

from dataclasses import dataclass

import numpy as np

from neuroevo.core.errors import check_range
from neuroevo.evolve.tuners.black_box import CMATuner, GATuner, Search, Trial


@dataclass(kw_only=True)
class AutoTuner(GATuner, CMATuner):
    # The GA tunes nets with more numbers. In benchmarks/tuner_crossover.py CMA-ES wins up to here.
    crossover_point: int = 90_634

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("tuner.crossover_point", self.crossover_point, 0)

    def _begin(self, start: np.ndarray, trial: Trial, rng: np.random.Generator) -> Search:
        method = GATuner if len(start) > self.crossover_point else CMATuner
        return method._begin(self, start, trial, rng)
