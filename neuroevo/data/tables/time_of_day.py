"""Finding a column of dates and the column with their times of day, which are then read as one."""

import re
from collections.abc import Collection

import pandas as pd

from neuroevo.data.tables.clock import calendar_part, holds_serial_dates, serial_dates
from neuroevo.data.tables.dates import is_date
from neuroevo.data.tables.numbers import is_number

_TIME_NAME = re.compile(r"(local.)?(time(.of.day)?|hour|(uhr)?zeit|heure|h?ora)(.?[(\[].*|.utc)?", re.I)
_COMPACT_DATE = re.compile(r"(19|20)\d{6}")
_SAMPLE_ROWS = 20
_DISTINCT_SHARE = 0.9


def find_clock(frame: pd.DataFrame, taken: Collection[str], is_series: bool) -> tuple[str, ...]:
    """Return the names of a date column and of its time column, or (). Columns in `taken` are passed over.

    Whatever its name, a column holds the times if the dates repeat and it makes their rows distinct. That is
    not true of a daily sunrise, or of the shift in which each of a day's many orders came.
    """
    names = list(frame.columns)
    sample = frame.head(_SAMPLE_ROWS).map(str)
    free = [name for name in names if name not in taken]
    dates = [name for name in free if _as_days(sample[name]).map(_is_day).mean() > 0.5]
    pairs = [(date, time) for date in dates for time in free if time not in dates]
    distances = {(date, time): abs(names.index(date) - names.index(time)) for date, time in pairs}
    found = [pair for pair in sorted(pairs, key=distances.__getitem__) if _joins(sample, *pair, is_series)]
    for date, time in found:
        is_named = _TIME_NAME.fullmatch(time) and not sample[time].map(is_number).any()
        if is_named and distances[date, time] == 1:
            return date, time
    for date, time in found:
        n_days = frame[date].nunique(dropna=False)
        if n_days < _DISTINCT_SHARE * len(frame) <= len(frame[[date, time]].drop_duplicates()):
            return date, time
    return ()


def _as_days(cells: pd.Series) -> pd.Series:
    """Return the cells as text, with a spreadsheet's day numbers written as dates."""
    texts = _as_texts(cells)
    numbers = pd.to_numeric(texts, errors="coerce").astype(float)
    if not holds_serial_dates(str(cells.name), numbers):
        return texts
    return serial_dates(numbers).dt.strftime("%Y-%m-%d").astype("string").fillna(texts)


def _as_texts(cells: pd.Series) -> pd.Series:
    return cells.astype("string").fillna("").str.strip()


def _is_day(text: str) -> bool:
    return is_date(text) or bool(_COMPACT_DATE.fullmatch(text.strip()))


def _joins(sample: pd.DataFrame, date: str, time: str, is_series: bool) -> bool:
    """Return whether the two columns make dates. Numbers must be named like hours; they may be ids."""
    if sample[time].map(is_number).any():
        hours = pd.to_numeric(sample[time], errors="coerce")
        is_hour = calendar_part(time, hours) == "hour" or (_TIME_NAME.fullmatch(time) and hours.max() <= 24)
        if not (is_series and is_hour):
            return False
    return join_clock(sample[[date, time]], date, time)[date].map(is_date).mean() > 0.5


def join_clock(frame: pd.DataFrame, date: str, time: str) -> pd.DataFrame:
    """Return the frame with the times of day written after the dates, and without their own column."""
    days = _as_days(frame[date])
    times = _as_texts(frame[time]).str.replace(r"^(\d\d?)\.0$", r"\1", regex=True)  # pandas writes 14 as 14.0
    joined = (days.str.removesuffix(" 00:00:00") + " " + times).where(days.str.contains(r"\d"), days)
    return frame.drop(columns=time).assign(**{date: joined.where(times.str.contains(r"\d"), "")})
