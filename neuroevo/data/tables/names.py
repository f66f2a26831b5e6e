"""Finding columns and classes by the names that users type."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Decimal

from neuroevo.core.errors import InputError


def fold(name: object) -> str:
    """The form in which two spellings of one name are equal."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).split()).casefold().removesuffix(".")


def meaning(name: object) -> object:
    """What is left of a name once pandas or a spreadsheet has parsed 007, true or 14:00."""
    text = re.sub(r" 00:00:00$|(?<=^\d\d:\d\d):00$", "", fold(name))
    text = {"true": "1", "false": "0"}.get(text, text)
    return Decimal(text) if re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?", text) else text


def match_names(wanted: Iterable[str], names: Sequence[str]) -> dict[str, str]:
    """Each wanted name's exact match or, failing that, the only one with its `meaning`."""
    wanted = list(wanted)
    exact = set(names) & set(wanted)
    if exact.issuperset(wanted):
        return {name: name for name in wanted}
    folded: dict[object, list[str]] = {}
    for name in names:
        if name not in exact:
            folded.setdefault(meaning(name), []).append(name)
    found = {name: [name] if name in exact else folded.get(meaning(name), []) for name in wanted}
    return {name: matches[0] for name, matches in found.items() if len(matches) == 1}


def find_column(column: str | int, names: Sequence[str], setting: str) -> str:
    """The column with this name, or at this position: from 0, with -1 the last."""
    text = str(column)
    named = match_names([text], names).get(text)
    position = int(text) if text.removeprefix("-").isdecimal() else None
    placed = names[position] if position is not None and -len(names) <= position < len(names) else None
    if named is not None and placed is not None and named != placed:
        raise InputError(
            f"{setting}={column} is the name of one column and the position of another, {placed!r}. "
            f"Write {names.index(named) - len(names)} for the first, or the name of the second."
        )
    found = named if named is not None else placed
    if found is None:
        raise InputError(
            f"{setting}={column} is not a column. Use a position from 0, or one of: {listing(names)}. "
            "If those are not the column names, set task.header, task.skip_rows or task.separator."
        )
    return found


def listing(items: Iterable[object], limit: int = 12) -> str:
    items = list(items)
    rest = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(str(item)[:40] for item in items[:limit]) + rest
