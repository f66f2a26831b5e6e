"""KEY=VALUE arguments for the commands that have too few settings to need Hydra."""

import csv
import difflib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from neuroevo.core.errors import InputError

Reader = Callable[[str], Any]  # its ValueError says what was wanted


def parse(
    arguments: Sequence[str], required: Mapping[str, Reader], optional: Mapping[str, Reader], usage: str
) -> dict[str, Any]:
    """The settings that were given. As in `neuroevo run`, a later value wins, and null unsets an option."""
    readers, values = {**required, **optional}, {}
    for argument in arguments:
        key, equals, value = argument.lstrip("+").partition("=")
        if not equals:
            raise InputError(f"Cannot read {argument!r}. Usage: {usage}")
        if key not in readers:
            near = [name for name in readers if name.endswith(f".{key}")]
            near = near or difflib.get_close_matches(key, readers, 1)
            hint = f"Did you mean {near[0]}?" if near else f"The settings are: {', '.join(readers)}."
            raise InputError(f"There is no setting {key}. {hint}")
        try:
            unset = not value or (value == "null" and key in optional)
            values[key] = None if unset else readers[key](_unquoted(value))
        except ValueError as wanted:
            raise InputError(f"{key} must be {wanted}, not {value!r}.") from None
    if absent := [key for key in required if values.get(key) is None]:
        raise InputError(f"{absent[0]} has no value. Usage: {usage}")
    return {key: value for key, value in values.items() if value is not None}


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def path(text: str) -> Path:
    try:
        return Path(text).expanduser()
    except RuntimeError:  # a name such as ~draft.csv, which is no user's home
        return Path(text)


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError("true or false")
    return text.lower() == "true"


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise ValueError("a whole number")
    return int(text)


def texts(text: str) -> list[str]:
    """`[a,b]`, or one item alone."""
    if not (text.startswith("[") and text.endswith("]")):
        return [text]
    rows = csv.reader([text[1:-1]], quotechar="'" if "'" in text else '"', skipinitialspace=True)
    return [_unquoted(item.strip()) for item in next(rows)]
