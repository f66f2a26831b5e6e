"""Grouping genomes into species, and deciding how many offspring each species gets."""

from typing import ClassVar

import numpy as np

from neuroevo.evolve.neat.genomes import Genomes, distinct, find, key_of, number_of
from neuroevo.evolve.neat.settings import NeatSettings
from neuroevo.optim.state import Stateful


class Distances:
    """NEAT's compatibility distance from a batch of genomes to any other genome.

    The genes of the batch are indexed once, so that matching them is a look-up.
    """

    def __init__(self, genomes: Genomes, settings: NeatSettings) -> None:
        self.genomes = genomes
        self.settings = settings
        own = number_of(genomes.edges.key)
        self._numbers, self._gene = distinct(own)
        self._filled = np.flatnonzero(genomes.n_edges)
        self._newest = np.full(genomes.size, -1)
        self._newest[self._filled] = own[genomes.edge_starts[self._filled + 1] - 1]

    def to(self, other: Genomes) -> np.ndarray:
        """Return the `[P]` distances to `other`, which is a single genome."""
        genomes = self.genomes
        settings = self.settings
        theirs = other.edges.key
        place, known = find(self._numbers, theirs)
        has = np.zeros(len(self._numbers), dtype=bool)
        weight = np.zeros(len(self._numbers), dtype=np.float32)
        has[place[known]] = True
        weight[place[known]] = other.edges.weight[known]
        matches = has.take(self._gene)
        gaps = np.abs(genomes.edges.weight - weight.take(self._gene)) * matches
        shared = self._totals(matches, np.int32)
        difference = self._totals(gaps, np.float64) / np.maximum(shared, 1)

        past_theirs = key_of(np.arange(genomes.size), theirs.max(initial=-1) + 1)
        excess = genomes.edge_starts[1:] - np.searchsorted(genomes.edges.key, past_theirs)
        excess += len(theirs) - np.searchsorted(theirs, self._newest, side="right")
        disjoint = genomes.n_edges + len(theirs) - 2 * shared - excess
        larger = np.maximum(genomes.n_edges, max(len(theirs), 1))
        unshared = (settings.excess_weight * excess + settings.disjoint_weight * disjoint) / larger
        return unshared + settings.difference_weight * difference

    def _totals(self, values: np.ndarray, dtype: type) -> np.ndarray:
        """Sum values of edge genes for each genome."""
        totals: np.ndarray = np.zeros(self.genomes.size, dtype=dtype)
        totals[self._filled] = np.add.reduceat(values, self.genomes.edge_starts[self._filled], dtype=dtype)
        return totals


def allot(shares: np.ndarray, total: int) -> np.ndarray:
    """Return whole numbers in proportion to `shares` that sum to exactly `total`, by largest remainder."""
    exact = shares / shares.sum() * total
    counts = exact.astype(np.int64)
    counts[np.argsort(counts - exact, kind="stable")[: total - counts.sum()]] += 1
    return counts


class Species(Stateful):
    """The species of a population. Each is represented by its best genome of the last generation."""

    saved = ("threshold", "best", "idle", "representatives")
    rebuilt: ClassVar = {"representatives": Genomes}

    def __init__(self, settings: NeatSettings) -> None:
        self.settings = settings
        self.threshold = settings.compatibility
        self.representatives: Genomes | None = None
        self.best = np.empty(0)  # the lowest loss of each species so far
        self.idle = np.empty(0, dtype=np.int64)  # the generations since that loss fell

    def update(self, ranked: Genomes, losses: np.ndarray) -> np.ndarray:
        """Return the `[P]` species of genomes that are sorted best first.

        A genome joins the first species whose representative is within the threshold, or else founds a new
        one.
        """
        species = np.full(ranked.size, -1)
        count = 0
        indexed = np.arange(ranked.size)
        distances = Distances(ranked, self.settings)
        while len(left := np.flatnonzero(species < 0)):
            if 4 * len(left) < len(indexed):  # most genomes have a species, so index only the rest
                indexed = left
                distances = Distances(ranked.take(left), self.settings)
            if self.representatives and count < self.representatives.size:
                representative = self.representatives.member(count)
            else:
                representative = ranked.member(left[0])
                species[left[0]] = count
            near = distances.to(representative) <= self.threshold
            species[indexed[near & (species[indexed] < 0)]] = count
            count += 1

        alive, leaders, species = np.unique(species, return_index=True, return_inverse=True)
        before = np.append(self.best, np.full(count, np.inf))[alive]
        idle = np.append(self.idle, np.zeros(count, dtype=np.int64))[alive]
        self.idle = np.where(losses[leaders] < before, 0, idle + 1)
        self.best = np.minimum(before, losses[leaders])
        self.representatives = ranked.take(leaders)
        if self.settings.species:
            self.threshold *= float(np.clip(len(alive) / self.settings.species, 0.5, 2)) ** 0.3
        return species

    def offspring(self, species: np.ndarray, total: int) -> np.ndarray:
        """Return the number of offspring of each species, given the result of `update`.

        The species of the best genome always gets at least one.
        """
        # Fitness is by rank, because losses have no natural zero. It is shared among a species' members.
        fitness = np.arange(len(species), 0, -1)
        shared = np.bincount(species, fitness) / np.bincount(species)
        stagnant = self.idle >= self.settings.stagnation
        stagnant[species[0]] = False
        counts = allot(shared * ~stagnant, total - 1)
        counts[species[0]] += 1
        return counts

    def forget_losses(self) -> None:
        """Discard the best losses, because the training rows have changed."""
        self.best = np.full(len(self.best), np.inf)
