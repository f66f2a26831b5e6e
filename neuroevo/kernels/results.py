"""The one buffer into which a kernel writes a batch's results: each field for all rows, then the next."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# A field's type, and the bytes of a row before it. The last two also come after the scores.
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
# A row's fate: it needs nothing more, it goes to the next stage, or it is outside the guard and skips them.
SETTLED, DEFERRED, OUTSIDE = range(3)


class Columns(NamedTuple):
    """Pointers to the fields of the results."""

    label: Any
    stage: Any
    macs: Any
    margin: Any
    value: Any
    scores: Any
    answered: Any
    fate: Any


def row_bytes(n_classes: int) -> int:
    return FATE + 1 + 4 * (n_classes or 1)


def field(results: np.ndarray, n: int, n_classes: int, name: str) -> np.ndarray:
    """A view of it, for a batch of `n` rows."""
    (kind, before), width = FIELDS[name], n_classes or 1
    if name in AFTER_SCORES:
        before += 4 * width
    return np.ndarray((n, width) if name == "scores" else n, kind, results, n * before)


def tensor_field(results: Tensor, n: int, n_classes: int, name: str) -> Tensor:
    """Likewise, of results on a card."""
    (kind, before), width = FIELDS[name], n_classes or 1
    dtype, start = getattr(torch, kind.__name__), n * (before + 4 * width * (name in AFTER_SCORES))
    if name == "scores":
        return results[start : start + 4 * n * width].view(dtype).view(n, width)
    return results[start : start + n * dtype.itemsize].view(dtype)
