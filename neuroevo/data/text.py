"""A text file in which each line is an input."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from neuroevo.core.errors import InputError
from neuroevo.data.preprocessors import MAX_CHARACTERS

ENCODING = "utf-8-sig"


def lines_of(path: Path, encoding: str = ENCODING) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number from 1. The file is never in memory as a whole."""
    fix = "Save it as UTF-8 text, or name its encoding, as in task.encoding=utf-16 or task.encoding=cp1252."
    if not path.is_file():
        raise InputError(f"There is no file {path}. Name a text file with one input on each line.")
    found = False
    try:
        with path.open(encoding=encoding) as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_CHARACTERS + 1), ""), 1):
                if "\0" in line:
                    raise UnicodeError
                if len(line := line.removesuffix("\n")) > MAX_CHARACTERS:
                    raise InputError(
                        f"Line {number:,} of {path.name} has over {MAX_CHARACTERS:,} characters, the limit. "
                        "Put one input on each line."
                    )
                if line.strip():
                    found = True
                    yield number, line
    except UnicodeError:
        raise InputError(f"{path.name} is not text in {encoding.removesuffix('-sig')}. {fix}") from None
    except LookupError:
        raise InputError(f"There is no text encoding {encoding!r}. Check task.encoding.") from None
    if not found:
        raise InputError(f"There is no text in {path}.")
