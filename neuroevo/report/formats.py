"""Writing numbers for the terminal and the page. The results are ASCII, which any terminal can show.

Each function here is also a filter in the page's templates.
"""

import re

NOTHING = "n/a"
PREFIXES = ((1, ""), (1e-3, "m"), (1e-6, "u"), (1e-9, "n"), (1e-12, "p"))


def count(value: float) -> str:
    """Write a whole number with separators, as in "12,345"."""
    return f"{value:,.0f}"


def counted(value: float, noun: str) -> str:
    """Write a count with its noun, as in "1 row" or "2,000 rows"."""
    return f"{value:,.0f} {noun}{'s' * (round(value) != 1)}"


def number(value: float | None, digits: int = 4) -> str:
    """Write about `digits` significant digits. None and NaN give "n/a"."""
    if value is None or value != value:
        return NOTHING
    return count(value) if 10 ** (digits - 1) <= abs(value) < 1e12 else f"{value:.{digits}g}"


def percent(share: float | None, digits: int = 2) -> str:
    """Write a share from 0 to 1 as a percentage with `digits` decimals. None gives "n/a"."""
    return NOTHING if share is None else f"{share:.{digits}%}"


def points(share: float) -> str:
    """Write a difference of two shares in percentage points, as in "+0.25"."""
    return f"{100 * share:+.2f}"


def times(ratio: float) -> str:
    """Write a ratio, as in "4.4x". A ratio below 1.1 gets two decimals."""
    return f"{ratio:,.{2 if ratio < 1.1 else 1}f}x"


def against(ratio: float, better: str, worse: str) -> str:
    """Write a ratio as a gain or a loss, as in "2.0x faster" for 2 and "2.0x slower" for 0.5."""
    return f"{times(ratio)} {better}" if ratio >= 1 else f"{times(1 / ratio)} {worse}"


def metric(value: float, unit: str) -> str:
    """Write three digits with an SI prefix, as in "12.3 ms"."""
    size, prefix = next((pair for pair in PREFIXES if abs(value) >= 0.9995 * pair[0]), PREFIXES[-1])
    return f"{number(value / size, 3)} {prefix}{unit}"


def duration(seconds: float) -> str:
    """Write a time in seconds, minutes or hours, whichever reads best."""
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def formula(text: str) -> str:
    """Round the constants in a formula to three digits, or to a whole number if they are larger."""
    constant = r"(?<![\w.])\d+\.\d+(e[-+]?\d+)?"
    return re.sub(constant, lambda found: number(float(found[0]), 3).replace(",", ""), text)
