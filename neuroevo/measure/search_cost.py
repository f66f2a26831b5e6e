"""What the search cost, and after how many predictions the saving repays it."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from neuroevo.core.checkpoints import Checkpoints


class SearchCost(NamedTuple):
    """From the teacher's logits to the certificate. The fallback's training is needed anyway."""

    seconds: float  # measured
    row_evaluations: int  # counted: pairs of a net and a row
    macs: int  # modelled
    processes: int = 1  # that shared those seconds; the most of any sitting
    designers: tuple[str, ...] = ()  # those that ran, which the settings do not say of designer=auto


class Stopwatch:
    """Wall time that adds up over the sittings of an interrupted run.

    Whatever is saved through `checkpoints` saves the time too, so a kill loses only that of the lost step.
    """

    def __init__(self, checkpoints: Checkpoints, processes: int = 1) -> None:
        self._store = checkpoints
        self._state = checkpoints.load("stopwatch") or {"seconds": 0.0, "stopped": False, "processes": 1}
        self.processes: int = max(self._state["processes"], 1 if self._state["stopped"] else processes)
        self._start = time.perf_counter() - self._state["seconds"]
        self.checkpoints = replace(checkpoints, after_save=self._note)

    def stop(self) -> float:
        """The first stop stands: a run that is interrupted later only retraces a finished search."""
        self._note(stopped=True)
        return self._state["seconds"]

    def _note(self, stopped: bool = False) -> None:
        if not self._state["stopped"]:
            seconds = time.perf_counter() - self._start
            self._state = {"seconds": seconds, "stopped": stopped, "processes": self.processes}
            self._store.save("stopwatch", self._state)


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
