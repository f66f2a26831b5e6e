"""What the GA needs from a way of writing candidates as genes, and the operators that codings share."""

from typing import Protocol

import numpy as np

# Each gene of the child comes from one parent or the other.
MIXING_CROSSOVERS = ("none", "one_point", "two_point", "uniform")
# The child is computed from the parents' values.
NUMERIC_CROSSOVERS = ("arithmetic", "extending", "differential")


class Coding(Protocol):
    """Genomes are the rows of one array, whose columns only the coding understands."""

    length: int  # the L of the base mutation rate 1/L: as a rule, the number of genes
    crossovers: tuple[str, ...]
    mutations: tuple[str, ...]

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """The first population."""

    def decode(self, genomes: np.ndarray) -> np.ndarray:
        """The [n, D] candidates, in a new array."""

    def distance(self, genomes: np.ndarray, others: np.ndarray) -> np.ndarray:
        """How far apart the candidates lie, 0 for equal ones. The leading axes broadcast."""

    def cross(
        self, method: str, population: np.ndarray, parents: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """A child for each of the [n, 2] pairs of rows of `population`, the better parent first."""

    def mutate(self, method: str, genomes: np.ndarray, rate: float, rng: np.random.Generator) -> np.ndarray:
        """Copies in which each gene has changed with probability `rate`, or the method's multiple of it."""

    def change_one(self, genomes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Copies with one gene changed in each."""


def segments(method: str, count: int, length: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Two [count] vectors: genes from `start` up to `stop` come from the second parent."""
    cuts = 1 + (rng.random((2, count)) * (length - 1)).astype(np.int64)
    if method == "two_point":
        return cuts.min(axis=0), cuts.max(axis=0)
    head = rng.random(count) < 0.5
    return np.where(head, 0, cuts[0]), np.where(head, cuts[0], length)


def combine(method: str, values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One of `NUMERIC_CROSSOVERS` on [k, n, D] values: better parents, worse parents, then bystanders.

    One random number scales a child's whole step, so these crossovers follow valleys in any direction.
    """
    better, worse = values[0], values[1]
    share = rng.random((len(better), 1))
    if method == "arithmetic":
        return better + share * (worse - better)
    if method == "extending":
        return better + share * (better - worse)
    return worse + (0.4 + 0.6 * share) * (better - worse + values[2] - values[3])


def donors(method: str, parents: np.ndarray, population_size: int, rng: np.random.Generator) -> np.ndarray:
    """[k, n] rows of the population whose values `combine` needs."""
    if method != "differential":
        return parents.T
    bystanders = (rng.random((2, len(parents))) * population_size).astype(np.intp)
    return np.concatenate([parents.T, bystanders])


def lengths(vectors: np.ndarray) -> np.ndarray:
    """Euclidean lengths along the last axis."""
    return np.sqrt(np.einsum("...i,...i->...", vectors, vectors))


def mutation_sites(
    count: int, length: int, rate: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Rows and positions that cover each gene independently with probability `rate`; some may repeat.

    A Poisson number of uniform hits gives exactly that, at a cost that follows the hits, not the genes.
    """
    genes = count * length
    hits = rng.poisson(-genes * np.log1p(-rate))
    return np.divmod((rng.random(hits) * genes).astype(np.int64), length)
