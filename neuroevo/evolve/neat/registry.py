"""The numbers and layers of all the nodes that a run has made."""

from typing import Any

import numpy as np

from neuroevo.evolve.neat.genomes import find, innovation

ONE_LAYER = 64  # of more first nodes than this, a quarter form a second layer


class Registry:
    """A node keeps the layer that it was born in, and edges only lead to later layers.

    So no mutation or crossover can close a cycle, and the depth of every graph is bounded.
    """

    def __init__(self, n_inputs: int, n_outputs: int, initial_hidden: int, max_depth: int) -> None:
        second = initial_hidden // 4 if initial_hidden > ONE_LAYER and max_depth > 1 else 0
        sizes = [n_inputs, n_outputs, initial_hidden - second, second]
        self.layer = np.repeat([0, max_depth + 1, 1, max_depth], sizes)
        self._origin = np.full(len(self.layer), -1)  # the innovation number of the edge that a node split

    def between(self, source: np.ndarray, target: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The node that splits each edge: the same one whenever, and in whichever genome, it is split."""
        edges, first, edge = np.unique(innovation(source, target), return_index=True, return_inverse=True)
        by_origin = np.argsort(self._origin, kind="stable")
        place, known = find(self._origin[by_origin], edges)
        numbers, new = by_origin[place], first[~known]
        numbers[~known] = len(self.layer) + np.arange(len(new))
        low, high = self.layer[source[new]] + 1, self.layer[target[new]]
        # Early layers are likelier, as that is where a network needs most of its nodes.
        layers = np.minimum(rng.integers(low, high), rng.integers(low, high))
        self.layer = np.concatenate([self.layer, layers])
        self._origin = np.concatenate([self._origin, edges[~known]])
        return numbers[edge]

    def state_dict(self) -> dict[str, Any]:
        return {"layer": self.layer, "origin": self._origin}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.layer, self._origin = state["layer"], state["origin"]
