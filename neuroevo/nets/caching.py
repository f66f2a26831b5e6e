"""Keeping compiled code on the disk, so that only the first process waits for it."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

from neuroevo.nets.lanes import OPTIONS

PACKAGE = Path(__file__).parents[1]
COMPILED = ("kernels/*.py", "nets/cpu_*.py", "nets/lanes.py", "nets/operations.py", "nets/recurrence.py")
SOURCES = b"".join(path.read_bytes() for pattern in COMPILED for path in sorted(PACKAGE.glob(pattern)))


class _QuickCache(FunctionCache):
    """numba's own first loads all that compiling needs, even scipy, but running needs only the runtime."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        try:
            return self._load_overload(sig, target_context)
        except Exception:  # a damaged file may raise anything, and only means compiling again
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):  # a full disk
            super().save_overload(sig, data)


def cached(function: Callable[..., Any]) -> Any:
    # This names its cache file. numba alone would notice a change only in the function's own module.
    function.__qualname__ += hashlib.sha256(SOURCES).hexdigest()[:8]
    compiled: Any = numba.njit(function, **OPTIONS)
    with suppress(RuntimeError):  # no folder can be written, so each process compiles it afresh
        compiled._cache = _QuickCache(function)
    return compiled
