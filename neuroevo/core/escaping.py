"""Printing to a terminal whose encoding lacks some characters."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def escaping_output() -> Iterator[None]:
    """Inside the block, print a character that stdout's encoding lacks as an escape, as stderr does."""
    if not isinstance(stream := sys.stdout, io.TextIOWrapper):
        yield
        return
    before = stream.errors
    stream.reconfigure(errors="backslashreplace")
    try:
        yield
    finally:
        stream.reconfigure(errors=before)
