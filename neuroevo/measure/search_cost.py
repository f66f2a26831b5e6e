"""What the search cost, and after how many predictions the saving repays it."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from neuroevo.core.checkpoints import Checkpoints


class SearchCost(NamedTuple):
    """From the lessons to the certificate. The fallback's training is left out: it is needed anyway."""

    seconds: float  # measured
    row_evaluations: int  # counted: pairs of a net and a row
    macs: int  # modelled
    processes: int = 1  # that shared those seconds; the most of any sitting
    designers: tuple[str, ...] = ()  # those that ran, which the settings do not say of designer=auto


@dataclass(frozen=True, kw_only=True)
class _Noted(Checkpoints):
    """Calls `note` after each save."""

    inner: Checkpoints
    note: Callable[[], object] = field(repr=False)

    def within(self, name: str) -> Checkpoints:
        inner = self.inner.within(name)
        return _Noted(inner.folder, inner.prefix, inner=inner, note=self.note)

    def save(self, name: str, state: dict[str, Any]) -> None:
        self.inner.save(name, state)
        self.note()

    def load(self, name: str) -> dict[str, Any] | None:
        return self.inner.load(name)


class Stopwatch:
    """Wall time that adds up over the sittings of an interrupted run.

    Whatever is saved through `checkpoints` saves the time too, so a kill loses only that of the lost step.
    """

    def __init__(self, checkpoints: Checkpoints, processes: int = 1) -> None:
        self._store, self._state = checkpoints, checkpoints.load("stopwatch") or {"seconds": 0.0}
        before = self._state.get("processes", 1)
        self.processes: int = before if self._state.get("stopped") else max(before, processes)
        self._start = time.perf_counter() - self._state["seconds"]
        self.checkpoints = _Noted(checkpoints.folder, checkpoints.prefix, inner=checkpoints, note=self._note)

    def stop(self) -> float:
        """The first stop stands: a run that is interrupted later only retraces a finished search."""
        self._note(stopped=True)
        return self._state["seconds"]

    def _note(self, stopped: bool = False) -> None:
        if not self._state.get("stopped"):
            seconds = time.perf_counter() - self._start
            self._state = {"seconds": seconds, "stopped": stopped, "processes": self.processes}
            self._store.save("stopwatch", self._state)


def evolution_macs(history: Sequence[Mapping[str, Any]], row_evaluations: int, champion_macs: float) -> float:
    """Each generation's row evaluations at its mean size, and those after the last at the champions'."""
    macs, done = 0.0, dict[str, int]()
    for row in history:
        macs += (row["row_evaluations"] - done.get(row["part"], 0)) * row["mean_macs"]
        done[row["part"]] = row["row_evaluations"]
    return macs + (row_evaluations - sum(done.values())) * champion_macs


def payback(cost: SearchCost, saved_macs: float, timing: Mapping[str, Any]) -> dict[str, int | None]:
    """In predictions; None if nothing is saved. `timing` is a row of `measure_latency`."""
    size, alone = timing["batch_size"], timing["fallback_seconds"]
    # With no MAC saved the model is the fallback itself, and a gap in time would be noise.
    saved_seconds = (alone - timing["cascade_seconds"]) / size if alone and saved_macs else 0
    return {
        "by_macs": math.ceil(cost.macs / saved_macs) if saved_macs > 0 else None,
        "by_time": math.ceil(cost.seconds / saved_seconds) if saved_seconds > 0 else None,
        "batch_size": size,
    }
