"""Blueprints of small convolutional networks. A population is `[P, genes]`: each gene's chosen option."""

from typing import NamedTuple

import numpy as np

GENES: dict[str, tuple[float, ...]] = {
    "layers": (2, 3),  # one learns fastest, so it would win a short trial and lose the long training
    "kernel1": (3, 4, 5, 6),
    "stride1": (2, 3),
    "kernel2": (2, 3, 4, 5),
    "stride2": (1, 2),
    "kernel3": (2, 3),
    "stride3": (1, 2),
    "padding": (0, 1),
    "widening": (1, 1.5, 2, 3),  # a layer's filters over those of the one before
    "units": (32, 64, 128, 192),  # of the dense layer
}
OPTIONS = np.array([len(options) for options in GENES.values()])
MAX_FILTERS = 256
MUTATIONS = 2  # genes of an offspring, on average
PROPOSALS = 50  # for each offspring, as many blueprints stand for the same network


class Convolution(NamedTuple):
    filters: int
    kernel: int
    stride: int
    padding: int

    def side(self, before: int) -> int:
        return (before + 2 * self.padding - self.kernel) // self.stride + 1


class Architecture(NamedTuple):
    convolutions: tuple[Convolution, ...]
    units: int
    edges: int  # once unrolled; an upper bound, as padding needs none

    def __str__(self) -> str:
        parts = [
            f"{one.filters} of {one.kernel}x{one.kernel} by {one.stride}{' padded' * one.padding}"
            for one in self.convolutions
        ]
        return "; ".join([*parts, f"dense {self.units}"])


class Blueprints(NamedTuple):
    """Every blueprint is made as wide as `max_edges` allows, so all compete at about one cost."""

    shape: tuple[int, ...]  # channels, height, width
    n_outputs: int
    max_edges: int

    def layout(self, blueprint: np.ndarray) -> Architecture:
        genes = {name: GENES[name][option] for name, option in zip(GENES, blueprint, strict=True)}
        layouts = [self._with(genes, filters) for filters in range(1, MAX_FILTERS + 1)]
        return max((one for one in layouts if one.edges <= self.max_edges), default=layouts[0])

    def _with(self, genes: dict[str, float], filters: int) -> Architecture:
        (channels, height, width), convolutions, edges = self.shape, [], 0
        for layer in range(int(genes["layers"])):
            one = Convolution(
                round(filters * genes["widening"] ** layer),
                int(min(genes[f"kernel{layer + 1}"], height, width)),
                int(genes[f"stride{layer + 1}"]),
                int(genes["padding"]),
            )
            height, width = one.side(height), one.side(width)
            edges += height * width * one.filters * channels * one.kernel**2
            channels = one.filters
            convolutions.append(one)
        features, units = channels * height * width, int(genes["units"])
        edges += (features + self.n_outputs) * units
        return Architecture(tuple(convolutions), units, edges)

    def offspring(self, ranked: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """`count` blueprints from those tried so far, best first; random ones if there are none.

        The best third of a population breed, by uniform crossover and steps to a neighbouring option.
        No network is tried twice while there are others.
        """
        size = count * PROPOSALS, len(GENES)
        if len(ranked):
            first, second = ranked[rng.integers(min(-(-count // 3), len(ranked)), size=(2, size[0]))]
            steps = rng.choice([-1, 1], size) * (rng.random(size) < MUTATIONS / len(GENES))
            proposals = np.clip(np.where(rng.random(size) < 0.5, first, second) + steps, 0, OPTIONS - 1)
        else:
            proposals = rng.integers(OPTIONS, size=size)
        seen, fresh = {self.layout(blueprint) for blueprint in ranked}, list[np.ndarray]()
        for blueprint in proposals:
            if len(fresh) < count and (layout := self.layout(blueprint)) not in seen:
                seen.add(layout)
                fresh.append(blueprint)
        return np.stack([*fresh, *proposals[: count - len(fresh)]])
