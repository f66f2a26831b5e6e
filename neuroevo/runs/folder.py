"""The run folder. One process writes it, each file appears whole, and report.json comes last."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout
from safetensors.torch import save

from neuroevo.errors import InputError
from neuroevo.runs.storage import model_files
from neuroevo.runs.tables import history_csv, outcomes_csv

if TYPE_CHECKING:
    from neuroevo.pipeline import Result

REPORT, CONFIG, LOCK = "report.json", "config.yaml", ".neuroevo.lock"
SAMPLE_ROWS = 256


def new_folder(name: str, parent: Path = Path("outputs")) -> Path:
    """A path that is unique even among runs started in the same second."""
    return parent / f"{datetime.now():%Y%m%d-%H%M%S}-{name[:40]}-{secrets.token_hex(3)}"


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold `folder` for one run. It must be new, empty, or left by a run that did not finish."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if (folder / REPORT).exists():
            raise InputError(
                f"{folder} holds a finished run, which is never overwritten. Set another run_dir."
            )
        if any(folder.iterdir()) and not (folder / LOCK).exists():
            raise InputError(f"{folder} holds other files. Set run_dir to a new or empty folder.")
        lock = FileLock(folder / LOCK)
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another run is writing to {folder}. Set another run_dir.") from None
    except OSError as error:
        raise InputError(f"Cannot write to run_dir={folder}: {error.strerror}.") from None
    try:
        yield
    finally:
        (folder / LOCK).unlink(missing_ok=True)
        lock.release()
        with suppress(OSError):
            folder.rmdir()  # only if the run left nothing


def write_whole(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def write_run(folder: Path, result: "Result", config: str) -> None:
    files = {
        CONFIG: config.encode(),
        **model_files(result.cascade),
        "sample.safetensors": save({"x": result.splits.validation.x[:SAMPLE_ROWS].cpu().contiguous()}),
        "history.csv": history_csv(result.history),
        "test_results.csv": outcomes_csv(result.outcomes, result.cascade.classes),
        REPORT: json.dumps(result.report, indent=1, allow_nan=False).encode(),
    }
    for name, content in files.items():
        write_whole(folder / name, content)
