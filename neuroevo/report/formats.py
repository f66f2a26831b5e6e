"""How numbers are written, on the terminal and on the page. All is ASCII, which any terminal shows."""

import re

NOTHING = "n/a"
PREFIXES = ((1, ""), (1e-3, "m"), (1e-6, "u"), (1e-9, "n"), (1e-12, "p"))


def count(value: float) -> str:
    return f"{value:,.0f}"


def counted(value: float, noun: str) -> str:
    return f"{value:,.0f} {noun}{'s' * (round(value) != 1)}"


def number(value: float | None, digits: int = 4) -> str:
    if value is None or value != value:
        return NOTHING
    return count(value) if 10 ** (digits - 1) <= abs(value) < 1e12 else f"{value:.{digits}g}"


def percent(share: float | None, digits: int = 2) -> str:
    return NOTHING if share is None else f"{share:.{digits}%}"


def points(share: float) -> str:
    """A difference of two shares, in percentage points."""
    return f"{100 * share:+.2f}"


def times(ratio: float) -> str:
    return f"{ratio:,.{2 if ratio < 1.1 else 1}f}x"


def against(ratio: float, better: str, worse: str) -> str:
    return f"{times(ratio)} {better}" if ratio >= 1 else f"{times(1 / ratio)} {worse}"


def metric(value: float, unit: str) -> str:
    size, prefix = next((pair for pair in PREFIXES if abs(value) >= 0.9995 * pair[0]), PREFIXES[-1])
    return f"{number(value / size, 3)} {prefix}{unit}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def formula(text: str) -> str:
    """With its constants cut to three digits, or to their whole part if that is longer."""
    constant = r"(?<![\w.])\d+\.\d+(e[-+]?\d+)?"
    return re.sub(constant, lambda found: number(float(found[0]), 3).replace(",", ""), text)
