"""Telling a failure of the machine, such as a full disk, from a failure of the code that was tried.

A run tries many things that may not work for a user's model, and continues without them. A *transient*
failure, which another attempt might not have, must stop the run instead, or it would silently change the
result.
"""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from neuroevo.core.errors import one_line

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
OUT_OF_RESOURCES = (*DISK_FULL, errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM)
# PyTorch and onnxruntime report these as a RuntimeError, or as a type of their own.
OUT_OF_MEMORY = re.compile(r"(can't|cannot|failed to) allocate memory|out of memory|bad_alloc", re.IGNORECASE)


def raise_if_transient(error: BaseException) -> None:
    """Raise a KeyboardInterrupt, MemoryError or OSError if `error` is or stems from a transient failure."""
    cause: BaseException | None = error
    seen = set()
    while cause is not None and id(cause) not in seen:
        seen.add(id(cause))
        if isinstance(cause, KeyboardInterrupt | MemoryError):
            raise cause
        if isinstance(cause, OSError) and cause.errno in OUT_OF_RESOURCES:
            raise cause
        text = str(cause)
        if OUT_OF_MEMORY.search(text):
            raise MemoryError(one_line(cause)) from cause
        if os.strerror(errno.ENOSPC) in text or "No usable temporary directory" in text:
            raise OSError(errno.ENOSPC, one_line(cause)) from cause
        cause = cause.__cause__ or cause.__context__


@contextmanager
def tolerating_errors() -> Iterator[None]:
    """Ignore any error of the code inside, such as a user's model, unless it is a transient one."""
    try:
        yield
    except Exception as error:
        raise_if_transient(error)
