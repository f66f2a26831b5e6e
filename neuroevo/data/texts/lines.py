"""The lines of a text file."""

import codecs
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from neuroevo.core.errors import InputError
from neuroevo.data.preprocessors import MAX_CHARACTERS
from neuroevo.data.tables.options import ReadOptions

ENCODING = ReadOptions.encoding


def lines_of(path: Path, encoding: str = ENCODING) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank, with its number from 1. The file is never in memory as a whole."""
    found = False
    for number, line in enumerate(raw_lines(path, encoding), 1):
        if line.strip():
            found = True
            yield number, line.rstrip("\r\n")
    if not found:
        raise InputError(f"There is no text in {path}.")


def raw_lines(path: Path, encoding: str, limit: int = MAX_CHARACTERS) -> Iterator[str]:
    """Yield every line with its ending, which is part of a quoted cell."""
    try:
        with path.open("rb") as raw:
            if encoding == ENCODING and raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
                encoding = "utf-16"
        with path.open(encoding=encoding, newline="") as file:
            for number, line in enumerate(iter(partial(file.readline, limit + 2), ""), 1):
                if "\0" in line:
                    raise UnicodeError
                if len(line.rstrip("\r\n")) > limit:
                    raise InputError(
                        f"Line {number:,} of {path.name} has over {limit:,} characters, the limit. "
                        "Put one input on each line."
                    )
                yield line
    except UnicodeError:
        raise InputError(
            f"{path.name} is not text in {encoding.removesuffix('-sig')}, or has NUL characters. Save it as "
            "UTF-8 text, or name its encoding, as in task.encoding=utf-16 or task.encoding=cp1252."
        ) from None
    except LookupError:
        raise InputError(f"There is no text encoding {encoding!r}. Check task.encoding.") from None
