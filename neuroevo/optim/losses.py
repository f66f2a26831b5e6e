"""Loss vectors: lower is better, and NaN ranks last."""

import math
import sys
from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from neuroevo.core.errors import InputError

SURE = 2  # the standard errors by which a noisy loss must pass a goal


def as_losses(values: ArrayLike, count: int) -> np.ndarray:
    """A float64 copy of `count` losses, with NaN for those that are masked, None, NA or not real."""
    wanted = f"Expected one loss for each of the {count} candidates, shape ({count},)"
    try:
        losses = _numbers(values)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{wanted}, but got something that is not an array of losses: {error}.") from error
    if losses.shape != (count,):
        raise InputError(f"{wanted}, but got shape {losses.shape}.")
    return losses


def _numbers(values: Any) -> np.ndarray:
    # A value cannot come from a package that was never imported, and both are slow to import.
    torch, pandas = sys.modules.get("torch"), sys.modules.get("pandas")
    if values is None or (pandas and values is pandas.NA):
        return np.array(np.nan)
    if isinstance(values, Number):
        values = complex(values)  # type: ignore[call-overload]
    elif torch and isinstance(values, torch.Tensor):
        values = values.detach().cpu().to(torch.complex128).resolve_conj().numpy()
    elif isinstance(values, list | tuple):  # one by one, as numpy would read what lies under their masks
        return np.array([one if type(one) is float else _numbers(one) for one in values])
    array = np.asarray(values)
    if array.dtype.kind == "O" and (array.ndim or isinstance(values, np.ndarray)):
        array = _numbers(array.tolist())
    if array.dtype.kind not in "biufc":
        raise TypeError(f"values of type {array.dtype} are not real numbers")
    masked = values.mask if isinstance(values, np.ma.MaskedArray) else False
    return np.where(masked | (array.imag != 0), np.nan, array.real.astype(np.float64))


def ranks(losses: np.ndarray) -> np.ndarray:
    """[P] places from 0, the best. Equal losses share their mean place; NaN comes after infinity."""
    ordered = np.sort(losses)
    return (ordered.searchsorted(losses, "left") + ordered.searchsorted(losses, "right") - 1) / 2


def is_same(loss: float, other: float) -> bool:
    """Whether two losses of one candidate differ by no more than rounding."""
    return math.isclose(loss, other, rel_tol=1e-5, abs_tol=1e-9)


def is_better(losses: np.ndarray | float, rivals: np.ndarray | float) -> np.ndarray:
    """Elementwise `<`, except that any number beats NaN."""
    return ~(np.greater_equal(losses, rivals) | np.isnan(losses))
