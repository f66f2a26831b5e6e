"""Lower and upper bounds on real variables."""

import numpy as np
from numpy.typing import ArrayLike

from neuroevo.core.errors import InputError


def as_bounds(bounds: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Check `[D, 2]` pairs of (low, high), and return the `[D]` lower and the `[D]` upper bounds."""
    wanted = "bounds must hold one (low, high) pair of numbers for each variable, such as [(-5, 5), (0, 1)]"
    try:
        pairs = np.array(bounds, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{wanted}: {error}") from error
    if pairs.ndim != 2 or pairs.shape[1] != 2 or len(pairs) == 0:
        raise InputError(f"{wanted}, not shape {pairs.shape}.")
    low, high = pairs.T.copy()
    with np.errstate(over="ignore", invalid="ignore"):
        bad = np.flatnonzero(~(np.isfinite(high - low) & (low < high)))
    if bad.size:
        raise InputError(
            f"bounds must be finite, with low below high, but variable {bad[0]} has "
            f"({low[bad[0]]}, {high[bad[0]]})."
        )
    return low, high


def reflect(points: np.ndarray, low: np.ndarray | float, high: np.ndarray | float) -> np.ndarray:
    """Mirror points that lie outside the bounds back inside. Clipping would pile them up at the bounds."""
    outside = (points < low) | (points > high)
    if not outside.any():
        return points
    width = high - low
    folded = high - width * np.abs((points - low) / width % 2 - 1)
    return np.where(outside, np.maximum(folded, low), points)
