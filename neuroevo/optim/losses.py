"""Loss vectors: lower is better, and NaN ranks last."""

import numpy as np
from numpy.typing import ArrayLike

from neuroevo.errors import InputError


def as_losses(values: ArrayLike, count: int) -> np.ndarray:
    """Return a float64 copy of `values`, refusing anything but `count` numbers in a vector."""
    wanted = f"Expected one loss for each of the {count} candidates, shape ({count},)"
    try:
        losses = np.asarray(values)
    except (TypeError, ValueError) as error:
        raise InputError(f"{wanted}, but got something that is not an array: {error}") from error
    if losses.shape != (count,):
        raise InputError(f"{wanted}, but got shape {losses.shape}.")
    if losses.dtype.kind not in "biuf":
        raise InputError(f"{wanted}, but got values of type {losses.dtype}, not real numbers.")
    return losses.astype(np.float64)


def ranks(losses: np.ndarray) -> np.ndarray:
    """[P] places from 0, the best. Equal losses share their mean place; NaN comes after infinity."""
    ordered = np.sort(losses)
    return (ordered.searchsorted(losses, "left") + ordered.searchsorted(losses, "right") - 1) / 2


def is_better(losses: np.ndarray | float, rivals: np.ndarray | float) -> np.ndarray:
    """Elementwise `<`, except that any number beats NaN."""
    return ~(np.greater_equal(losses, rivals) | np.isnan(losses))
