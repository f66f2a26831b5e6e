"""Codings write candidates as genomes for the GA: bit strings, plain or Gray code, and real numbers."""

import math
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from neuroevo.core.errors import InputError
from neuroevo.optim.bounds import as_bounds, reflect

# With these, each gene of the child comes from one of the parents.
MIXING_CROSSOVERS = ("none", "one_point", "two_point", "uniform")
# With these, the child is computed from the values of the parents.
NUMERIC_CROSSOVERS = ("arithmetic", "extending", "differential")
_STRENGTHS = {"weak": 1 / 3, "average": 1.0, "strong": 3.0}
_DEFAULT_BITS = 32
_MAX_BITS = 52  # float64 cannot resolve a finer grid
# Each child draws its step size between these powers of ten, times the coding's scale. Like bit flips, the
# steps then come in many sizes, so no step size has to be set or learnt.
_STEP_POWERS = (-0.75, 0.5)
_RELATIVE_SCALE = 0.3  # the scale of multiplicative mutation, as a share of the gene's value


class Coding(Protocol):
    """Creates, crosses and mutates genomes. Genomes are the rows of an array, in the coding's own format."""

    length: int  # the L of the base mutation rate 1/L: as a rule, the number of genes
    crossovers: tuple[str, ...]
    mutations: tuple[str, ...]

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return the `count` genomes of the first population."""

    def decode(self, genomes: np.ndarray) -> np.ndarray:
        """Return the `[n, D]` candidates that the genomes stand for, in a new array."""

    def distance(self, genomes: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Return the distances between candidates, which are 0 for equal ones. The leading axes broadcast."""

    def cross(
        self, method: str, population: np.ndarray, parents: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return a child for each of the `[n, 2]` pairs of rows of `population`, better parent first."""

    def mutate(self, method: str, genomes: np.ndarray, rate: float, rng: np.random.Generator) -> np.ndarray:
        """Return new genomes in which each gene changed with probability `rate`, or a multiple of it."""

    def change_one(self, genomes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return new genomes with one gene changed in each."""


def segments(method: str, count: int, length: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return `[count]` starts and `[count]` stops: a child takes the genes between them from its second
    parent.
    """
    cuts = 1 + (rng.random((2, count)) * (length - 1)).astype(np.int64)
    if method == "two_point":
        return cuts.min(axis=0), cuts.max(axis=0)
    head = rng.random(count) < 0.5
    return np.where(head, 0, cuts[0]), np.where(head, cuts[0], length)


def combine(method: str, values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply one of `NUMERIC_CROSSOVERS` to `[k, n, D]` values: better parents, worse parents, then
    bystanders.

    One random number scales the whole step of a child, so these crossovers can follow a valley in any
    direction.
    """
    better = values[0]
    worse = values[1]
    share = rng.random((len(better), 1))
    if method == "arithmetic":
        return better + share * (worse - better)
    if method == "extending":
        return better + share * (better - worse)
    return worse + (0.4 + 0.6 * share) * (better - worse + values[2] - values[3])


def donors(method: str, parents: np.ndarray, population_size: int, rng: np.random.Generator) -> np.ndarray:
    """Return the `[k, n]` rows of the population whose values `combine` needs."""
    if method != "differential":
        return parents.T
    bystanders = (rng.random((2, len(parents))) * population_size).astype(np.intp)
    return np.concatenate([parents.T, bystanders])


def lengths(vectors: np.ndarray) -> np.ndarray:
    """Return the Euclidean lengths along the last axis."""
    return np.sqrt(np.einsum("...i,...i->...", vectors, vectors))


def mutation_sites(
    count: int, length: int, rate: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and positions of genes, each chosen independently with probability `rate`. Some may
    repeat.

    A Poisson number of uniform draws gives exactly that distribution, without a random number for every gene.
    """
    genes = count * length
    hits = rng.poisson(-genes * np.log1p(-rate))
    return np.divmod((rng.random(hits) * genes).astype(np.int64), length)


class _Words:
    """A bit string that is stored in int64 words of the given widths, with the most significant bit first.

    Crossover and mutation then take one operation per word instead of one per bit.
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
    """Candidates are `[L]` booleans. In the first population, bit i is set with `probabilities[i]`."""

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
    """Candidates are `[D]` real numbers within `bounds`. Each is written as the index of a point on a grid.

    Args:
        bounds: A (low, high) pair for each variable.
        step: The grid is finer than this: one number, or one for each variable. None gives each variable 32
            bits.
        gray: Whether to use Gray code, in which neighbouring points differ in one bit.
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


class RealCoding:
    """Candidates are `[D]` unbounded real numbers, such as weights, searched around `start` at a scale of
    `sigma`.

    The first population includes the start itself, so the best candidate is never worse than it.
    """

    crossovers: tuple[str, ...] = MIXING_CROSSOVERS + NUMERIC_CROSSOVERS
    mutations: tuple[str, ...] = ("replacing", "additive", "multiplicative")

    def __init__(self, start: ArrayLike, sigma: float) -> None:
        self._start = np.array(start, dtype=np.float64)
        if self._start.ndim != 1 or self._start.size == 0 or not np.isfinite(self._start).all():
            raise InputError(f"start must be a vector of finite numbers; its shape is {self._start.shape}.")
        if not 0 < sigma < math.inf:
            raise InputError(f"sigma must be a positive number, not {sigma}.")
        self._genes = len(self._start)
        self._scale = sigma
        # Changing one weight in thousands would barely change a network, so the base rate is a quarter.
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
