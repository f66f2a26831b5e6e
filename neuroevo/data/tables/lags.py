"""Turning a series into rows of lagged values. Each row holds only what was known at its time.

An absent row and an empty cell are the same gap. A row gets no forecast if the target is missing at its time,
or in half of its earlier lags. Nor does it if a lag would be filled from further back than both a quarter of
its column's lags and 3 steps, if the lags reach across rows that are not a whole number of steps apart, or if
the series skips its time. Training and testing leave out the same rows. Another column that often has long
gaps, such as a daily reading among hourly ones, is filled forward without limit. The parts of the data are
`task.horizon - 1` rows apart.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from neuroevo.core.errors import InputError
from neuroevo.data.tables import clock
from neuroevo.data.tables.columns import locate, type_of

NO_FORECAST = "why no forecast"  # a column of the lagged rows; it is "" where a forecast can be made
_NEVER = 2**32  # more steps than any lag or horizon spans
# In an evenly spaced series, at most these shares of the distances between rows are irregular, or are gaps.
_MAX_OFF_STEP = 0.02
_MAX_GAPS = 0.3


def lag_name(column: str, lag: int) -> str:
    """Return the name of a column's value `lag` steps ago, such as `load[t-2]`."""
    return f"{column}[t-{lag}]" if lag else f"{column}[t]"


