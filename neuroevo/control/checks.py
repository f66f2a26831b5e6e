"""Finding mistakes in a user's environment, before the search or as soon as they show."""

import reprlib
from collections.abc import Sequence
from contextlib import suppress
from numbers import Number
from typing import Any

import numpy as np

from neuroevo.core.errors import InputError


def layers_of(env: Any) -> list[Any]:
    """List an environment's wrappers from the outermost inwards, and then the environment itself."""
    layers = [env]
    while layers[-1] is not env.unwrapped and hasattr(layers[-1], "env"):
        layers.append(layers[-1].env)
    return layers


def check_environment(env: Any, name: str) -> None:
    """Refuse wrappers that keep running statistics, and a `reset` or `step` of the wrong form."""
    layers = layers_of(env)
    running = [type(layer).__name__ for layer in layers if getattr(layer, "update_running_mean", False)]
    if running:
        raise InputError(
            f"{name} is wrapped in {' and '.join(running)}, whose running statistics start again in every "
            "new environment, so a saved policy would not get the reported return. Register it without "
            "them: a policy scales its own observations, and the search needs no scaled rewards."
        )
    if _works(env):
        return
    # A wrapper fails with Python's own error when it unpacks a wrong result, so look from the inside out.
    for layer in reversed(layers):
        fault = None
        with suppress(Exception):  # any other failure is reported when the first episode meets it
            fault = _api_fault(layer)
        if fault:
            raise InputError(f"In {name}, {type(layer).__name__}.{fault}")


def _works(env: Any) -> bool:
    try:
        return _api_fault(env) is None
    except Exception:
        return False


def _api_fault(env: Any) -> str | None:
    """Describe what is wrong with the form of `reset` or `step`, or return None."""
    try:
        start = env.reset(seed=0, options=None)
    except TypeError as error:
        if "reset() got an unexpected keyword" not in str(error):
            raise
        return "reset does not take seed and options. Define it as reset(self, *, seed=None, options=None)."
    if not _has_length(start, 2) or isinstance(start[1], Number | np.ndarray):
        return f"reset returned {shown(start)}. It must return (observation, info)."
    env.action_space.seed(0)
    result = env.step(env.action_space.sample())
    if not _has_length(result, 5):
        return (
            f"step returned {shown(result)}. It must return five values: "
            "(observation, reward, terminated, truncated, info)."
        )
    return None


def _has_length(result: Any, length: int) -> bool:
    return isinstance(result, tuple | list) and len(result) == length


def single_numbers(values: Sequence[Any], role: str) -> np.ndarray:
    """Turn rewards or flags from `step` into `[N]` numbers. Each may be an array that holds one value."""
    try:
        numbers = np.asarray(values)
        if numbers.dtype.kind in "biuf" and numbers.size == len(values):
            return numbers.ravel()
    except (ValueError, TypeError, RuntimeError):  # they differ in shape, or some are tensors
        pass
    return np.array([_single_number(value, role) for value in values])


def _single_number(value: Any, role: str) -> float:
    try:
        return float(value.item() if hasattr(value, "item") else np.asarray(value).item())
    except (ValueError, TypeError, RuntimeError):
        raise InputError(f"step returned {shown(value)} as {role}, which must be a single number") from None


def shown(value: Any) -> str:
    """Write a value on one short line, for a message."""
    short = reprlib.Repr()
    short.maxother = 60
    return " ".join(short.repr(value).split())
