"""Dates and times as people and loggers write them: 01.03.2024, 3/1/24 2:00 PM, 20240301_140000."""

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
_ZONES = {"wet": 0, "west": 1, "bst": 1, "cet": 1, "cest": 2, "eet": 2, "eest": 3, "jst": 9, "aest": 10}
_ZONES |= {"aedt": 11, "est": -5, "edt": -4, "cst": -6, "cdt": -5, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7}
# By the shape of a date: n is a number of one or two digits, Y one of four, and b a month's name.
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
    """Days since 1970, with the day first and with the month first. None if it has no date's shape."""
    date = re.sub(r"^([12][09]\d\d)([01]\d)([0-3]\d)$", r"\1-\2-\3", date)
    found = _PART.findall(date)
    parts = [number or month for number, month in found]
    shape = "".join("b" if month else "nY"[len(number) == 4] for number, month in found)
    tidy = not _PART.sub("", date).strip("-/., ") if "b" in shape else _NUMERIC.fullmatch(date)
    if shape not in _ORDERS or not tidy:
        return None
    order, days = _ORDERS[shape], [np.nan, np.nan]
    # No country writes month.day.year.
    for place, one in enumerate((order, order if "." in date else order.replace("dm", "md"))):
        with suppress(ValueError):
            days[place] = (datetime.strptime(" ".join(parts), "%" + " %".join(one)) - _EPOCH).days
    return days[0], days[1]


def _microseconds(time: dict[str, str | None]) -> int:
    """Since midnight, in UTC."""
    hour = int(time.get("hour") or 0)
    if half := time.get("half"):
        hour = hour % 12 + 12 * (half in "pP")
    east = 60 * _ZONES.get((time.get("zone") or "").lower(), 0)
    if sign := time.get("sign"):
        east = int(sign + "1") * (60 * int(time["east"] or 0) + int(time["east_minutes"] or 0))
    seconds = 60 * (60 * hour + int(time.get("minute") or 0) - east) + int(time.get("second") or 0)
    return seconds * 10**6 + int((time.get("fraction") or "").ljust(6, "0")[:6])


def _parse(text: str) -> tuple[float, float, int] | None:
    for form in _FORMS if len(text) < 80 else ():
        if match := form.fullmatch(text):
            fields = match.groupdict()
            if days := _days(f"{fields['date']} {fields.get('year', '')}".strip()):
                return *days, _microseconds(fields)
    return None


def is_date(text: str) -> bool:
    """Also true of 2024-02-30, so that it is reported; but 18.00.00 is a time."""
    return (parsed := _parse(text)) is not None and not (np.isnan(parsed[0]) and re.fullmatch(_TIME, text))


def parse_dates(texts: Sequence[str]) -> dict[bool, np.ndarray]:
    """The dates with the day first (True) and with the month first; NaT where a text is no date.

    pandas' own parser would pick the order cell by cell, and complete partial dates from the clock.
    """
    *days, times = np.array([_parse(text) or (np.nan, np.nan, 0) for text in texts]).reshape(-1, 3).T
    first, second = (one.astype("datetime64[D]") + times.astype("timedelta64[us]") for one in days)
    return {True: first, False: second}
