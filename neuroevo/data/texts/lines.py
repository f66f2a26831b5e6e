"""Reading a file in which each line is one text."""

from collections.abc import Iterator
from pathlib import Path

from neuroevo.core.errors import InputError
from neuroevo.data.preprocessors import MAX_CHARACTERS
from neuroevo.data.tables.delimited import read_lines
from neuroevo.data.tables.options import ReadOptions


def lines_of(path: Path, encoding: str = ReadOptions.encoding) -> Iterator[tuple[int, str]]:
    """Yield the number, from 1, and the text of each line that is not blank. Refuse a file with none."""
    found = False
    for number, line in enumerate(read_lines(path, encoding, MAX_CHARACTERS), 1):
        if line.strip():
            found = True
            yield number, line.rstrip("\r\n")
    if not found:
        raise InputError(f"There is no text in {path}.")
