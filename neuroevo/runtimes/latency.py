"""The latency table: the measured times from which a run computes every cost and every time limit.

A run reads no other clock, so one seed and one table give one result. Times on a CPU are for one thread.
That is the work which a row takes from a server, however many threads share it.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch

from neuroevo.core.errors import InputError
from neuroevo.core.files import write_whole
from neuroevo.data.log import CPU
from neuroevo.runtimes import timing
from neuroevo.runtimes.machine_cache import MachineCache, is_time
from neuroevo.runtimes.timing import Work

LATENCY = "latency.json"  # the table's name in a run folder
STALE_FACTOR = 2  # a cached time that is checked is replaced if it is off by more than this factor


class LatencyTable:
    """Times each piece of work once, and remembers the result under a key that describes the work.

    A time comes from the first of these that has it: this table, `replayed`, the machine's cache, the clock.

    Args:
        replayed: the seconds by key that an earlier run used.
        checkpoint: a file that always holds `entries`. If it exists, the table begins with its entries.

    Attributes:
        entries: the seconds by key that this run has used.
        when_incomplete: called once, when `replayed` first lacks a time.
    """

    def __init__(self, replayed: Mapping[str, float] | None = None, checkpoint: Path | None = None) -> None:
        self.replayed = dict(replayed or {})
        self.entries = read_table(checkpoint) if checkpoint and checkpoint.exists() else {}
        self.when_incomplete: Callable[[], object] | None = None
        self._checkpoint = checkpoint
        self._cache = MachineCache()

    def seconds(
        self,
        key: str,
        prepare: Callable[[], Work],
        *,
        between: Work | None = None,
        device: torch.device = CPU,
        check: bool = False,
    ) -> float:
        """Return the seconds of one call of some work, on one thread.

        Args:
            key: describes everything that the time depends on, such as shapes and precision, but no weights.
                The run folder stores it, so it must hold no value of a row.
            prepare: returns the work. It is called only if the table does not have the key.
            between: runs before each call, and is not timed. It can leave the caches as serving would.
            device: where the work runs.
            check: time the work even if the machine's cache has it, and replace a time that is far off.
                This is for work that the key may not describe fully.
        """
        key = key if device.type == "cpu" else f"{key}, on {device.type}"
        if key in self.entries:
            return self.entries[key]
        if (seconds := self.replayed.get(key)) is None:
            if self.when_incomplete:
                self.when_incomplete()
                self.when_incomplete = None
            cache_key = f"{key} {torch.cuda.get_device_name(device)}" if device.type == "cuda" else key
            seconds = self._cache.get(cache_key)
            if seconds is None or check:
                with _without_side_effects(device):
                    measured = timing.time_of(prepare(), between, device)
                if seconds is None or not 1 / STALE_FACTOR < measured.seconds / seconds < STALE_FACTOR:
                    seconds = self._cache.add(cache_key, measured, replace=seconds is not None)
        self.entries[key] = seconds
        if self._checkpoint:
            write_whole(self._checkpoint, self.content())
        return seconds

    def content(self) -> bytes:
        """Return the entries as the JSON file that `read_table` reads."""
        return json.dumps(self.entries, indent=1, sort_keys=True).encode()


@contextmanager
def _without_side_effects(device: torch.device) -> Iterator[None]:
    """Use one thread, and restore the random generators, so that a run is the same with a cached time."""
    with timing.one_thread(), torch.random.fork_rng(devices=[device] * (device.type == "cuda")):
        yield


def read_table(path: str | Path) -> dict[str, float]:
    """Return the seconds by key in a latency.json, or in that of the run in the folder `path`."""
    path = Path(path).expanduser()
    path = path / LATENCY if path.is_dir() else path
    fix = f"A latency table is the {LATENCY} of a run, or that run's folder."
    try:
        entries = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {fix}") from None
    except ValueError:
        entries = None
    if not isinstance(entries, dict) or not all(map(is_time, entries.values())):
        raise InputError(f"{path} is damaged, or does not hold seconds by name. {fix}")
    return entries
