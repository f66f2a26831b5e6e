"""Choosing members that are strong, and wrong on different rows."""

import numpy as np

WEAKNESS = 0.3  # a candidate whose loss is this share above the best one's, beyond doubt, stays out


def strong(losses: np.ndarray) -> np.ndarray:
    """The candidates worth considering, from per-row `losses` `[P, N]`. Weak ones are always far away."""
    best = losses[losses.mean(axis=1).argmin()]
    doubt = (losses - best).std(axis=1) / np.sqrt(len(best))
    return np.flatnonzero(losses.mean(axis=1) - doubt <= best.mean() * (1 + WEAKNESS))


def diverse(errors: np.ndarray, count: int, min_distance: float = 0.0) -> list[int]:
    """Max-min selection on per-row `errors` `[P, N]`: 0 or 1 for classes, else residuals.

    First the least total error, then again and again the one farthest from its nearest chosen member.
    The mean squared difference of 0s and 1s is their Hamming distance, per row.
    """
    chosen = [int(np.abs(errors).sum(axis=1).argmin())]
    nearest = np.full(len(errors), np.inf)
    while len(chosen) < count:
        nearest = np.minimum(nearest, np.square(errors - errors[chosen[-1]]).mean(axis=1))
        if nearest.max() <= min_distance:
            break
        chosen.append(int(nearest.argmax()))
    return chosen
