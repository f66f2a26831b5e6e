"""The weight mutation of classic NEAT."""

from dataclasses import dataclass, replace

import numpy as np

from neuroevo.core.errors import check_range
from neuroevo.evolve.evaluator import Evaluator
from neuroevo.evolve.tuners.base import Generation, SearchSize, Trials, Tuned, Tuner


@dataclass(kw_only=True)
class MutationTuner(Tuner):
    """Changes weights at random without scoring them, and leaves it to selection to judge the changes."""

    probability: float = 0.8  # the chance that a genome's weights are mutated at all
    power: float = 0.5  # the largest standard deviation of a change; each genome draws a smaller one
    replace_share: float = 0.02  # the share of a mutated genome's weights that get new random values
    fits_weights = False

    def __post_init__(self) -> None:
        check_range("tuner.probability", self.probability, 0, 1)
        check_range("tuner.power", self.power, 0)
        check_range("tuner.replace_share", self.replace_share, 0, 1)

    def tune(self, generation: Generation, evaluator: Evaluator | None, rng: np.random.Generator) -> Tuned:
        graphs, settled, _ = generation
        chosen = ~settled & (rng.random(len(graphs)) < self.probability)
        power = self.power * 10 ** -rng.random(len(graphs))

        def mutated(numbers: np.ndarray, owner: np.ndarray) -> np.ndarray:
            noise = rng.standard_normal(len(numbers))
            replaced = rng.random(len(numbers)) < self.replace_share
            changed = np.where(replaced, noise, numbers + power[owner] * noise)
            return np.where(chosen[owner], changed, numbers).astype(np.float32)

        weight = mutated(graphs.weight, graphs.edge_owner)
        bias = mutated(graphs.bias, graphs.node_owner)
        return Tuned(replace(graphs, weight=weight, bias=bias))

    def trials(self, generation: Generation, rng: np.random.Generator) -> Trials:
        yield from ()  # it asks for no losses
        return self.tune(generation, None, rng)

    def search_size(self, large: bool, distilled: bool) -> SearchSize:
        return SearchSize(150, 300)
