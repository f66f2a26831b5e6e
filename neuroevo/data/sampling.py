"""Choosing the rows to keep when a dataset is larger than the memory allowed."""

from collections.abc import Sequence

import numpy as np


def allot(sizes: Sequence[float], capacity: int) -> list[int]:
    """How many rows each part may keep: small parts stay whole, and the others share the rest equally."""
    allowed = [0] * len(sizes)
    for done, part in enumerate(np.argsort(sizes, kind="stable")):
        allowed[part] = int(min(sizes[part], capacity // (len(sizes) - done)))
        capacity -= allowed[part]
    return allowed


def stratified(strata: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` sorted positions, with the natural share of each stratum and, room allowing, one of each."""
    place = np.empty(len(strata))
    order = rng.permutation(len(strata))
    order = order[np.argsort(strata[order], kind="stable")]
    for members in np.split(order, np.unique(strata[order], return_index=True)[1][1:]):
        place[members] = (np.arange(len(members)) + 0.5) / len(members)
        place[members[0]] = 0
    return np.sort(np.argsort(place, kind="stable")[:count])
