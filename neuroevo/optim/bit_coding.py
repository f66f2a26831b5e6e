"""Bit strings: raw, or as the plain or Gray code of bounded real variables."""

import numpy as np
from numpy.typing import ArrayLike

from neuroevo.core.errors import InputError
from neuroevo.optim.bounds import as_bounds, reflect
from neuroevo.optim.coding import (
    MIXING_CROSSOVERS,
    NUMERIC_CROSSOVERS,
    combine,
    donors,
    lengths,
    mutation_sites,
    segments,
)

_STRENGTHS = {"weak": 1 / 3, "average": 1.0, "strong": 3.0}
_DEFAULT_BITS = 32
_MAX_BITS = 52  # float64 tells no finer grid apart


class _Words:
    """A bit string cut into int64 words of the given widths, most significant bit first.

    Crossover and mutation then cost one operation for each word instead of one for each bit.
    """

    mutations: tuple[str, ...] = tuple(_STRENGTHS)

    def __init__(self, widths: np.ndarray) -> None:
        self.length = int(widths.sum())
        self._ones = (1 << widths) - 1
        self._widths = widths
        self._ends = widths.cumsum()
        self._word_of = np.repeat(np.arange(len(widths)), widths)
        self._bit_of = 1 << (self._ends[self._word_of] - 1 - np.arange(self.length))

    def cross(
        self, method: str, population: np.ndarray, parents: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        first = population[parents[:, 0]]
        if method == "none":
            return first
        if method == "uniform":
            mask = self._random_words(len(parents), rng)
        else:
            start, stop = segments(method, len(parents), self.length, rng)
            mask = self._bits_from(start) ^ self._bits_from(stop)
        return first ^ ((first ^ population[parents[:, 1]]) & mask)

    def mutate(self, method: str, genomes: np.ndarray, rate: float, rng: np.random.Generator) -> np.ndarray:
        rate = min(0.5, _STRENGTHS[method] * rate)
        return self._flip(genomes, *mutation_sites(len(genomes), self.length, rate, rng))

    def change_one(self, genomes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self._flip(genomes, np.arange(len(genomes)), rng.integers(self.length, size=len(genomes)))

    def _flip(self, genomes: np.ndarray, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        mask = np.zeros(genomes.size, dtype=np.int64)
        np.bitwise_or.at(mask, rows * genomes.shape[1] + self._word_of[positions], self._bit_of[positions])
        return genomes ^ mask.reshape(genomes.shape)

    def _bits_from(self, positions: np.ndarray) -> np.ndarray:
        return (1 << np.minimum(np.maximum(self._ends - positions[:, None], 0), self._widths)) - 1

    def _random_words(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.integers(1 << _MAX_BITS, size=(count, len(self._ones))) & self._ones


class BitStrings(_Words):
    """Candidates are [L] booleans. In the first population bit i is on with `probabilities[i]`."""

    crossovers: tuple[str, ...] = MIXING_CROSSOVERS

    def __init__(self, probabilities: ArrayLike) -> None:
        chances = np.array(probabilities, dtype=np.float64)
        if chances.ndim != 1 or chances.size == 0 or not ((chances >= 0) & (chances <= 1)).all():
            raise InputError("probabilities must be a vector with a number between 0 and 1 for each bit.")
        super().__init__(np.ones(len(chances), dtype=np.int64))
        self._probabilities = chances

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return (rng.random((count, self.length)) < self._probabilities).astype(np.int64)

    def decode(self, genomes: np.ndarray) -> np.ndarray:
        return genomes.astype(bool)

    def distance(self, genomes: np.ndarray, others: np.ndarray) -> np.ndarray:
        return lengths(genomes - others)


class BinaryCoding(_Words):
    """Candidates are [D] reals within `bounds`, each written as the number of a point on a grid.

    The grid spans the range and is finer than `step`, one number or one for each variable. With no step,
    each variable has 32 bits. In Gray code, neighbouring points differ in one bit.
    """

    crossovers: tuple[str, ...] = MIXING_CROSSOVERS + NUMERIC_CROSSOVERS

    def __init__(self, bounds: ArrayLike, step: ArrayLike | None = None, gray: bool = True) -> None:
        self._low, self._high = as_bounds(bounds)
        span = self._high - self._low
        super().__init__(np.full(len(span), _DEFAULT_BITS) if step is None else _bits_for(span, step))
        self.step = span / self._ones
        self._gray = gray
        self._decoding_shifts = [shift for shift in (1, 2, 4, 8, 16, 32) if shift < self._widths.max()]

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self._random_words(count, rng)

    def decode(self, genomes: np.ndarray) -> np.ndarray:
        return np.minimum(self._low + self._numbers(genomes) * self.step, self._high)

    def distance(self, genomes: np.ndarray, others: np.ndarray) -> np.ndarray:
        return lengths((self._numbers(genomes) - self._numbers(others)) / self._ones)

    def cross(
        self, method: str, population: np.ndarray, parents: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        if method in MIXING_CROSSOVERS:
            return super().cross(method, population, parents, rng)
        values = self._numbers(population[donors(method, parents, len(population), rng)])
        numbers = np.rint(reflect(combine(method, values, rng), 0.0, self._ones)).astype(np.int64)
        return numbers ^ (numbers >> 1) if self._gray else numbers

    def _numbers(self, words: np.ndarray) -> np.ndarray:
        if self._gray:
            for shift in self._decoding_shifts:
                words = words ^ (words >> shift)
        return words


def _bits_for(span: np.ndarray, step: ArrayLike) -> np.ndarray:
    steps = np.array(step, dtype=np.float64)
    if steps.shape not in ((), span.shape) or not (np.isfinite(steps) & (steps > 0)).all():
        raise InputError(f"step must be a positive number, or {len(span)} of them, not {step!r}.")
    bits = np.floor(np.log2(span / steps + 1)) + 1
    if bits.max() > _MAX_BITS:
        raise InputError(f"step is too small: a variable would need more than {_MAX_BITS} bits.")
    return bits.astype(np.int64)
