"""What the search cost, and after how many predictions the saving repays it.

`search` in the report covers the teacher's logits, evolution, the ensemble and certification, but not the
fallback's training, the rivals or the test. It has the `designers`, the `processes` and the wall time in
`seconds`. `row_evaluations` counts pairs of a net and a row, and `macs` is modelled from them.
`payback.by_macs` and `payback.by_time` are the numbers of predictions that repay the search.
"""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from neuroevo.core.checkpoints import Checkpoints


class SearchCost(NamedTuple):
    """What it cost to build the stages, from scoring the rows with the fallback to certification.

    Training the fallback is left out, as the user needs that model anyway.
    """

    seconds: float  # measured
    row_evaluations: int  # counted: pairs of a net and a row
    macs: int  # modelled
    processes: int = 1  # the most processes that worked at once during those seconds
    designers: tuple[str, ...] = ()  # the designers that ran; with designer=auto, the settings do not say


class Stopwatch:
    """Wall time that keeps adding up when an interrupted run is continued.

    Each save through `self.checkpoints` also saves the time, so a killed run loses only that of its last
    step.
    """

    def __init__(self, checkpoints: Checkpoints, processes: int = 1) -> None:
        self._store = checkpoints
        self._state = checkpoints.load("stopwatch") or {"seconds": 0.0, "stopped": False, "processes": 1}
        self.processes: int = max(self._state["processes"], 1 if self._state["stopped"] else processes)
        self._start = time.perf_counter() - self._state["seconds"]
        self.checkpoints = replace(checkpoints, after_save=self._note)

    def stop(self) -> float:
        """Stop for good, and return the seconds. A run that is continued after this adds no more time."""
        self._note(stopped=True)
        return self._state["seconds"]

    def _note(self, stopped: bool = False) -> None:
        if not self._state["stopped"]:
            seconds = time.perf_counter() - self._start
            self._state = {"seconds": seconds, "stopped": stopped, "processes": self.processes}
            self._store.save("stopwatch", self._state)


def payback(cost: SearchCost, saved_macs: float, timing: Mapping[str, Any]) -> dict[str, int | None]:
    """Return the number of predictions after which the saved MACs, and the saved time, repay the search.

    A figure is None if nothing is saved. `saved_macs` is per row, and `timing` is a row of the result of
    `measure_latency`.
    """
    size, alone = timing["batch_size"], timing["fallback_seconds"]
    # If the fallback answers every row, a difference in time is only noise.
    stages_answer = timing["deferred_share"] < 1
    saved_seconds = (alone - timing["cascade_seconds"]) / size if alone and stages_answer else 0
    return {
        "by_macs": math.ceil(cost.macs / saved_macs) if saved_macs > 0 else None,
        "by_time": math.ceil(cost.seconds / saved_seconds) if saved_seconds > 0 else None,
        "batch_size": size,
    }
