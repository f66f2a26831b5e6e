"""How the page writes its numbers and names."""

from collections.abc import Callable
from unicodedata import east_asian_width

LOGGER = "neuroevo.runs.page"  # the name under which faults in drawing are logged
NOTHING = "\N{EN DASH}"
TIMES, MINUS = "\N{MULTIPLICATION SIGN}", "\N{MINUS SIGN}"
PREFIXES = ((1, ""), (1e-3, "m"), (1e-6, "\N{MICRO SIGN}"), (1e-9, "n"), (1e-12, "p"))


def count(value: float) -> str:
    return f"{value:,.0f}"


def counted(value: float, noun: str) -> str:
    return f"{value:,.0f} {noun}{'s' * (round(value) != 1)}"


def number(value: float | None, digits: int = 4) -> str:
    if value is None or value != value:
        return NOTHING
    plain = 10 ** (digits - 1) <= abs(value) < 1e12
    return (count(value) if plain else f"{value:.{digits}g}").replace("-", MINUS)


def percent(share: float | None, digits: int = 2) -> str:
    return NOTHING if share is None else f"{share:.{digits}%}"


def points(share: float | None) -> str:
    """A difference of two shares, in percentage points."""
    return NOTHING if share is None else f"{100 * share:+.2f}".replace("-", MINUS)


def times(ratio: float | None) -> str:
    return NOTHING if ratio is None else f"{ratio:,.{2 if ratio < 1.1 else 1}f}{TIMES}"


def against(ratio: float, better: str, worse: str) -> str:
    return f"{times(ratio)} {better}" if ratio >= 1 else f"{times(1 / ratio)} {worse}"


def metric(value: float, unit: str) -> str:
    size, prefix = next((pair for pair in PREFIXES if abs(value) >= pair[0]), PREFIXES[-1])
    return f"{number(value / size, 3)} {prefix}{unit}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def short(name: object, room: int) -> str:
    """To about the width of `room` small letters. Both ends stay, as names tend to differ at the end."""
    text = str(name)
    width = sum(2 if east_asian_width(letter) in "WF" else 1.45 if letter.isupper() else 1 for letter in text)
    if width <= room:
        return text
    length = int(room * len(text) / width)
    return f"{text[: (length - 1) // 2]}\N{HORIZONTAL ELLIPSIS}{text[-(length // 2) :]}"


FILTERS: dict[str, Callable[..., str]] = {
    function.__name__: function
    for function in (count, counted, number, percent, points, times, against, metric, duration, short)
}
