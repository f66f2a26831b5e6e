"""KEY=VALUE arguments for the commands that need no Hydra, and where those may write their results."""

import csv
import difflib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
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


def fraction(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise ValueError("a fraction from 0 to 1")


def texts(text: str) -> list[str]:
    """`[a,b]`, or one item alone."""
    if not (text.startswith("[") and text.endswith("]")):
        return [text]
    rows = csv.reader([text[1:-1]], quotechar="'" if "'" in text else '"', skipinitialspace=True)
    return [_unquoted(item.strip()) for item in next(rows)]


def destination(output: Path, mark: bytes, source: Path | None = None) -> Path:
    """The file behind `output`, if writing it loses nothing.

    It must be new, empty, or an earlier result of the same command, which has `mark` in its first bytes.
    That keeps a slip of the hand from costing a run's own files, the training table or a program's source.
    """
    target = output.resolve()
    if not target.exists():
        if not (above := next(parent for parent in target.parents if parent.exists())).is_dir():
            raise InputError(
                f"output={output} lies inside {above.name}, which is a file. Choose another path."
            )
        return target
    if not target.is_file():
        raise InputError(f"output={output} is not a file. Give the path of the file to write.")
    if source is not None and source.exists() and target.samefile(source):
        raise InputError(f"output={output} is the input. Choose another name.")
    with target.open("rb") as file:
        start = file.read(len(mark) + 8)
    if start and mark not in start:
        raise InputError(
            f"output={output} exists, and this command did not write it. Choose another name, or remove it."
        )
    return target
