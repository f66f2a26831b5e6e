"""A sparse layer as a stack of small dense matrices, for runtimes that have no sparse product.

Nodes that read much the same sources, as neighbours in an image do, share a matrix.
"""

from typing import NamedTuple

import numpy as np

NODES = 16  # of a group, at most
WIDENINGS = (1, 1.5, 2.25)  # a group's sources, over those of the node that has most
FETCH_COST = 12  # of bringing a source to a group, in MACs of a dense product
SMALL_COST = 2  # of a MAC in a small product, likewise
WORTHWHILE = 50_000  # a dense product of fewer MACs takes no longer than starting the further operators


class Groups(NamedTuple):
    sources: np.ndarray  # [groups, width]; padded with source 0
    weights: np.ndarray  # [groups, NODES, width]
    places: np.ndarray  # [nodes]: where each stands among the groups x NODES results

    @property
    def cost(self) -> int:
        return self.sources.size * (FETCH_COST + SMALL_COST * NODES)


def grouped(matrix: np.ndarray) -> Groups | None:
    """`matrix` is `[sources, nodes]`. None where the plain product should be as fast."""
    reads = matrix != 0
    most = max(int(reads.sum(0).max()), 1)
    if matrix.size < WORTHWHILE or most * SMALL_COST >= len(matrix):
        return None
    best = min((_grouped(matrix, reads, int(most * more)) for more in WIDENINGS), key=lambda one: one.cost)
    return best if best.cost < matrix.size else None


def _grouped(matrix: np.ndarray, reads: np.ndarray, width: int) -> Groups:
    """Each group starts from the widest node left, and takes in those that add the fewest sources."""
    degree, places = reads.sum(0), np.full(matrix.shape[1], -1)
    sources, weights = list[np.ndarray](), list[np.ndarray]()
    while (free := places < 0).any():
        members, held = list[int](), np.zeros(len(matrix), dtype=bool)
        node, missing = int(np.where(free, degree, -1).argmax()), degree.copy()
        while len(members) < NODES and free[node] and held.sum() + missing[node] <= width:
            members.append(node)
            free[node] = False
            missing -= reads[reads[:, node] & ~held].sum(0)
            held |= reads[:, node]
            # Of equals, the widest goes first, as narrow nodes fit anywhere.
            node = int(np.where(free, missing - degree / (width + 1), np.inf).argmin())
        places[members] = NODES * len(sources) + np.arange(len(members))
        spare, block = width - held.sum(), matrix[:, members][held].T
        sources.append(np.pad(np.flatnonzero(held), (0, spare)))
        weights.append(np.pad(block, ((0, NODES - len(members)), (0, spare))))
    return Groups(np.stack(sources), np.stack(weights), places)
