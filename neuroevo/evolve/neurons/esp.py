"""ESP (Gomez and Miikkulainen): a subpopulation of neurons for each place in a net, and burst mutation."""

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
    # Generations without a better net, after which the subpopulations are refilled around the best one.
    stagnation: int = 5
    name = "esp"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("designer.stagnation", self.stagnation, 1)

    def population(self, space: SearchSpace, rng: np.random.Generator) -> Population:
        return EspPopulation(self, space, rng)


class EspPopulation(NeuronPopulation):
    settings: EspDesigner

    def __init__(self, settings: EspDesigner, space: SearchSpace, rng: np.random.Generator) -> None:
        super().__init__(settings, space, rng, by_place=True)
        self.idle = self.bursts = 0

    def tell(self, graphs: GraphBatch, losses: np.ndarray, gradients: EdgeGradients | None = None) -> None:
        super().tell(graphs, losses, gradients)
        # The best net is scored again with the others, so a lucky loss cannot pass for stagnation.
        self.idle = 0 if np.argsort(losses, kind="stable")[0] else self.idle + 1
        if self.idle >= self.settings.stagnation:
            self.refill()
            self.idle, self.bursts = 0, self.bursts + 1

    def record(self) -> dict[str, Any]:
        return {"bursts": self.bursts}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"idle": self.idle, "bursts": self.bursts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.idle, self.bursts = state["idle"], state["bursts"]
