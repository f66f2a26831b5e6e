"""Comparing candidates that have several losses."""

import numpy as np


def non_dominated(losses: np.ndarray) -> np.ndarray:
    """Return the rows of `[N, K]` losses that no other row dominates, by rising first loss.

    A row dominates another if it is nowhere higher. Of equal rows, only the first is returned.
    """
    left = np.lexsort(losses.T[::-1])
    kept = []
    while len(left):
        kept.append(left[0])
        left = left[(losses[left] < losses[left[0]]).any(1)]
    return np.array(kept, np.int64)


def crowding_distances(losses: np.ndarray) -> np.ndarray:
    """Return NSGA-II's `[N]` distances between the neighbours of each row. They are infinite at the ends."""
    order = losses.argsort(0, kind="stable")
    ordered = np.take_along_axis(losses, order, 0)
    span = ordered[-1] - ordered[0]
    gaps = np.full(losses.shape, np.inf)
    gaps[1:-1] = (ordered[2:] - ordered[:-2]) / np.where(span > 0, span, 1)
    gaps[:, span == 0] = 0
    return np.bincount(order.ravel(), gaps.ravel())
