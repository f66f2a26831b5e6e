"""A disk cache for numba's compiled code, so that only the first process waits for the compiler."""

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
    """A cache that loads only numba's runtime. numba's own loads the whole compiler first, and scipy."""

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
    """Compile `function` with numba on its first call, and keep the result until a kernel source changes."""
    # The name goes into the cache file's name. numba itself only notices changes in the function's module.
    function.__qualname__ += hashlib.sha256(SOURCES).hexdigest()[:8]
    compiled: Any = numba.njit(function, **OPTIONS)
    with suppress(RuntimeError):  # no folder can be written, so each process compiles it again
        compiled._cache = _QuickCache(function)
    return compiled
