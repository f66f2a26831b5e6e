"""Parsing dates and times as people and loggers write them: 01.03.2024, 3/1/24 2:00 PM, 20240301_140000.

pandas' parser is not used. It chooses the order of day and month cell by cell, and it fills the missing parts
of a date from the current time.

Dates with a time zone become UTC. The common European, US, Japanese and east Australian zone names are known.
A column in one unknown zone keeps its local times, and one that mixes an unknown zone with another is
refused; write offsets such as `+05:30`. Two-digit years run from 1969 to 2068, and month names are English.
Spreadsheet serial numbers, Unix times and `20240301` are read as numbers.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache

import numpy as np

_TIME = (
    r"(?P<hour>[01]?\d|2[0-4])(?:(?P<mark>[:.h-]?)(?P<minute>[0-5]\d)"
    r"(?:(?:(?P=mark)|m)(?P<second>[0-5]\d|60)(?:[.,:](?P<fraction>\d+))?s?)?)?"
    r" ?(?:(?P<half>[ap])\.?m\.?)? ?(?P<zone>z|[a-z]{2,3}t|utc)?"
    r" ?(?:(?P<sign>[+-])(?P<east>\d\d?):?(?P<east_minutes>\d\d)?(?: \(.*\)| [a-z]{3,4})?)?"
)
_WEEKDAY = r"\[?(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_FORMS = [
    re.compile(_WEEKDAY + form + r"\]?", re.IGNORECASE)
    for form in (
        r"(?P<date>(?=.*\D)[^:]{1,22})",
        rf"(?P<date>\d+[-/.:]\w+[-/.:]\d+|.+?)(?:,? +(?:at |- )?|t|[_:-](?=\d\d[:.-]|\d{{6}})){_TIME}",
        rf"(?P<date>[a-z]{{3}} +\d\d?) {_TIME} (?P<year>\d{{4}})",  # C's ctime
        rf"(?=\d\d?:){_TIME},? (?P<date>.+)",
    )
]
# The offset of each known time zone from UTC, in hours.
_ZONES = {"wet": 0, "west": 1, "bst": 1, "cet": 1, "cest": 2, "eet": 2, "eest": 3, "jst": 9, "aest": 10}
_ZONES |= {"aedt": 11, "est": -5, "edt": -4, "cst": -6, "cdt": -5, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7}
_ZONES |= {"z": 0, "utc": 0, "gmt": 0}
# From the shape of a date to its `strptime` codes. In a shape, n is a number of one or two digits, Y is a
# number of four digits, and b is the name of a month.
_ORDERS = {"Ynn": "Ymd", "Yn": "Ym", "nY": "mY", "nbY": "dbY", "nbn": "dby", "bnY": "bdY", "bnn": "bdy"}
_ORDERS |= {"bY": "bY", "Yb": "Yb", "Ybn": "Ybd", "nnY": "dmY", "nnn": "dmy"}
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
_PART = re.compile(rf"(?<!\d)(\d{{4}}|\d\d?)(?!\d)(?:st|nd|rd|th)?|{_MONTH}", re.IGNORECASE)
# Codes such as 4-4-2, 1.2.3 and 2019-20 must stay text.
_NUMERIC = re.compile(
    r"\d{4}([-/.:])\d\d?\1\d\d?|\d\d?([-/.]) ?\d\d?\2 ?\d\d(\d\d)?|"
    r"\d{4}[-/](0[1-9]|1[0-2])|(0?[1-9]|1[0-2])[-/]\d{4}"
)
_EPOCH = datetime(1970, 1, 1)


@lru_cache(maxsize=4096)
def _days(date: str) -> tuple[float, float] | None:
    """Return the days since 1970, read with the day first and with the month first.

    A reading that is not a valid date is NaN. The result is None if the text does not look like a date.
    """
    date = re.sub(r"^([12][09]\d\d)([01]\d)([0-3]\d)$", r"\1-\2-\3", date)
    found = _PART.findall(date)
    parts = [number or month for number, month in found]
    shape = "".join("b" if month else "nY"[len(number) == 4] for number, month in found)
    is_tidy = not _PART.sub("", date).strip("-/., ") if "b" in shape else _NUMERIC.fullmatch(date)
    if shape not in _ORDERS or not is_tidy:
        return None
    day_first = _ORDERS[shape]
    month_first = day_first if "." in date else day_first.replace("dm", "md")  # nobody writes month.day.year
    days = [np.nan, np.nan]
    for position, codes in enumerate((day_first, month_first)):
        with suppress(ValueError):
            days[position] = (datetime.strptime(" ".join(parts), "%" + " %".join(codes)) - _EPOCH).days
    return days[0], days[1]


def _microseconds(time: dict[str, str | None]) -> int:
    """Return the microseconds since midnight in UTC. A time in an unknown zone is not shifted."""
    hour = int(time.get("hour") or 0)
    if half := time.get("half"):
        hour = hour % 12 + 12 * (half in "pP")
    east = 60 * _ZONES.get((time.get("zone") or "").lower(), 0)
    if sign := time.get("sign"):
        east = int(sign + "1") * (60 * int(time["east"] or 0) + int(time["east_minutes"] or 0))
    seconds = 60 * (60 * hour + int(time.get("minute") or 0) - east) + int(time.get("second") or 0)
    return seconds * 10**6 + int((time.get("fraction") or "").ljust(6, "0")[:6])


def _zone(time: dict[str, str | None]) -> str:
    """Return the time zone as an offset such as "+5:30", or else as its name. It is "" if there is none."""
    if sign := time.get("sign"):
        return f"{sign}{time['east']}:{time['east_minutes'] or '00'}"
    return (time.get("zone") or "").upper()


def is_unknown_zone(zone: str) -> bool:
    """Return whether a time zone from `parse_dates` is a name whose offset from UTC is not known."""
    return zone.isalpha() and zone.lower() not in _ZONES


def _parse(text: str) -> tuple[float, float, int, str] | None:
    """Return the two results of `_days`, the time in microseconds and the zone, or None if it is no date."""
    for form in _FORMS if len(text) < 80 else ():
        if match := form.fullmatch(text):
            fields = match.groupdict()
            if days := _days(f"{fields['date']} {fields.get('year', '')}".strip()):
                return *days, _microseconds(fields), _zone(fields)
    return None


def is_date(text: str) -> bool:
    """Return whether the text looks like a date. 2024-02-30 does, so it is reported. 18.00.00 is a time."""
    return (parsed := _parse(text)) is not None and not (np.isnan(parsed[0]) and re.fullmatch(_TIME, text))


def parse_dates(texts: Sequence[str]) -> tuple[dict[bool, np.ndarray], list[str]]:
    """Parse the texts as dates in UTC.

    Returns:
        The dates `[len(texts)]` with the day first (key True) and with the month first (key False), with NaT
        for a text that is no date. Also the time zone of each text, or "" if it has none.
    """
    parsed = [_parse(text) or (np.nan, np.nan, 0, "") for text in texts]
    numbers = np.array([fields[:3] for fields in parsed]).reshape(-1, 3)
    dates = numbers[:, :2].astype("datetime64[D]") + numbers[:, 2:].astype("timedelta64[us]")
    return {True: dates[:, 0], False: dates[:, 1]}, [fields[3] for fields in parsed]
