"""When the rows of a series were observed, and how many steps lie between them."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from neuroevo.data.tables.columns import type_of

HOUR, DAY, WEEK = 3600, 86_400, 604_800
# The values that a column of numbers can have if it is the part of a date that its name says.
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
_SLACK = 0.25  # of a step: loggers jitter, months differ in length, and a day may have 23 hours
_MIN_PERIODS = 3
_OPEN_SHARE = 0.2  # a time of the week with a row in fewer weeks than this is not part of the series


def calendar_part(name: str, values: pd.Series) -> str | None:
    """The key in `CALENDAR`, if a column of numbers such as `year` or `order_month` tells the time."""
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
    """The columns of numbers, by their part, that together give each row a time of its own; or none."""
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
    """NaT where the parts make no date."""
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
    """Time as it passed. Local time repeats an hour when daylight saving ends, early on a Sunday."""
    seconds = (dates - pd.Timestamp(0).as_unit("s")).dt.total_seconds()
    possible = (dates.dt.day_of_week == 6) & dates.dt.hour.isin([1, 2, 3])
    possible &= dates.dt.month.isin([3, 4, 10, 11])
    newest_first = seconds.diff().median() < 0
    repeated = (possible & dates.duplicated(keep="last" if newest_first else "first")).to_numpy()
    changes = np.unique(seconds[repeated] // HOUR + 1) * HOUR
    return seconds + HOUR * (np.searchsorted(changes, seconds, side="right") + repeated)


def fit_steps(dates: pd.Series) -> dict[str, Any]:
    """The fields of `Lags` that describe the steps of these ordered dates."""
    elapsed = np.diff(seconds_of(dates))
    usual = np.quantile(elapsed, 0.5, method="lower")
    step = float(elapsed[np.abs(elapsed / usual - 1) <= _SLACK].mean())
    span = elapsed.sum()
    period = next((one for one in (WEEK, DAY) if span >= _MIN_PERIODS * one), 0)
    slots = round(period / step)
    if slots < 2 or abs(slots * step / period - 1) > 0.01:
        return {"step": step}
    step, origin = period / slots, dates.iloc[0].isoformat()
    rows = np.bincount(slots_of(dates, origin, step) % slots, minlength=slots)
    closed = rows < _OPEN_SHARE * np.quantile(rows[rows > 0], 0.9)
    edges = np.flatnonzero(np.diff(closed, prepend=False, append=False))
    return {"step": step, "origin": origin, "period": slots, "closed": edges.reshape(-1, 2).tolist()}


def off_step(steps: np.ndarray) -> np.ndarray:
    """Whether a distance between rows is neither one step nor a gap of several."""
    return (np.abs(steps - 1) > _SLACK) & (steps < 2 - _SLACK)


def slots_of(dates: pd.Series, origin: str, step: float) -> np.ndarray:
    return np.rint((dates - pd.Timestamp(origin)).dt.total_seconds().to_numpy() / step).astype(np.int64)


def closed_before(slots: np.ndarray, period: int, closed: Sequence[Sequence[int]]) -> np.ndarray:
    """How many closed slots, such as weekends and nights, lie between the origin and each slot."""
    flags = np.zeros(period + 1, dtype=np.int64)
    for start, end in closed:
        flags[start + 1 : end + 1] = 1
    return slots // period * flags.sum() + flags.cumsum()[slots % period]
