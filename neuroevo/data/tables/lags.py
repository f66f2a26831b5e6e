"""Turning a series into rows that hold only what was known at the time."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from neuroevo.core.errors import InputError
from neuroevo.data.tables import clock
from neuroevo.data.tables.columns import place, type_of

NO_FORECAST = "why no forecast"  # a column of lagged rows: the cause, or "" where a forecast can be made
_NEVER = 2**32  # more steps than any lag or horizon spans
_MAX_OFF_STEP, _MAX_GAPS = 0.02, 0.3  # shares of the distances between rows, in an even series


def lag_name(column: str, lag: int) -> str:
    return f"{column}[t-{lag}]" if lag else f"{column}[t]"


def longest_fill(count: int) -> int:
    """The steps for which a value may stand in for missing ones, in a column with `count` lags."""
    return max(3, count // 4)


@dataclass(frozen=True, kw_only=True)
class Lags:
    """Row t of the result serves to forecast the target `horizon` steps after t.

    The fields are a stored format: add, never change.
    """

    target: str
    counts: dict[str, int]  # how many of each column's values, from t backwards
    horizon: int
    time: str | None = None  # the date column that orders the rows
    time_parts: dict[str, str] = field(default_factory=dict)  # or columns of numbers, such as year and month
    step: float | None = None  # in seconds; None: each row is one step
    even: bool = True  # if not, each row is one step, and only a distance of several `step`s is a gap
    # Of every `period` steps from `origin`, the ranges in `closed` are skipped, as weekends may be.
    origin: str = ""
    period: int = 1
    closed: list[list[int]] = field(default_factory=list)
    required: list[str] = field(default_factory=list)  # a long gap in these columns prevents a forecast

    @property
    def history(self) -> int:
        """The steps that one forecast needs."""
        return max(self.counts.values())

    def dates(self, series: pd.DataFrame) -> pd.Series | None:
        if self.time is not None:
            return series[self.time]
        return clock.dates_from(series, self.time_parts) if self.time_parts else None

    def with_steps(self, series: pd.DataFrame) -> "Lags":
        """These lags, counted in the steps that an ordered series shows."""
        if (dates := self.dates(series)) is None:
            return self
        even, elapsed = replace(self, **clock.fit_steps(dates)), np.diff(clock.seconds_of(dates))
        moves = np.diff(even._steps(series)[0])
        if np.mean(moves >= _NEVER) <= _MAX_OFF_STEP and np.mean(moves > 1) <= _MAX_GAPS:
            return even
        return replace(self, step=float(np.quantile(elapsed, 0.99, method="lower")), even=False)

    def in_order(self, series: pd.DataFrame) -> pd.DataFrame:
        if (dates := self.dates(series)) is None:
            return series
        seconds = clock.seconds_of(dates)
        for wrong, fault in ((dates.isna(), "is missing"), (seconds.duplicated(), "occurs twice")):
            if wrong.any():
                raise InputError(
                    f"{place(dates, wrong.argmax())}: the date {fault}. A forecast needs one series with one "
                    "row for each time. Write a time of day as 14:30, in this column or in one of its own. "
                    "If the rows are evenly spaced and in order, you may add this column to task.ignore."
                )
        return series.iloc[np.argsort(seconds.to_numpy())]

    def apply(self, series: pd.DataFrame) -> pd.DataFrame:
        """One row, with its index label, for each row of an ordered series that has enough history."""
        steps, is_open = self._steps(series)
        started = steps[series[self.target].notna().cummax().to_numpy(dtype=bool)]
        if not len(started) or started[-1] - started[0] + 1 < self.history:
            raise InputError(
                f"A forecast needs {self.history} rows from the first value of {self.target!r} on, "
                f"but there are {len(started)}."
            )
        enough = steps >= started[0] + self.history - 1  # there is nothing to fill earlier gaps from
        now = steps[enough]
        lagged: dict[str, Any] = {}
        faults = {"the series had no rows at that time of the day or week in training": ~is_open[enough]}
        for name, count in self.counts.items():
            fills = type_of(series[name]) == "number"
            known = np.flatnonzero(is_open & (series[name].notna().to_numpy() | (not fills)))
            oldest, filled = np.zeros_like(now), np.zeros_like(now)
            for lag in range(count):
                rows, ages = _newest(steps, known, now - lag)
                rows = rows if fills else np.where(ages, -1, rows)
                lagged[lag_name(name, lag)] = series[name].array.take(rows, allow_fill=True)
                oldest, filled = np.maximum(oldest, ages), filled + (ages > 0)
            if name not in self.required:
                continue
            stale = oldest > longest_fill(count)
            if name == self.target:
                faults[f"{name!r} has no value at the time that the forecast is made from"] = (
                    _newest(steps, known, now)[1] > 0
                )
                stale |= (filled > 0) & (2 * filled >= count - 1)
                if self.step:
                    held = np.searchsorted(steps, now, "right") - np.searchsorted(steps, now - count, "right")
                    spacing = f"the rows are not {_spoken(self.step)} apart"
                    faults[f"the last {count} steps have a hole, or {spacing}"] = stale & (held < count)
                faults[f"too many of the last {count} values of {name!r} are missing"] = stale
            else:
                faults[f"{name!r} has had no value for more than {longest_fill(count)} steps"] = stale
        causes = np.array(["", *faults], dtype=object)
        lagged[NO_FORECAST] = causes[np.select(list(faults.values()), range(1, len(causes)))]
        return pd.DataFrame(lagged, index=series.index[enough])

    def future(self, series: pd.DataFrame) -> np.ndarray:
        """For each row of an ordered series, the target `horizon` steps later; NaN if it was not observed."""
        steps, is_open = self._steps(series)
        rows, ages = _newest(steps, np.flatnonzero(is_open), steps + self.horizon)
        return np.where(ages, np.nan, series[self.target].to_numpy()[rows])

    def _steps(self, series: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """Each row's time in steps, and whether that time is part of the series."""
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
        # No lag reaches across a change of the step's length.
        return np.append(0, np.where(clock.off_step(elapsed), _NEVER, moves).cumsum()), is_open


def _newest(steps: np.ndarray, known: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The newest of the rows `known` at each of the steps `wanted`, or -1, and its age in steps."""
    rows = np.append(-1, known)[np.searchsorted(steps[known], wanted, side="right")]
    return rows, np.where(rows < 0, _NEVER, wanted - steps[rows])


def _spoken(seconds: float) -> str:
    units = {"month": 30.44 * clock.DAY, "day": clock.DAY, "hour": clock.HOUR, "minute": 60}
    unit = next((unit for unit, length in units.items() if seconds >= 0.95 * length), "second")
    count = f"{seconds / units.get(unit, 1):.2g}"
    return f"{count} {unit}{'s' * (count != '1')}"
