"""Importing the modules that numba compiles. Numba is slow to import, so this waits for their first use."""

from importlib import import_module
from typing import Any


def compiled_module(name: str) -> Any:
    """Import and return the module `name`, or return None if numba is missing or switched off."""
    try:
        return None if import_module("numba").config.DISABLE_JIT else import_module(name)
    except ImportError:
        return None
