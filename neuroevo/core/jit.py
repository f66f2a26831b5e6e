"""Importing the modules that numba compiles. It is slow to import, so that waits for their first use."""

from importlib import import_module
from typing import Any


def compiled_module(name: str) -> Any:
    """None where numba is absent or switched off."""
    try:
        return None if import_module("numba").config.DISABLE_JIT else import_module(name)
    except ImportError:
        return None
