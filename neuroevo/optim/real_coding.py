"""Real-coded genes: a genome is the candidate itself."""

import math

import numpy as np
from numpy.typing import ArrayLike

from neuroevo.core.errors import InputError
from neuroevo.optim.coding import (
    MIXING_CROSSOVERS,
    NUMERIC_CROSSOVERS,
    combine,
    donors,
    lengths,
    mutation_sites,
    segments,
)

# Each child draws its step size between these powers of ten of the coding's scale. Like the flips of a bit
# string, the steps then come in many sizes, and none has to be set or learnt.
_STEP_POWERS = (-0.75, 0.5)
_RELATIVE_SCALE = 0.3  # of multiplicative mutation, as a share of the gene's value


class RealCoding:
    """Unbounded [D] reals, such as a network's weights, searched from `start` at a scale of `sigma`.

    The first population holds the start itself, so the best candidate is never worse than it.
    """

    crossovers: tuple[str, ...] = MIXING_CROSSOVERS + NUMERIC_CROSSOVERS
    mutations: tuple[str, ...] = ("replacing", "additive", "multiplicative")

    def __init__(self, start: ArrayLike, sigma: float) -> None:
        self._start = np.array(start, dtype=np.float64)
        if self._start.ndim != 1 or self._start.size == 0 or not np.isfinite(self._start).all():
            raise InputError(f"start must be a vector of finite numbers; its shape is {self._start.shape}.")
        if not 0 < sigma < math.inf:
            raise InputError(f"sigma must be a positive number, not {sigma}.")
        self._genes, self._scale = len(self._start), sigma
        # One gene in thousands would barely move a network, so a quarter of them mutate at the base rate.
        self.length = min(self._genes, 4)

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        genomes = self._start + self._scale * rng.standard_normal((count, self._genes))
        genomes[0] = self._start
        return genomes

    def decode(self, genomes: np.ndarray) -> np.ndarray:
        return genomes.copy()

    def distance(self, genomes: np.ndarray, others: np.ndarray) -> np.ndarray:
        return lengths((genomes - others) / self._scale)

    def cross(
        self, method: str, population: np.ndarray, parents: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        if method in NUMERIC_CROSSOVERS:
            values = population[donors(method, parents, len(population), rng)]
            return combine(method, values, rng)
        first = population[parents[:, 0]]
        if method == "none":
            return first
        if method == "uniform":
            mask = rng.integers(2, size=first.shape, dtype=bool)
        else:
            start, stop = segments(method, len(parents), self._genes, rng)
            positions = np.arange(self._genes)
            mask = (positions >= start[:, None]) & (positions < stop[:, None])
        return np.where(mask, population[parents[:, 1]], first)

    def mutate(self, method: str, genomes: np.ndarray, rate: float, rng: np.random.Generator) -> np.ndarray:
        return self._change(method, genomes, *mutation_sites(len(genomes), self._genes, rate, rng), rng)

    def change_one(self, genomes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        positions = rng.integers(self._genes, size=len(genomes))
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
            changed[rows, positions] = self._start[positions] + self._scale * rng.standard_normal(
                len(positions)
            )
        else:
            sizes = 10 ** rng.uniform(*_STEP_POWERS, len(genomes))
            steps = sizes[rows] * rng.standard_normal(len(rows))
            scale = self._scale if method == "additive" else _RELATIVE_SCALE * genomes[rows, positions]
            changed[rows, positions] += steps * scale
        return changed
