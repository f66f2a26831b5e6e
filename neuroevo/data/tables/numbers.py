"""Parsing numbers as people write them: 1.5, 1,5, 1 234,5, $1,234.50, (12), 15%."""

import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal

import numpy as np


def _pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    # Groups of two allow the Indian 12,34,567. The last group always has three digits.
    grouped = rf"[1-9]\d{{0,2}}(?:(?:[{thousands} ']\d{{3}})+|(?:,\d\d)+,\d{{3}})"
    return re.compile(
        rf"[+-]?(?:(?:{grouped}|\d+)(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:e[+-]?\d+)?|[+-]?inf(?:inity)?",
        re.IGNORECASE | re.ASCII,
    )


_PATTERNS = {"point": _pattern(".", ","), "comma": _pattern(",", ".")}
_TO_PYTHON = {"point": str.maketrans("", "", ", '"), "comma": str.maketrans(",", ".", ". '")}
_TYPOGRAPHY = str.maketrans("\u2212\u2013\u00a0\u202f\u2009\u2019", "--   '")
_CURRENCY = re.compile(r"^([+(-]?)[$€£¥₹] ?| ?[$€£¥₹](?=\)?$)")
_NOT_PLAIN = re.compile(r"[^0-9.eE+-]")


def parse_number(text: str, decimal: str) -> float:
    """Return the value of the text with the decimal mark "point" or "comma", or NaN if it is no number."""
    text = _CURRENCY.sub(r"\1", text.translate(_TYPOGRAPHY))
    if text.startswith("(") and text.endswith(")"):
        text = "-" + text[1:-1]
    elif text.endswith("-"):
        text = "-" + text[:-1]
    divisor = 1
    if text.endswith("%"):
        text = text[:-1].rstrip()
        divisor = 100
    if not _PATTERNS[decimal].fullmatch(text):
        return np.nan
    return float(text.translate(_TO_PYTHON[decimal])) / divisor


def cell_text(value: object, decimal: str | None) -> str:
    """Return a cell of any type as text. 1.234 becomes 1.2340, so that it cannot be read as thousands."""
    if type(value) is str:
        return value.strip()
    text = "" if value is None else str(value).strip()
    if not isinstance(value, float | np.floating | Decimal):
        return text
    if "." in text and _PATTERNS["comma"].fullmatch(text):
        text += "0"
    return text.replace(".", ",") if decimal == "comma" else text


def is_number(text: str) -> bool:
    """Return whether the text is a number with either decimal mark."""
    if _PATTERNS["point"].fullmatch(text):
        return True
    return any(not np.isnan(parse_number(text, decimal)) for decimal in _PATTERNS)


def parse_numbers(texts: Sequence[str]) -> dict[str, np.ndarray]:
    """Return the values `[len(texts)]` for each decimal mark, "point" and "comma". Other texts give NaN."""
    joined = "".join(texts)
    if not _NOT_PLAIN.search(joined):
        # Nearly every column is this plain, and a regular expression for each cell would take much longer.
        with suppress(ValueError):
            values = np.array([float(text) for text in texts])
            if "." not in joined:
                return {"point": values, "comma": values}
            if any("." in text and not _PATTERNS["comma"].fullmatch(text) for text in texts):
                return {"point": values, "comma": np.full(len(texts), np.nan)}
    return {decimal: np.array([parse_number(text, decimal) for text in texts]) for decimal in _PATTERNS}
