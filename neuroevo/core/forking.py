"""Keeping a model usable in a forked process, such as a worker of gunicorn, a `Pool` or a `DataLoader`.

A child has none of its parent's threads, but the libraries that started them still wait for them.
Importing this module registers the handlers.
"""

import ctypes
import os
import sys
from typing import Any
from weakref import WeakSet

OMP_PAUSE_SOFT = 1  # a value of OpenMP's `omp_pause_resource_t`
_THREAD_OWNERS = WeakSet[Any]()


def keep_in_children(owner: Any) -> None:
    """Never free `owner` in a forked process, as its destructor would wait for threads that are not there."""
    _THREAD_OWNERS.add(owner)


def _keep_inherited() -> None:
    for owner in _THREAD_OWNERS:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


def _stop_openmp_threads() -> None:
    """Stop PyTorch's OpenMP threads. The parent and the child each start new ones when they need them."""
    if not (torch := sys.modules.get("torch")):
        return
    openmp = ctypes.CDLL(torch._C.__file__)  # a library finds the symbols of those that it links to
    if hasattr(openmp, "omp_pause_resource_all"):  # PyTorch can be built without OpenMP
        openmp.omp_pause_resource_all(OMP_PAUSE_SOFT)


if hasattr(os, "register_at_fork"):  # Windows does not fork
    os.register_at_fork(before=_stop_openmp_threads, after_in_child=_keep_inherited)
