"""Layered networks that are written as bit strings, and searched by the genetic algorithm."""

from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from neuroevo.core.errors import check_range
from neuroevo.evolve.coded.base import Blueprint, CodedPopulation, fully_connected
from neuroevo.evolve.loop import GraphDesigner
from neuroevo.evolve.population import Population, SearchSpace
from neuroevo.optim.coding import BitStrings
from neuroevo.optim.ga import GA, GAOperators

PLACE_VALUES = np.array([8, 4, 2, 1])  # a neuron has 4 bits: 0 means no neuron, and 1 to 15 an activation


@dataclass(kw_only=True)
class LayersDesigner(GraphDesigner):
    """Evolves the inputs, layers and activations of a fully connected net with the genetic algorithm."""

    layers: int = 5  # the most hidden layers
    neurons: int | None = None  # neurons in each layer; None: 5, or two for each output
    feature_share: float = 1 / 3  # the chance that a genome of the first generation reads an input
    ga: GAOperators = field(default_factory=GAOperators)
    name = "ga"
    selects_inputs = True

    def __post_init__(self) -> None:
        check_range("designer.layers", self.layers, 1)
        check_range("designer.neurons", self.neurons, 1)
        check_range("designer.feature_share", self.feature_share, 0, 1)

    def population(self, space: SearchSpace, rng: np.random.Generator) -> Population:
        return LayersPopulation(self, space, rng)


def decode(bits: np.ndarray, layers: int, space: SearchSpace) -> Blueprint:
    """Convert a bit string to the structure of a net.

    There is one bit for each usable input, followed by the bits of the neurons, layer by layer. Empty layers
    are skipped.
    """
    usable = space.profile.usable
    codes = bits[len(usable) :].reshape(layers, -1, len(PLACE_VALUES)) @ PLACE_VALUES
    layer, _ = np.nonzero(codes)
    hidden = space.n_inputs + space.n_outputs + np.arange(len(layer))
    chain = [
        usable[bits[: len(usable)]],
        *(hidden[layer == number] for number in np.unique(layer)),
        space.n_inputs + np.arange(space.n_outputs),
    ]
    source, target = np.concatenate([fully_connected(*pair) for pair in pairwise(chain)], axis=1)
    return Blueprint(source, target, codes[codes > 0] - 1, np.flatnonzero(codes))


class LayersPopulation(CodedPopulation):
    """The bit strings of a `LayersDesigner`."""

    def __init__(self, settings: LayersDesigner, space: SearchSpace, rng: np.random.Generator) -> None:
        super().__init__(space, rng)
        self.layers = settings.layers
        width = len(PLACE_VALUES) * (settings.neurons or max(5, 2 * space.n_outputs))
        # Most first genomes get one layer. Even chances would fill every layer, which is slow to tune.
        chances = np.repeat(
            [settings.feature_share, 0.5, 0.2 / width],
            [len(space.profile.usable), width, (self.layers - 1) * width],
        )
        self.search = GA(BitStrings(chances), settings.ga.sized(space.population), space.generations, rng)

    def _propose(self) -> list[Blueprint]:
        return [decode(bits, self.layers, self.space) for bits in self.search.ask()]

    def _learn(self, losses: np.ndarray) -> None:
        self.search.tell(losses)

    def refresh(self, keep_best: bool) -> None:
        super().refresh(keep_best)
        self.search.forget()
