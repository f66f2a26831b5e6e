"""The machine's cache of measured times, which all its runs share. It holds hashes and seconds, no more."""

import json
import math
import os
import platform
import re
import time
from contextlib import suppress
from functools import cache
from hashlib import blake2b
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from filelock import FileLock

from neuroevo.core.files import write_whole
from neuroevo.runtimes.timing import Timing

FOLDER_VARIABLE = "NEUROEVO_CACHE_DIR"
DAY = 24 * 3600
LIFETIME = 30 * DAY
DISTURBED_LIFETIME = DAY  # of a time that was measured while the machine was busy
LOCK_SECONDS = 10
LIBRARIES = ("neuroevo", "torch", "numpy", "numba", "onnxruntime", "openvino", "transformers", "timm")
# These variables restrict the instructions that a library uses.
INSTRUCTION_VARIABLES = re.compile(
    r"\w+_MAX_CPU_ISA|ATEN_CPU_CAPABILITY|MKL_ENABLE_INSTRUCTIONS|NUMBA_(CPU_\w+|DISABLE_JIT)"
)


class MachineCache:
    """One JSON file of times for this processor and these libraries. Each time expires.

    A cache that is damaged counts as empty, and one that cannot be written keeps nothing.
    """

    def get(self, key: str) -> float | None:
        """Return the seconds that are cached under `key`, or None."""
        with suppress(OSError, RuntimeError):  # the latter if there is no home folder
            if entry := _read(_path()).get(digest(key)):
                return entry[0]
        return None

    def add(self, key: str, timing: Timing, replace: bool = False) -> float:
        """Cache a time, and return its seconds.

        If a parallel run has just cached that key, its time is kept and returned, so that both runs agree.
        """
        lifetime = DISTURBED_LIFETIME if timing.disturbed else LIFETIME
        with suppress(OSError, RuntimeError):
            path = _path()
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock"), timeout=LOCK_SECONDS):
                entries = _read(path)
                if replace or digest(key) not in entries:
                    entries[digest(key)] = [timing.seconds, time.time() + lifetime]
                    write_whole(path, json.dumps(entries).encode())
                return entries[digest(key)][0]
        return timing.seconds


def digest(description: object) -> str:
    """Return a short hash of the `repr` of a description."""
    return blake2b(repr(description).encode(), digest_size=8).hexdigest()


def is_time(value: Any) -> bool:
    """Return whether a value from a file is a possible number of seconds."""
    return type(value) in (int, float) and 0 < value < math.inf


def _read(path: Path) -> dict[str, list[float]]:
    """Return the `[seconds, time of expiry]` of each entry that is still valid."""
    now = time.time()
    try:
        entries = json.loads(path.read_bytes()).items()
        return {key: [seconds, end] for key, (seconds, end) in entries if is_time(seconds) and end > now}
    except (FileNotFoundError, ValueError, TypeError, AttributeError):
        return {}


def _path() -> Path:
    if not (folder := os.environ.get(FOLDER_VARIABLE)):
        usual = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or "~/.cache"
        folder = f"{usual}/neuroevo"
    return Path(folder).expanduser() / f"latency-{_machine()}.json"


@cache
def _machine() -> str:
    """Return a hash of all that decides how fast a given piece of work runs here."""
    processor = [platform.machine(), platform.processor(), platform.python_version()]
    with suppress(OSError):
        first_core = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        processor += re.findall(r"^(?:model name|cache size|flags|Features|CPU part).*", first_core, re.M)
    variables = sorted(item for item in os.environ.items() if INSTRUCTION_VARIABLES.fullmatch(item[0]))
    versions = []
    for library in LIBRARIES:
        with suppress(PackageNotFoundError):
            versions.append(f"{library} {version(library)}")
    # In a checkout, the kernels change while the version stays the same.
    kernels = [path.read_bytes() for path in sorted(Path(__file__).parents[1].glob("kernels/*.py"))]
    return digest([processor, variables, versions, kernels])
