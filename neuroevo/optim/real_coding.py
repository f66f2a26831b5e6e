"""Real-coded genes: a genome is the candidate itself."""

import math

import numpy as np
from numpy.typing import ArrayLike

from neuroevo.errors import InputError
from neuroevo.optim.bounds import as_bounds, reflect
from neuroevo.optim.coding import (
    MIXING_CROSSOVERS,
    NUMERIC_CROSSOVERS,
    combine,
    donors,
    mutation_sites,
    segments,
)

# Mutation steps are spread evenly over this many powers of ten below the coding's scale, as the flips of
# a bit string are, so that no step size has to be set or learnt.
_STEP_DECADES = 2.0


class _Reals:
    crossovers: tuple[str, ...] = MIXING_CROSSOVERS + NUMERIC_CROSSOVERS
    mutations: tuple[str, ...] = ("replacing", "additive", "multiplicative")

    def __init__(self, scale: np.ndarray) -> None:
        self.length = len(scale)
        # A few genes out of thousands would barely move a long vector.
        self.mutation_limit = max(8.0, self.length / 2)
        self._scale = scale

    def _fresh(self, positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """New values for the genes at `positions`, drawn as in the first population."""
        raise NotImplementedError

    def _repair(self, genomes: np.ndarray) -> np.ndarray:
        return genomes

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self._fresh(np.broadcast_to(np.arange(self.length), (count, self.length)), rng)

    def decode(self, genomes: np.ndarray) -> np.ndarray:
        return genomes.copy()

    def cross(
        self, method: str, population: np.ndarray, parents: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        if method in NUMERIC_CROSSOVERS:
            values = population[donors(method, parents, len(population), rng)]
            return self._repair(combine(method, values, rng))
        first = population[parents[:, 0]]
        if method == "none":
            return first
        if method == "uniform":
            mask = rng.integers(2, size=first.shape, dtype=bool)
        else:
            start, stop = segments(method, len(parents), self.length, rng)
            positions = np.arange(self.length)
            mask = (positions >= start[:, None]) & (positions < stop[:, None])
        return np.where(mask, population[parents[:, 1]], first)

    def mutate(self, method: str, genomes: np.ndarray, rate: float, rng: np.random.Generator) -> np.ndarray:
        return self._change(method, genomes, *mutation_sites(len(genomes), self.length, rate, rng), rng)

    def change_one(self, genomes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        positions = rng.integers(self.length, size=len(genomes))
        return self._change("additive", genomes, np.arange(len(genomes)), positions, rng)

    def _change(
        self,
        method: str,
        genomes: np.ndarray,
        rows: np.ndarray,
        positions: np.ndarray,
        rng: np.random.Generator,
    ) -> np.ndarray:
        changed = genomes.copy()
        if method == "replacing":
            changed[rows, positions] = self._fresh(positions, rng)
        else:
            sizes = 10 ** (-_STEP_DECADES * rng.random(len(genomes)))
            steps = sizes[rows] * rng.standard_normal(len(rows))
            scale = self._scale[positions] if method == "additive" else genomes[rows, positions]
            changed[rows, positions] += steps * scale
        return self._repair(changed)


class RealCoding(_Reals):
    """Unbounded [D] reals, such as a network's weights, searched from `start` at a scale of `sigma`.

    The first population holds the start itself, so the best candidate is never worse than it.
    """

    def __init__(self, start: ArrayLike, sigma: float) -> None:
        self._start = np.array(start, dtype=np.float64)
        if self._start.ndim != 1 or self._start.size == 0 or not np.isfinite(self._start).all():
            raise InputError(f"start must be a vector of finite numbers; its shape is {self._start.shape}.")
        if not 0 < sigma < math.inf:
            raise InputError(f"sigma must be a positive number, not {sigma}.")
        super().__init__(np.full(len(self._start), sigma))

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        genomes = super().sample(count, rng)
        genomes[0] = self._start
        return genomes

    def _fresh(self, positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self._start[positions] + self._scale[positions] * rng.standard_normal(positions.shape)


class BoundedRealCoding(_Reals):
    """[D] reals within `bounds`, starting spread evenly over the box."""

    def __init__(self, bounds: ArrayLike) -> None:
        self._low, self._high = as_bounds(bounds)
        super().__init__((self._high - self._low) / 4)

    def _fresh(self, positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return rng.uniform(self._low[positions], self._high[positions])

    def _repair(self, genomes: np.ndarray) -> np.ndarray:
        return reflect(genomes, self._low, self._high)
