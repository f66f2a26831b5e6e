"""Claiming a run folder, and checking that an unfinished run in it may be continued.

Only one process writes to the folder. Each file appears whole or not at all, and report.json comes last.
"""

import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.errors import InputError
from neuroevo.core.files import PARTIAL, write_whole
from neuroevo.runs.storage import REPORT
from neuroevo.runs.unfinished import earlier_config

CONFIG = "config.yaml"
UNFINISHED = "unfinished"  # the subfolder with the checkpoints and the lock
# These may differ when a run is continued. They change no result, and the data is compared by its digest.
FREE_TO_CHANGE = ("run_dir", "data_dir", "task.data_dir", "task.download", "task.workers")


def new_folder(name: str, parent: Path = Path("outputs")) -> Path:
    """Return a path for a new run, which is unique even among runs that start in the same second."""
    return parent / f"{datetime.now():%Y%m%d-%H%M%S}-{name[:40]}-{secrets.token_hex(3)}"


def differences(folder: Path, config: Mapping[str, Any]) -> list[str]:
    """Describe each setting in which `config` differs from the one that `folder` records."""
    try:
        before, now = flattened(yaml.safe_load((folder / CONFIG).read_bytes())), flattened(config)
    except (yaml.YAMLError, AttributeError):
        raise InputError(f"{folder / CONFIG} is damaged. Set another run_dir.") from None
    before = earlier_config(before, now)
    return [
        f"{key} was {before.get(key)}, and is now {now.get(key)}"
        for key in {**before, **now}
        if before.get(key) != now.get(key) and key not in FREE_TO_CHANGE
    ]


def flattened(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested settings into one dict with dotted keys, such as "search.generations"."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        name = f"{prefix}{key}"
        flat |= flattened(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return flat


@contextmanager
def claimed(folder: Path, config: Mapping[str, Any]) -> Iterator[Checkpoints]:
    """Lock `folder` for one run, write its config.yaml, and yield the store for its checkpoints.

    The folder must be new, empty, or an unfinished run with the same settings. On leaving, the checkpoints
    are deleted if the run finished. A run that saved no progress leaves nothing behind.
    """
    progress = folder / UNFINISHED
    is_gym = "task.env" in flattened(config)
    is_new = not folder.exists()
    try:
        _check_open(folder, is_gym)
        progress.mkdir(parents=True, exist_ok=True)
        lock = FileLock(progress / "lock")
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another run is writing to {folder}. Set another run_dir.") from None
    except OSError as error:
        raise InputError(f"Cannot write to run_dir={folder}: {error.strerror}.") from None
    try:
        _check_open(folder, is_gym)  # again, as the run that held the lock may just have finished
        if _has_progress(folder) and (changed := differences(folder, config)):
            raise InputError(
                f"{folder} holds an unfinished run with other settings: {'; '.join(changed[:4])}. "
                "Repeat its settings to continue it, or set another run_dir."
            )
        for leftover in folder.rglob(PARTIAL):
            leftover.unlink()
        text = yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True)
        write_whole(folder / CONFIG, text.encode())
        yield Checkpoints(progress)
    finally:
        finished = (folder / REPORT).exists()
        if finished or not _has_progress(folder):
            if not finished:
                (folder / CONFIG).unlink(missing_ok=True)
            shutil.rmtree(progress, ignore_errors=True)
            if is_new:
                with suppress(OSError):
                    folder.rmdir()  # only if the run left nothing
        lock.release()


def _check_open(folder: Path, is_gym: bool) -> None:
    """Raise an InputError if `folder` holds a finished run, or files that belong to no run."""
    if (folder / REPORT).exists():
        extend = f" To search on from its policy, add task.start={folder}." * is_gym
        raise InputError(
            f"{folder} holds a finished run, which is never overwritten. Set another run_dir.{extend}"
        )
    ours = (folder / UNFINISHED / "lock").exists() or _has_progress(folder)
    if not ours and any(path.is_file() for path in folder.rglob("*")):
        raise InputError(f"{folder} holds other files. Set run_dir to a new or empty folder.")


def _has_progress(folder: Path) -> bool:
    return any((folder / UNFINISHED).glob("*digest.safetensors"))
