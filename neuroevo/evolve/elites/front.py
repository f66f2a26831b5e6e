"""The nets that no other net beats in all objectives."""

import numpy as np

from neuroevo.evolve.elites.base import Keeper
from neuroevo.optim.pareto import crowding_distances, non_dominated

CAPACITY = 100


class ParetoFront(Keeper):
    """Keeps the non-dominated nets. Beyond `CAPACITY`, the most crowded ones go, as in NSGA-II."""

    designer_period = 2

    def _survivors(self, losses: np.ndarray, measures: np.ndarray) -> np.ndarray:
        kept = non_dominated(losses)
        while (excess := len(kept) - CAPACITY) > 0:
            # Dropping a net makes room around its neighbours, so only a few go at a time.
            crowded = crowding_distances(losses[kept]).argsort(kind="stable")[: 1 + excess // 8]
            kept = np.delete(kept, crowded)
        return kept

    def _appeal(self, rng: np.random.Generator) -> np.ndarray:
        distances = crowding_distances(self.losses)
        widest = distances[np.isfinite(distances)].max(initial=0) or 1
        return np.minimum(distances, 2 * widest) + widest / len(distances)
