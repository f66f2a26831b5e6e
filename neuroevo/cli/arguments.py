"""Parsing KEY=VALUE arguments for the commands that do not use Hydra, and checking their output paths."""

import csv
import difflib
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from neuroevo.core.errors import InputError

# A reader converts the text of a value. Its ValueError says what kind of value is expected.
Reader = Callable[[str], Any]


def parse(
    arguments: Sequence[str], required: Mapping[str, Reader], optional: Mapping[str, Reader], usage: str
) -> dict[str, Any]:
    """Return the settings that were given, each converted by its reader.

    As in `neuroevo run`, a later value replaces an earlier one, and null unsets an optional setting. `usage`
    is shown when an argument cannot be read or is missing.
    """
    readers = {**required, **optional}
    values = {}
    for argument in arguments:
        key, equals, value = argument.lstrip("+").partition("=")
        if not equals:
            raise InputError(f"Cannot read {argument!r}. Usage: {usage}")
        if key not in readers:
            hint = suggestion(key, readers) or f"The settings are: {', '.join(readers)}."
            raise InputError(f"There is no setting {key}. {hint}")
        try:
            unset = not value or (value == "null" and key in optional)
            values[key] = None if unset else readers[key](_unquoted(value))
        except ValueError as wanted:
            raise InputError(f"{key} must be {wanted}, not {value!r}.") from None
    if absent := [key for key in required if values.get(key) is None]:
        raise InputError(f"{absent[0]} has no value. Usage: {usage}")
    return {key: value for key, value in values.items() if value is not None}


def suggestion(key: str, known: Collection[str], cutoff: float = 0.6) -> str:
    """Return a "Did you mean" question for a mistyped key, or "" if no known key is `cutoff` similar."""
    near = [name for name in known if name.endswith(f".{key}")]
    near = near or difflib.get_close_matches(key, known, 1, cutoff)
    return f"Did you mean {' or '.join(near[:3])}?" if near else ""


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def path(text: str) -> Path:
    """Read a path, and expand a leading `~`."""
    try:
        return Path(text).expanduser()
    except RuntimeError:  # a name such as ~draft.csv, which does not name a user's home folder
        return Path(text)


def boolean(text: str) -> bool:
    """Read true or false, in any letter case."""
    if text.lower() not in ("true", "false"):
        raise ValueError("true or false")
    return text.lower() == "true"


def whole_number(text: str) -> int:
    """Read a whole number that is not negative."""
    if not text.isdecimal():
        raise ValueError("a whole number")
    return int(text)


def fraction(text: str) -> float:
    """Read a number from 0 to 1."""
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise ValueError("a fraction from 0 to 1")


def texts(text: str) -> list[str]:
    """Read a list that is written as `[a,b]`, or a single item."""
    if not (text.startswith("[") and text.endswith("]")):
        return [text]
    rows = csv.reader([text[1:-1]], quotechar="'" if "'" in text else '"', skipinitialspace=True)
    return [_unquoted(item.strip()) for item in next(rows)]


def destination(output: Path, mark: bytes, source: Path | None = None, within: int = 8) -> Path:
    """Return the resolved path of `output`, after checking that writing there destroys nothing.

    The file must be new, empty, or an earlier result of the same command, in which `mark` begins `within`
    this many bytes. It must not be the input file `source`. So a typing error cannot overwrite a run's own
    files, a training table or source code.
    """
    target = output.resolve()
    if not target.exists():
        above = next(parent for parent in target.parents if parent.exists())
        if not above.is_dir():
            raise InputError(f"output={output} lies inside {above.name}, which is a file. Choose another.")
        return target
    if not target.is_file():
        raise InputError(f"output={output} is not a file. Give the path of the file to write.")
    if source is not None and source.exists() and target.samefile(source):
        raise InputError(f"output={output} is the input. Choose another name.")
    with target.open("rb") as file:
        start = file.read(len(mark) + within)
    if start and mark not in start:
        raise InputError(
            f"output={output} exists, and this command did not write it. Choose another name, or remove it."
        )
    return target
