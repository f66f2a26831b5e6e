"""Graph algorithms on edge lists. Each pass handles all edges, so Python loops only once for each depth."""

import numpy as np

from neuroevo.core.errors import InputError


def depths(source: np.ndarray, target: np.ndarray, n_nodes: int) -> np.ndarray:
    """Return `[n_nodes]`: the length of the longest path to each node. A cycle raises `InputError`."""
    depth = np.zeros(n_nodes, dtype=np.int64)
    while len(source):
        waiting = np.zeros(n_nodes, dtype=bool)
        waiting[target] = True
        depth += waiting
        blocked = np.flatnonzero(waiting.take(source))
        if len(blocked) == len(source):
            raise InputError("The edges form a cycle; a graph must be acyclic, apart from its delayed edges.")
        source, target = source.take(blocked), target.take(blocked)
    return depth


def reaches(source: np.ndarray, target: np.ndarray, goal: np.ndarray) -> np.ndarray:
    """Return a mask of the nodes that have a path to a node in the mask `goal`, or are in it."""
    reached = goal.copy()
    while (arriving := reached.take(target)).any():
        reached[source.compress(arriving)] = True
        left = np.flatnonzero(~arriving)
        source, target = source.take(left), target.take(left)
    return reached


def stable_order(keys: np.ndarray) -> np.ndarray:
    """Return the stable `argsort` of non-negative integers.

    NumPy sorts values much faster than it sorts indices, so each position is packed into its key's low bits.
    """
    bits = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + bits > 63:
        return np.argsort(keys, kind="stable")
    packed = keys.astype(np.int64, copy=False) << bits
    packed |= np.arange(len(keys))
    packed.sort()
    packed &= (1 << bits) - 1
    return packed


def starts_of(counts: np.ndarray) -> np.ndarray:
    """Return `[len(counts) + 1]`: where consecutive runs of these lengths begin, and where the last ends."""
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)


def positions_of_runs(starts: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated positions of the `chosen` runs, and the length of each run.

    `starts` is a result of `starts_of`.
    """
    counts = starts[chosen + 1] - starts[chosen]
    positions = np.repeat(starts[chosen] - starts_of(counts)[:-1], counts)
    positions += np.arange(len(positions))
    return positions, counts
