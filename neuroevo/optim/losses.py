"""Checking and comparing losses. Lower is better, and NaN ranks last."""

import math
import sys
from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from neuroevo.core.errors import InputError

SURE = 2  # a noisy loss has reached a goal once it passes it by this many standard errors
MAX_COLUMNS = 10  # the most objectives, and the most measures of behaviour


def as_losses(values: ArrayLike, count: int) -> np.ndarray:
    """Convert `count` losses to a new float64 array, with NaN for those that are masked, None, NA or not
    real.
    """
    wanted = f"Expected one loss for each of the {count} candidates, shape ({count},)"
    try:
        losses = _numbers(values)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{wanted}, but got something that is not an array of losses: {error}.") from error
    if losses.shape != (count,):
        raise InputError(f"{wanted}, but got shape {losses.shape}.")
    return losses


def as_columns(values: ArrayLike, count: int, name: str) -> np.ndarray:
    """Convert `[count]` or `[count, K]` values to a new `[count, K]` array, as `as_losses` does.

    `name` says what the values are, for the error message.
    """
    wanted = f"Expected {name} for each of the {count} nets, of shape ({count},) or ({count}, K)"
    try:
        table = _numbers(values)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{wanted}, but got something that is not an array of numbers: {error}.") from error
    if table.ndim not in (1, 2) or len(table) != count or not 0 < table.size <= count * MAX_COLUMNS:
        raise InputError(f"{wanted} with K up to {MAX_COLUMNS}, but got shape {table.shape}.")
    return table.reshape(count, -1)


def _numbers(values: Any) -> np.ndarray:
    if type(values) is np.ndarray and values.dtype.kind == "f":  # the usual case, in every generation
        return values.astype(np.float64)
    # Both packages are slow to import, and a value cannot come from one that was never imported.
    torch = sys.modules.get("torch")
    pandas = sys.modules.get("pandas")
    if values is None or (pandas and values is pandas.NA):
        return np.array(np.nan)
    if isinstance(values, Number):
        values = complex(values)  # type: ignore[call-overload]
    elif torch and isinstance(values, torch.Tensor):
        values = values.detach().cpu().to(torch.complex128).resolve_conj().numpy()
    elif isinstance(values, list | tuple):  # item by item, because NumPy would ignore their masks
        return np.array([item if type(item) is float else _numbers(item) for item in values])
    array = np.asarray(values)
    if array.dtype.kind == "O" and (array.ndim or isinstance(values, np.ndarray)):
        array = _numbers(array.tolist())
    if array.dtype.kind not in "biufc":
        raise TypeError(f"values of type {array.dtype} are not real numbers")
    masked = values.mask if isinstance(values, np.ma.MaskedArray) else False
    return np.where(masked | (array.imag != 0), np.nan, array.real.astype(np.float64))


def ranks(losses: np.ndarray) -> np.ndarray:
    """Return the `[P]` ranks, where 0 is the best. Equal losses share their mean rank, and NaN follows
    infinity.
    """
    ordered = np.sort(losses)
    return (ordered.searchsorted(losses, "left") + ordered.searchsorted(losses, "right") - 1) / 2


def is_same(loss: float, other: float) -> bool:
    """Return whether two losses of one candidate differ only by rounding."""
    return math.isclose(loss, other, rel_tol=1e-5, abs_tol=1e-9)


def is_better(losses: np.ndarray | float, rivals: np.ndarray | float) -> Any:
    """Compare elementwise with `<`, except that any number beats NaN."""
    if isinstance(losses, float) and isinstance(rivals, float):  # NumPy is slow on single numbers
        return not (losses >= rivals or math.isnan(losses))
    return ~(np.greater_equal(losses, rivals) | np.isnan(losses))
