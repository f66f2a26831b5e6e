"""Choosing the small sample of rows on which a population is scored, with a bias towards hard rows."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


class InstanceSelection:
    """A stratified sample of row numbers, drawn again every `period` generations.

    Each row has a counter that grows while the best model gets the row right and falls back to 1
    when it does not. Rows are drawn with weight 1 / counter, so easy rows are drawn less often.

    Args:
        strata: [N] class labels of any type. Give one value for all rows in regression.
        share: the share of each stratum that is drawn; every stratum gives at least one row.
        period: the generations between draws.
        min_rows: the share is raised until this many rows, or all of them, are drawn.
        generator: its state is saved and restored with this object's.

    Attributes:
        rows: the sorted row numbers of the current sample.
    """

    def __init__(
        self, strata: ArrayLike, *, share: float, period: int, min_rows: int, generator: np.random.Generator
    ) -> None:
        _, stratum, sizes = np.unique(np.asarray(strata), return_inverse=True, return_counts=True)
        share = min(1.0, max(share, min_rows / len(stratum)))
        self._members = np.split(np.argsort(stratum, kind="stable"), np.cumsum(sizes)[:-1])
        # The tolerance keeps 0.07 * 100 = 7.000000000000001 from rounding up to 8.
        self._quotas = [max(1, math.ceil(share * size - 1e-9)) for size in sizes]
        self._generator = generator
        self.period = period
        self.counters = np.ones(len(stratum), dtype=np.int64)
        self.rows = self._draw()

    @property
    def takes_all_rows(self) -> bool:
        """Whether the sample is the whole data set, which a redraw cannot change."""
        return len(self.rows) == len(self.counters)

    def due(self, generations_done: int) -> bool:
        """Whether to call `update` now, and then score the population again on the new rows."""
        return not self.takes_all_rows and generations_done > 0 and generations_done % self.period == 0

    def update(self, right: ArrayLike) -> None:
        """Draw new rows, given which of the current `rows` the best model got right ([len(rows)] bool)."""
        self.counters[self.rows] = np.where(right, self.counters[self.rows] + 1, 1)
        self.rows = self._draw()

    def state_dict(self) -> dict[str, Any]:
        return {
            "counters": self.counters.copy(),
            "rows": self.rows.copy(),
            "generator": dict(self._generator.bit_generator.state),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.counters = np.array(state["counters"], dtype=np.int64)
        self.rows = np.array(state["rows"], dtype=np.int64)
        self._generator.bit_generator.state = state["generator"]

    def _draw(self) -> np.ndarray:
        # The first arrivals of exponential clocks with rates 1 / counter are a weighted draw
        # without replacement.
        arrival = self._generator.exponential(self.counters)
        drawn = [
            members[np.argpartition(arrival[members], quota - 1)[:quota]]
            for members, quota in zip(self._members, self._quotas, strict=True)
        ]
        return np.sort(np.concatenate(drawn))
