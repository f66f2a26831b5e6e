"""Layered networks from bit strings, searched by the GA."""

from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from neuroevo.core.errors import check_range
from neuroevo.evolve.coded.base import Blueprint, CodedDesigner, joined
from neuroevo.evolve.components import SearchSpace
from neuroevo.optim.bit_coding import BitStrings
from neuroevo.optim.ga import GA, GAConfig

PLACE_VALUES = np.array([8, 4, 2, 1])  # of a neuron's bits: 0 is no neuron, 1 to 15 an activation


@dataclass(kw_only=True)
class LayersSettings:
    layers: int = 5
    neurons: int | None = None  # in each layer; None: 5, or two for each output
    feature_share: float = 1 / 3  # the chance that a feature is on at the start
    ga: GAConfig = field(default_factory=GAConfig)

    def __post_init__(self) -> None:
        check_range("designer.layers", self.layers, 1)
        check_range("designer.neurons", self.neurons, 1)
        check_range("designer.feature_share", self.feature_share, 0, 1)


def decode(bits: np.ndarray, layers: int, brief: SearchSpace) -> Blueprint:
    """A bit for each usable input, then the neurons layer by layer. Empty layers are skipped."""
    usable = brief.profile.usable
    codes = bits[len(usable) :].reshape(layers, -1, len(PLACE_VALUES)) @ PLACE_VALUES
    layer, _ = np.nonzero(codes)
    hidden = brief.n_inputs + brief.n_outputs + np.arange(len(layer))
    chain = [
        usable[bits[: len(usable)]],
        *(hidden[layer == number] for number in np.unique(layer)),
        brief.n_inputs + np.arange(brief.n_outputs),
    ]
    source, target = np.concatenate([joined(*pair) for pair in pairwise(chain)], axis=1)
    return Blueprint(source, target, codes[codes > 0] - 1, np.flatnonzero(codes))


class LayersDesigner(CodedDesigner):
    def __init__(self, settings: LayersSettings, brief: SearchSpace, rng: np.random.Generator) -> None:
        super().__init__(brief, rng)
        self.layers = settings.layers
        width = len(PLACE_VALUES) * (settings.neurons or max(5, 2 * brief.n_outputs))
        # Most first genomes have one layer. Even chances would fill them all, which is slow to tune.
        chances = np.repeat(
            [settings.feature_share, 0.5, 0.2 / width],
            [len(brief.profile.usable), width, (self.layers - 1) * width],
        )
        config = replace(settings.ga, population_size=brief.population)
        self.search = GA(BitStrings(chances), config, brief.generations, rng)

    def _propose(self) -> list[Blueprint]:
        return [decode(bits, self.layers, self.brief) for bits in self.search.ask()]

    def _learn(self, losses: np.ndarray) -> None:
        self.search.tell(losses)

    def refresh(self, keep_best: bool) -> None:
        super().refresh(keep_best)
        self.search.forget()

    def record(self) -> dict[str, Any]:
        return self.search.record()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "search": self.search.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.search.load_state_dict(state["search"])
