"""Enforced subpopulations, or ESP (Gomez and Miikkulainen)."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from neuroevo.core.errors import check_range
from neuroevo.evolve.neurons.base import NeuronPopulation, NeuronsDesigner
from neuroevo.evolve.population import Population, SearchSpace
from neuroevo.evolve.tuners.base import EdgeGradients
from neuroevo.nets.batch import GraphBatch


@dataclass(kw_only=True)
class EspDesigner(NeuronsDesigner):
    """Evolves a separate subpopulation of neurons for each place in one hidden layer."""

    # Generations without a better net, after which the subpopulations are refilled around the best one.
    stagnation: int = 5
    name = "esp"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("designer.stagnation", self.stagnation, 1)

    def population(self, space: SearchSpace, rng: np.random.Generator) -> Population:
        return EspPopulation(self, space, rng)


class EspPopulation(NeuronPopulation):
    """Adds burst mutation: when progress stops, the subpopulations are refilled around the best net."""

    settings: EspDesigner
    saved = (*NeuronPopulation.saved, "idle", "bursts")

    def __init__(self, settings: EspDesigner, space: SearchSpace, rng: np.random.Generator) -> None:
        super().__init__(settings, space, rng, by_place=True)
        self.idle = self.bursts = 0

    def tell(self, graphs: GraphBatch, losses: np.ndarray, gradients: EdgeGradients | None = None) -> None:
        super().tell(graphs, losses, gradients)
        # The best net is scored again with the others, so one lucky loss does not look like stagnation.
        self.idle = 0 if np.argsort(losses, kind="stable")[0] else self.idle + 1
        if self.idle >= self.settings.stagnation:
            self.refill()
            self.idle = 0
            self.bursts += 1

    def record(self) -> dict[str, Any]:
        return {"bursts": self.bursts}
