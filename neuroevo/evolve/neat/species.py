"""Species: who belongs with whom, and how many offspring each may have."""

from typing import Any

import numpy as np

from neuroevo.evolve.neat.genomes import Genomes, distinct, find, key_of, number_of
from neuroevo.evolve.neat.settings import NeatSettings


class Distances:
    """From each of some genomes to any other. Their genes are indexed once, so that matching is a look-up."""

    def __init__(self, genomes: Genomes, settings: NeatSettings) -> None:
        self.genomes, self.settings = genomes, settings
        own = number_of(genomes.edges.key)
        self._numbers, self._gene = distinct(own)
        self._filled = np.flatnonzero(genomes.n_edges)
        self._newest = np.full(genomes.size, -1)
        self._newest[self._filled] = own[genomes.edge_starts[self._filled + 1] - 1]

    def to(self, other: Genomes) -> np.ndarray:
        """`[P]`; `other` is a single genome."""
        genomes, settings, theirs = self.genomes, self.settings, other.edges.key
        place, known = find(self._numbers, theirs)
        has, weight = np.zeros(len(self._numbers), dtype=bool), np.zeros(len(self._numbers), dtype=np.float32)
        has[place[known]], weight[place[known]] = True, other.edges.weight[known]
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
        totals: np.ndarray = np.zeros(self.genomes.size, dtype=dtype)
        totals[self._filled] = np.add.reduceat(values, self.genomes.edge_starts[self._filled], dtype=dtype)
        return totals


def allot(shares: np.ndarray, total: int) -> np.ndarray:
    """Whole numbers in proportion to `shares` that sum to exactly `total`, by largest remainder."""
    exact = shares / shares.sum() * total
    counts = exact.astype(np.int64)
    counts[np.argsort(counts - exact, kind="stable")[: total - counts.sum()]] += 1
    return counts


class Species:
    """Each species is represented by its best genome of the last generation."""

    def __init__(self, settings: NeatSettings) -> None:
        self.settings = settings
        self.threshold = settings.compatibility
        self.representatives: Genomes | None = None
        self.best = np.empty(0)  # each species' lowest loss so far
        self.idle = np.empty(0, dtype=np.int64)  # generations since it fell

    def update(self, ranked: Genomes, losses: np.ndarray) -> np.ndarray:
        """Sort genomes, given best first, into species; each joins the first within the threshold."""
        species, count = np.full(ranked.size, -1), 0
        indexed, distances = np.arange(ranked.size), Distances(ranked, self.settings)
        while len(left := np.flatnonzero(species < 0)):
            if 4 * len(left) < len(indexed):
                indexed, distances = left, Distances(ranked.take(left), self.settings)
            if self.representatives and count < self.representatives.size:
                representative = self.representatives.member(count)
            else:
                representative, species[left[0]] = ranked.member(left[0]), count
            near = distances.to(representative) <= self.threshold
            species[indexed[near & (species[indexed] < 0)]] = count
            count += 1

        alive, leaders, species = np.unique(species, return_index=True, return_inverse=True)
        before = np.append(self.best, np.full(count, np.inf))[alive]
        idle = np.append(self.idle, np.zeros(count, dtype=np.int64))[alive]
        self.idle = np.where(losses[leaders] < before, 0, idle + 1)
        self.best, self.representatives = np.minimum(before, losses[leaders]), ranked.take(leaders)
        if self.settings.species:
            self.threshold *= float(np.clip(len(alive) / self.settings.species, 0.5, 2)) ** 0.3
        return species

    def offspring(self, species: np.ndarray, total: int) -> np.ndarray:
        """Each species' part of the next generation, from `update`'s result. The champion's is never 0."""
        # Fitness is by rank, as losses have no natural zero. Sharing divides it by the species' size.
        fitness = np.arange(len(species), 0, -1)
        shared = np.bincount(species, fitness) / np.bincount(species)
        stagnant = self.idle >= self.settings.stagnation
        stagnant[species[0]] = False
        counts = allot(shared * ~stagnant, total - 1)
        counts[species[0]] += 1
        return counts

    def forget_losses(self) -> None:
        self.best = np.full(len(self.best), np.inf)

    def state_dict(self) -> dict[str, Any]:
        state = {"threshold": self.threshold, "best": self.best, "idle": self.idle}
        return state | {"representatives": self.representatives and self.representatives.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.threshold, self.best, self.idle = state["threshold"], state["best"], state["idle"]
        self.representatives = state["representatives"] and Genomes.from_state(state["representatives"])
