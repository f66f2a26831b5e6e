"""Symbiotic adaptive neuroevolution, or SANE (Moriarty and Miikkulainen)."""

from dataclasses import dataclass

import numpy as np

from neuroevo.core.errors import InputError
from neuroevo.evolve.neurons.base import NeuronPopulation, NeuronsDesigner
from neuroevo.evolve.population import Population, SearchSpace


@dataclass(kw_only=True)
class SaneDesigner(NeuronsDesigner):
    """Evolves one population of neurons, any of which may take any place in one hidden layer."""

    name = "sane"

    def population(self, space: SearchSpace, rng: np.random.Generator) -> Population:
        if space.recurrent:
            raise InputError(
                "designer=sane cannot evolve recurrent nets, as its neurons have no fixed places to read "
                "each other from. Use designer=esp, or turn recurrent off."
            )
        return NeuronPopulation(self, space, rng, by_place=False)
