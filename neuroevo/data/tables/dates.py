"""Dates as people write them: 2024-03-01, 01.03.2024, 3/1/24 2:00 PM, 1 Mar 2024, 2024-03."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_NAME = rf"(?P<name>{'|'.join(_MONTHS)})(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\.?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_TIME = (
    r"(?:(?:,?\s+|T)(?P<hour>\d\d?):(?P<minute>\d\d)(?P<second>:\d\d(?:[.,]\d+)?)?"
    r"\s?(?P<half>[ap]m)?\s?(?:Z|UTC|GMT|(?P<zone>[+-]\d\d(?::?\d\d)?))?)?"
)
_FORMS = [
    re.compile(_WEEKDAY + form + _TIME, re.IGNORECASE)
    for form in (
        r"(?P<year>\d{4})(?P<mark>[-/.])(?P<month>\d\d?)(?P=mark)(?P<day>\d\d?)",
        r"(?P<year>\d{4})[-/](?P<month>0[1-9]|1[0-2])",
        r"(?P<first>\d\d?)(?P<mark>[-/])(?P<next>\d\d?)(?P=mark)" + _YEAR,
        r"(?P<first>\d\d?)(?P<mark>\.) ?(?P<next>\d\d?)\. ?" + _YEAR,
        r"(?P<month>0?[1-9]|1[0-2])[-/](?P<year>\d{4})",
        rf"{_DAY}[-/ ]?{_NAME}[-/, ]*{_YEAR}",
        rf"{_NAME}[- ]{_DAY}[-, ]+{_YEAR}",
        rf"{_NAME}[- ](?P<year>\d{{4}})",
        rf"(?P<year>\d{{4}})[- ]{_NAME}(?:[- ]{_DAY})?",
    )
]
_CENTURY_PIVOT = 69  # as in POSIX: 68 is 2068, and 69 is 1969


def _fields(text: str) -> dict[str, str]:
    for form in _FORMS:
        if match := form.fullmatch(text):
            return {key: value for key, value in match.groupdict().items() if value}
    return {}


def _iso(fields: dict[str, str], day_first: bool) -> str | None:
    if not fields:
        return None
    year = int(fields["year"])
    if len(fields["year"]) == 2:
        year += 2000 if year < _CENTURY_PIVOT else 1900
    if "first" in fields:
        day, month = int(fields["first"]), int(fields["next"])
        if not day_first and fields["mark"] != ".":  # no country writes month.day.year
            day, month = month, day
    else:
        day = int(fields.get("day", 1))
        month = _MONTHS.index(fields["name"].lower()) + 1 if "name" in fields else int(fields["month"])
    hour = int(fields.get("hour", 0))
    if "half" in fields:
        hour = hour % 12 + 12 * (fields["half"].lower() == "pm")
    time = f"{hour:02}:{fields.get('minute', '00')}{fields.get('second', ':00').replace(',', '.')}"
    return f"{year:04}-{month:02}-{day:02}T{time}{fields.get('zone', 'Z')}"


def is_date(text: str) -> bool:
    return bool(_fields(text))


def to_naive(dates: pd.Series) -> pd.Series:
    """One dtype for all dates. Those with a time zone become UTC."""
    if dates.dt.tz is not None:
        dates = dates.dt.tz_convert(None)
    return dates.astype("datetime64[us]")


def parse_dates(texts: Sequence[str]) -> dict[bool, np.ndarray]:
    """The dates with the day first (True) and with the month first; NaT where a text is no date.

    pandas' own parser would pick the order cell by cell, and complete partial dates from the clock.
    """
    fields = [_fields(text) for text in texts]

    def read(day_first: bool) -> np.ndarray:
        iso = pd.Series([_iso(one, day_first) for one in fields], dtype=object)
        return to_naive(pd.to_datetime(iso, format="ISO8601", errors="coerce", utc=True)).to_numpy()

    dates = read(True)
    return {True: dates, False: read(False) if any("first" in one for one in fields) else dates}
