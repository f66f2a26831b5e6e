"""Joining NumPy arrays whose rows differ in length."""

from collections.abc import Sequence

import numpy as np

from neuroevo.core.errors import InputError

MAX_PADDED_VALUES = 2**25  # 270 MB of int64


def padded_together(parts: Sequence[np.ndarray], blank: float = 0, pads_left: bool = False) -> np.ndarray:
    """Join arrays along their first axis. Every other axis is padded to its largest size."""
    if len(shapes := {part.shape[1:] for part in parts}) == 1:
        return np.concatenate(parts)
    shape = (sum(map(len, parts)), *map(max, zip(*shapes, strict=True)))
    if np.prod(shape, dtype=float) > MAX_PADDED_VALUES:
        raise InputError(
            f"Padded to the longest, these rows would have the shape {list(shape)}. Pass fewer at once."
        )
    result = np.full(shape, blank, parts[0].dtype)
    start = 0
    for part in parts:
        sizes = (slice(-size, None) if pads_left else slice(size) for size in part.shape[1:])
        result[(slice(start, start + len(part)), *sizes)] = part
        start += len(part)
    return result
