"""Taking a large constant out of numbers before they lose their last digits."""

import math

import numpy as np

_MAX_DEVIATIONS = 10_000  # this far from zero, float32 still resolves a thousandth of a deviation


def offset_of(values: np.ndarray) -> float:
    """A round number near float64 `values` that lie far from zero for their spread; for others, 0."""
    with np.errstate(over="ignore"):
        median, spread = float(np.median(values)), float(np.std(values))
    if not abs(median) > _MAX_DEVIATIONS * spread > 0 or np.ptp(values) == 0:
        return 0.0
    return round(median, -math.ceil(math.log10(spread)))
