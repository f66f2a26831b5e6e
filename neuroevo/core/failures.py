"""Telling a failure of the machine, such as a full disk, from a failure of the code that was tried.

A run tries many things that may not work for a user's model, and goes on without them. A failure that may be
gone tomorrow must stop the run instead, or it would silently change the result.
"""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from neuroevo.core.errors import one_line

OUT_OF_RESOURCES = (
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EFBIG,
    errno.EIO,
    errno.EMFILE,
    errno.ENFILE,
    errno.ENOMEM,
)
# PyTorch and onnxruntime report these as a RuntimeError, or as a type of their own.
OUT_OF_MEMORY = re.compile(r"(can't|cannot|failed to) allocate memory|out of memory|bad_alloc", re.IGNORECASE)


def raise_if_transient(error: BaseException) -> None:
    """Raise an interruption, an OSError or a MemoryError if `error` is one, or was caused by one."""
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
