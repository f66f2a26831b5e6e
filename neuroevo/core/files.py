"""Writing files safely: completely or not at all, and with no text that a spreadsheet would run."""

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

from neuroevo.core.failures import DISK_FULL

PARTIAL = ".*.partial"  # the pattern of the temporary files, which a killed writer leaves behind
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, whose content replaces that of `path` after the block.

    After any failure, `path` stays as it was. An existing file keeps its permissions, owner, attributes and
    links. If two processes write at once, the later one wins.
    """
    path = path.resolve()
    if (existed := path.exists()) and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    partial = path.with_name(PARTIAL.replace("*", f"{path.name[:40]}.{secrets.token_hex(4)}"))
    partial.touch(0o600 if existed else 0o666, exist_ok=False)
    try:
        renamable = not existed or _copy_identity(partial, path)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        if renamable:
            partial.replace(path)
        else:
            with FileLock(Path(gettempdir(), f"neuroevo-{path.stat().st_ino}.lock")):
                _overwrite(path, partial)
    except OSError as error:
        if error.errno in DISK_FULL:  # a failed write names no file
            error.filename = error.filename or str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def _overwrite(path: Path, source: Path) -> None:
    """Copy `source` into the file at `path`. The file grows first, so a full disk leaves it unchanged."""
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


def _copy_identity(new: Path, old: Path) -> bool:
    """Give `new` the owner and attributes of `old`, and return whether it can be renamed over `old`.

    It cannot if `old` has a second hard link, or an owner that this process may not assign.
    """
    current = new.stat()
    wanted = old.stat()
    if wanted.st_nlink > 1:
        return False
    try:
        if (current.st_uid, current.st_gid) != (wanted.st_uid, wanted.st_gid):
            os.chown(new, wanted.st_uid, wanted.st_gid)
        shutil.copystat(old, new)
    except PermissionError:
        return False
    return True


def with_folder(path: str | Path) -> Path:
    """Create the folder that is to hold the file `path`, and return `path` as a Path."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return Path(path)


def write_whole(path: Path, content: bytes) -> None:
    """Write `content` to `path` completely or not at all, as `replacing` does."""
    with replacing(path) as partial:
        partial.write_bytes(content)


def as_text(cell: object) -> object:
    """Put an apostrophe before a text that a spreadsheet would run as a formula. Other values pass."""
    looks_like_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r"))
    return f"'{cell}" if looks_like_formula and not _NUMBER.fullmatch(str(cell)) else cell
