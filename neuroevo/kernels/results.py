"""The layout of the byte buffer into which a kernel writes a batch's results.

The buffer holds the first field for all rows, then the second field for all rows, and so on.
"""

from typing import Any, NamedTuple

import numpy as np

# Each field's type, and the bytes per row of the fields before it. The scores' bytes are not included.
FIELDS = {
    "label": (np.int64, 0),
    "stage": (np.int64, 8),
    "macs": (np.int64, 16),
    "margin": (np.float32, 24),
    "value": (np.float32, 28),
    "scores": (np.float32, 32),
    "answered": (np.bool_, 32),
    "fate": (np.uint8, 33),
}
AFTER_SCORES = ("answered", "fate")
LABEL, STAGE, MACS, MARGIN, VALUE, SCORES, ANSWERED, FATE = (before for _, before in FIELDS.values())
# A row's fate says what must still happen to it.
SETTLED = 0  # nothing
DEFERRED = 1  # it goes to the next stage
OUTSIDE = 2  # it failed the range check, and goes straight to the fallback


class Columns(NamedTuple):
    """A pointer to each field of the results, for compiled code."""

    label: Any
    stage: Any
    macs: Any
    margin: Any
    value: Any
    scores: Any
    answered: Any
    fate: Any


def row_bytes(n_classes: int) -> int:
    """Return the size of one row's results. `n_classes` is 0 in regression."""
    return FATE + 1 + 4 * (n_classes or 1)


def row_words(n_classes: int) -> int:
    """Return `row_bytes` in whole int64 values. The CPU's buffer has that type, so its labels are a slice."""
    return -(-row_bytes(n_classes) // 8)


def field(results: np.ndarray, n: int, n_classes: int, name: str) -> np.ndarray:
    """Return a view of one field, for a batch of `n` rows. Scores are `[n, classes]`, and the rest `[n]`."""
    (kind, before) = FIELDS[name]
    width = n_classes or 1
    if name in AFTER_SCORES:
        before += 4 * width
    return np.ndarray((n, width) if name == "scores" else n, kind, results, n * before)
