"""Writing files: whole or not at all, and with users' text kept as text."""

import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import gettempdir

from filelock import FileLock

PARTIAL = ".*.partial"  # what a killed writer leaves behind
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write. `path` then has that content or, after any failure, stays as it was.

    A file that was there keeps its permissions, owner, attributes and links. Of two writers, the later wins.
    """
    path = path.resolve()
    if (existed := path.exists()) and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    partial = path.with_name(PARTIAL.replace("*", f"{path.name[:40]}.{secrets.token_hex(4)}"))
    partial.touch(0o600 if existed else 0o666, exist_ok=False)
    try:
        renamable = not existed or _pass_for(partial, path)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        if renamable:
            partial.replace(path)
        else:
            with FileLock(Path(gettempdir(), f"neuroevo-{path.stat().st_ino}.lock")):
                _overwrite(path, partial)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):  # a failed write names no file
            error.filename = error.filename or str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def _overwrite(path: Path, source: Path) -> None:
    """Copy `source` into the file at `path`, which first grows, so that a full disk leaves it as it was."""
    old_size = path.stat().st_size
    with source.open("rb") as new:
        new.seek(old_size)
        try:
            with path.open("ab") as file:
                shutil.copyfileobj(new, file)
        except OSError:
            os.truncate(path, old_size)
            raise
        new.seek(0)
        with path.open("rb+") as file:
            shutil.copyfileobj(new, file)
            file.truncate()


def _pass_for(new: Path, old: Path) -> bool:
    """Give `new` all of `old` but its content. False if it cannot have another's owner, or second name."""
    own, wanted = new.stat(), old.stat()
    if wanted.st_nlink > 1:
        return False
    try:
        if (own.st_uid, own.st_gid) != (wanted.st_uid, wanted.st_gid):
            os.chown(new, wanted.st_uid, wanted.st_gid)
        shutil.copystat(old, new)
    except PermissionError:
        return False
    return True


def with_folder(path: str | Path) -> Path:
    """A file that a user has named, once its folder exists."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return Path(path)


def write_whole(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def as_text(cell: object) -> object:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    runs = (
        isinstance(cell, str)
        and cell.lstrip(" ").startswith(tuple("=+-@\t\r"))
        and not _NUMBER.fullmatch(cell)
    )
    return f"'{cell}" if runs else cell
