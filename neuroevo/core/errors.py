"""The error for input that the user can fix, and the checks that settings share."""

import math
from collections.abc import Collection
from numbers import Integral


class InputError(ValueError):
    """Bad input from the user. The message names the cause and the fix.

    The command line prints it without a traceback.
    """


def check_range(name: str, value: float | None, low: float, high: float = math.inf) -> None:
    """Refuse a setting outside [low, high]. None, which means "automatic" or "off", passes."""
    if value is not None and not (low <= value <= high and math.isfinite(value)):
        wanted = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise InputError(f"{name} must be {wanted}, not {value}.")


def whole_number(name: str, value: object, low: int, high: float = math.inf) -> int:
    """Return `value` as an int, or raise an InputError unless it is a whole number in this range."""
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise InputError(f"{name} must be a whole number, not {value!r}.")
    check_range(name, int(value), low, high)
    return int(value)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Refuse the setting `name` unless its `value` is one of the `choices`."""
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def check_choices(name: str, chosen: Collection[str], choices: Collection[str]) -> None:
    """Refuse the setting `name` unless it lists one or more of the `choices`, each once."""
    if isinstance(chosen, str) or not chosen or len(set(chosen)) < len(chosen):
        raise InputError(f"{name} must list one or more of {', '.join(choices)}, each once.")
    for value in chosen:
        check_choice(f"Each of {name}", value, choices)


def one_line(error: BaseException) -> str:
    """Return the message of `error` as one short line with no full stop, to quote in another message."""
    return " ".join(str(error).split())[:300].rstrip(".")