def longest_fill(count: int) -> int:
    """Return for how many steps a value may be carried forward into a gap, in a column with `count` lags."""
    return max(3, count // 4)


@dataclass(frozen=True, kw_only=True)
class Lags:
    """The lags of a forecast. The row for time t is used to forecast the target at t + `horizon`.

    The fields are saved in run folders: add fields, but change none.
    """

    target: str
    counts: dict[str, int]  # how many of each column's values, from t backwards
    horizon: int  # in steps
    time: str | None = None  # the date column that orders the rows
    time_parts: dict[str, str] = field(default_factory=dict)  # or columns of numbers, such as year and month
    step: float | None = None  # in seconds; None: each row is one step
    even: bool = True  # if False, each row is one step, and only a distance of several `step`s is a gap
    # In every `period` steps from `origin`, the ranges [start, end) in `closed` have no rows, as on weekends.
    origin: str = ""
    period: int = 1
    closed: list[list[int]] = field(default_factory=list)
    required: list[str] = field(default_factory=list)  # a long gap in these columns prevents a forecast

    @property
    def history(self) -> int:
        """The number of steps that one forecast needs."""
        return max(self.counts.values())

    def dates(self, series: pd.DataFrame) -> pd.Series | None:
        """Return the date of each row, or None if the series has no dates."""
        if self.time is not None:
            return series[self.time]
        return clock.dates_from(series, self.time_parts) if self.time_parts else None

    def with_steps(self, series: pd.DataFrame) -> "Lags":
        """Return these lags with the step length and the closed times of an ordered series."""
        if (dates := self.dates(series)) is None:
            return self
        even = replace(self, **clock.fit_steps(dates))
        moves = np.diff(even._steps(series)[0])
        if np.mean(moves >= _NEVER) <= _MAX_OFF_STEP and np.mean(moves > 1) <= _MAX_GAPS:
            return even
        elapsed = np.diff(clock.seconds_of(dates))
        return replace(self, step=float(np.quantile(elapsed, 0.99, method="lower")), even=False)

    def in_order(self, series: pd.DataFrame) -> pd.DataFrame:
        """Sort the series by time, oldest first. Refuse a missing or repeated date."""
        if (dates := self.dates(series)) is None:
            return series
        seconds = clock.seconds_of(dates)
        for wrong, fault in ((dates.isna(), "is missing"), (seconds.duplicated(), "occurs twice")):
            if wrong.any():
                raise InputError(
                    f"{locate(dates, wrong.argmax())}: the date {fault}. A forecast needs one series with "
                    "one row for each time. Write a time of day as 14:30, in this column or in its own. "
                    "If the rows are evenly spaced and in order, you may add this column to task.ignore."
                )
        return series.iloc[np.argsort(seconds.to_numpy())]

    def apply(self, series: pd.DataFrame) -> pd.DataFrame:
        """Return the lagged values for each row of an ordered series that has enough history.

        The rows keep their index labels. The column `NO_FORECAST` says why a row cannot be used.
        """
        steps, is_open = self._steps(series)
        started = steps[series[self.target].notna().cummax().to_numpy(dtype=bool)]
        if not len(started) or started[-1] - started[0] + 1 < self.history:
            raise InputError(
                f"A forecast needs {self.history} rows from the first value of {self.target!r} on, "
                f"but there are {len(started)}."
            )
        enough = steps >= started[0] + self.history - 1  # earlier rows have too little history
        now = steps[enough]
        lagged: dict[str, Any] = {}
        faults = {"the series had no rows at that time of the day or week in training": ~is_open[enough]}
        for name, count in self.counts.items():
            fills = type_of(series[name]) == "number"  # only a number is carried forward into a gap
            known = np.flatnonzero(is_open & (series[name].notna().to_numpy() | (not fills)))
            max_age = np.zeros_like(now)
            n_filled = np.zeros_like(now)
            for lag in range(count):
                rows, ages = _newest(steps, known, now - lag)
                rows = rows if fills else np.where(ages, -1, rows)
                lagged[lag_name(name, lag)] = series[name].array.take(rows, allow_fill=True)
                max_age = np.maximum(max_age, ages)
                n_filled += ages > 0
            if name not in self.required:
                continue
            stale = max_age > longest_fill(count)
            if name == self.target:
                ages = _newest(steps, known, now)[1]
                faults[f"{name!r} has no value at the time that the forecast is made from"] = ages > 0
                stale |= (n_filled > 0) & (2 * n_filled >= count - 1)
                if self.step:
                    held = np.searchsorted(steps, now, "right") - np.searchsorted(steps, now - count, "right")
                    spacing = f"the rows are not {_duration_text(self.step)} apart"
                    faults[f"the last {count} steps have a hole, or {spacing}"] = stale & (held < count)
                faults[f"too many of the last {count} values of {name!r} are missing"] = stale
            else:
                faults[f"{name!r} has had no value for more than {longest_fill(count)} steps"] = stale
        causes = np.array(["", *faults], dtype=object)
        lagged[NO_FORECAST] = causes[np.select(list(faults.values()), range(1, len(causes)))]
        return pd.DataFrame(lagged, index=series.index[enough])

    def future(self, series: pd.DataFrame) -> np.ndarray:
        """Return the target `horizon` steps after each row of an ordered series, or NaN if unknown."""
        steps, is_open = self._steps(series)
        rows, ages = _newest(steps, np.flatnonzero(is_open), steps + self.horizon)
        return np.where(ages, np.nan, series[self.target].to_numpy()[rows])

    def _steps(self, series: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's time in steps, and whether that time is open (not in `closed`)."""
        is_open = np.ones(len(series), dtype=bool)
        if self.step is None or (dates := self.dates(series)) is None or series.empty:
            return np.arange(len(series)), is_open
        elapsed = np.diff(clock.seconds_of(dates)) / self.step
        moves = np.rint(elapsed).astype(np.int64)
        if not self.even:
            return np.append(0, np.maximum(moves, 1).cumsum()), is_open
        if self.closed:
            slots = clock.slots_of(dates, self.origin, self.step)
            closed = clock.closed_before(slots + 1, self.period, self.closed)
            is_open = closed == clock.closed_before(slots, self.period, self.closed)
            moves = np.maximum(moves - np.diff(closed), is_open[1:])
        # No lag may reach across a change in the length of the step.
        return np.append(0, np.where(clock.off_step(elapsed), _NEVER, moves).cumsum()), is_open


def _newest(steps: np.ndarray, known: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each step in `wanted`, return the newest row among `known` (or -1), and its age in steps."""
    rows = np.append(-1, known)[np.searchsorted(steps[known], wanted, side="right")]
    return rows, np.where(rows < 0, _NEVER, wanted - steps[rows])


def _duration_text(seconds: float) -> str:
    """Return a duration for a message, such as "15 minutes"."""
    units = {"month": 30.44 * clock.DAY, "day": clock.DAY, "hour": clock.HOUR, "minute": 60}
    unit = next((unit for unit, length in units.items() if seconds >= 0.95 * length), "second")
    count = f"{seconds / units.get(unit, 1):.2g}"
    return f"{count} {unit}" if count == "1" else f"{count} {unit}s"
