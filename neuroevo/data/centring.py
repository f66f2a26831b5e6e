"""Finding a large constant to subtract from float64 numbers, so that float32 keeps their differences.

This applies to a column that lies over 10,000 standard deviations from zero. The name of a table's feature
shows the number that was subtracted, as in `demand[t] - 1700000000.0`. Predicted values of such a target are
float64, also in the exports.
"""

import math

import numpy as np

_MAX_DEVIATIONS = 10_000  # this far from zero, float32 still resolves a thousandth of a deviation


def offset_of(values: np.ndarray) -> float:
    """Return a round number near `values` if they lie far from zero compared with their spread, or else 0."""
    with np.errstate(over="ignore"):
        median = float(np.median(values))
        spread = float(np.std(values))
    if not abs(median) > _MAX_DEVIATIONS * spread > 0 or np.ptp(values) == 0:
        return 0.0
    return round(median, -math.ceil(math.log10(spread)))
