"""Finding when the rows of a series were observed, and how many steps lie between them.

A *slot* is one step of the calendar. A slot is *closed* if the series never has a row there, as on weekends.

Without a date column, the time comes from `year` with `month`, `day`, `hour` or `minute`, or from a `date`,
`time` or `timestamp` that holds Unix time or `20240301`. Without those, each row is one step. Missing or
repeated times are refused.

The step is the usual distance between rows, give or take a quarter. If the times are uneven, each row is one
step. Learning the closed slots takes three weeks of rows, or three days for nights alone. A holiday is a gap.
In local time, the hour that occurs twice in autumn is taken in the file's order, and the hour that spring
skips is a gap.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from neuroevo.data.tables.columns import type_of

HOUR = 3600  # in seconds
DAY = 24 * HOUR
WEEK = 7 * DAY
# The parts of a date that a column of numbers may hold, with the range of each.
CALENDAR = {
    "year": (1000, 2999),
    "quarter": (1, 4),
    "month": (1, 12),
    "week": (0, 53),
    "dayofyear": (0, 366),
    "day": (0, 31),
    "weekday": (0, 7),
    "hour": (0, 24),
    "minute": (0, 59),
    "time": (1e7, 1e19),  # 20240301, or Unix time
}
_SYNONYMS = {"yr": "year", "mnth": "month", "weekofyear": "week", "doy": "dayofyear", "dayofmonth": "day"}
_SYNONYMS |= {"dayofweek": "weekday", "hr": "hour", "date": "time", "timestamp": "time", "epoch": "time"}
_SERIAL_DAYS = (20_000, 80_000)  # a spreadsheet's numbers for the dates from 1954 to 2119
# The share by which a step may vary. Loggers are not exact, months differ, and a day may have 23 hours.
_SLACK = 0.25
_MIN_PERIODS = 3  # the weeks or days that a series must span to show when it is closed
_OPEN_SHARE = 0.2  # a time of the week is closed if it has a row in a smaller share of the weeks


def calendar_part(name: str, values: pd.Series) -> str | None:
    """Return the key in `CALENDAR` that a column of numbers such as `order_month` holds, or None."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)
    if type_of(values) != "number" or "per" in map(str.lower, words):
        return None
    for word in ("".join(words[-3:]).lower(), "".join(words[-1:]).lower()):
        part = _SYNONYMS.get(word, word)
        if part in CALENDAR and values.dropna().between(*CALENDAR[part]).all():
            return part
    return None


def holds_serial_dates(name: str, values: pd.Series) -> bool:
    """Return whether a column of numbers, named like `date` or `day`, holds a spreadsheet's day numbers."""
    if type_of(values) != "number" or not re.fullmatch(r"(.*[\W_])?date(.?time)?|day", name, re.IGNORECASE):
        return False
    return bool(values.count() and values.dropna().between(*_SERIAL_DAYS).all())


def serial_dates(days: pd.Series) -> pd.Series:
    """Return the dates that a spreadsheet means by these day numbers, or NaT."""
    days = days.where(days.between(*_SERIAL_DAYS))
    return pd.to_datetime(days, unit="D", origin="1899-12-30").dt.round("s")


def find_time_parts(frame: pd.DataFrame) -> dict[str, str]:
    """Find columns of numbers that together give each row its own time.

    Returns:
        The name of the column for each part, such as "year". It is empty if there are no such columns.
    """
    found = {calendar_part(str(name), frame[name]): str(name) for name in reversed(frame.columns)}
    if serial := [name for name in frame.columns if holds_serial_dates(name, frame[name])]:
        found["serial"] = serial[0]
    for wanted in (["time"], ["year", "month", "day", "hour", "minute"], ["serial"]):
        if parts := {part: found[part] for part in wanted if part in found and wanted[0] in found}:
            dates = dates_from(frame, parts)
            if dates.notna().all() and seconds_of(dates).is_unique:
                return parts
    return {}


def dates_from(frame: pd.DataFrame, parts: dict[str, str]) -> pd.Series:
    """Build the dates from the columns that `find_time_parts` chose. An invalid date is NaT."""
    if "serial" in parts:
        return serial_dates(frame[parts["serial"]])
    if "time" not in parts:
        fields = {"month": 1, "day": 1} | {part: frame[name].to_numpy() for part, name in parts.items()}
        dates = pd.to_datetime(pd.DataFrame(fields), errors="coerce").set_axis(frame.index)
        return dates.rename(parts["year"])
    numbers = frame[parts["time"]]
    if (size := numbers.median()) < 1e8:
        return pd.to_datetime(numbers.map("{:.0f}".format), format="%Y%m%d", errors="coerce")
    unit = ("s", "ms", "us", "ns")[np.searchsorted([1e11, 1e14, 1e17], size)]
    return pd.to_datetime(numbers, unit=unit, errors="coerce")


def seconds_of(dates: pd.Series) -> pd.Series:
    """Return the seconds since 1970, corrected for the hour that repeats when daylight saving time ends.

    In local time, that hour occurs twice, early on a Sunday.
    """
    seconds = (dates - pd.Timestamp(0).as_unit("s")).dt.total_seconds()
    may_repeat = (dates.dt.day_of_week == 6) & dates.dt.hour.isin([1, 2, 3])
    may_repeat &= dates.dt.month.isin([3, 4, 10, 11])
    newest_first = seconds.diff().median() < 0
    repeated = (may_repeat & dates.duplicated(keep="last" if newest_first else "first")).to_numpy()
    changes = np.unique(seconds[repeated] // HOUR + 1) * HOUR
    return seconds + HOUR * (np.searchsorted(changes, seconds, side="right") + repeated)


def fit_steps(dates: pd.Series) -> dict[str, Any]:
    """Find the step length and the closed slots of these ordered dates. Return them as fields of `Lags`."""
    elapsed = np.diff(seconds_of(dates))
    usual = np.quantile(elapsed, 0.5, method="lower")
    step = float(elapsed[np.abs(elapsed / usual - 1) <= _SLACK].mean())
    period = next((length for length in (WEEK, DAY) if elapsed.sum() >= _MIN_PERIODS * length), 0)
    slots = round(period / step)
    if slots < 2 or abs(slots * step / period - 1) > 0.01:
        return {"step": step}
    step = period / slots
    origin = dates.iloc[0].isoformat()
    n_rows = np.bincount(slots_of(dates, origin, step) % slots, minlength=slots)
    closed = n_rows < _OPEN_SHARE * np.quantile(n_rows[n_rows > 0], 0.9)
    edges = np.flatnonzero(np.diff(closed, prepend=False, append=False))
    return {"step": step, "origin": origin, "period": slots, "closed": edges.reshape(-1, 2).tolist()}


def off_step(steps: np.ndarray) -> np.ndarray:
    """Return whether each distance between rows, in steps, is neither one step nor a gap of several."""
    return (np.abs(steps - 1) > _SLACK) & (steps < 2 - _SLACK)


def slots_of(dates: pd.Series, origin: str, step: float) -> np.ndarray:
    """Return the slot of each date, counted from `origin` in steps of `step` seconds."""
    return np.rint((dates - pd.Timestamp(origin)).dt.total_seconds().to_numpy() / step).astype(np.int64)


def closed_before(slots: np.ndarray, period: int, closed: Sequence[Sequence[int]]) -> np.ndarray:
    """Return the number of closed slots between the origin and each slot. See `Lags` for the arguments."""
    flags = np.zeros(period + 1, dtype=np.int64)
    for start, end in closed:
        flags[start + 1 : end + 1] = 1
    return slots // period * flags.sum() + flags.cumsum()[slots % period]
