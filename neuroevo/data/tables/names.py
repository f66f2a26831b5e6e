"""Finding columns and classes by the names that users type."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Decimal

from neuroevo.core.errors import InputError


def fold(name: object) -> str:
    """Return the name without differences of letter case, spacing, Unicode form or a final period."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).split()).casefold().removesuffix(".")


def parsed_form(name: object) -> object:
    """Return a value that stays equal when pandas or a spreadsheet parses a name such as 007 or 14:00."""
    text = re.sub(r" 00:00:00$|(?<=^\d\d:\d\d):00$", "", fold(name))
    text = {"true": "1", "false": "0"}.get(text, text)
    return Decimal(text) if re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?", text) else text


def is_name(cell: str) -> bool:
    """Return whether the cell could name a column: it has a few words, and does not end like a sentence."""
    cell = cell.strip()
    is_short = len(cell) <= 40 and len(cell.split()) <= 3
    return is_short and bool(re.search(r"[^\W\d]", cell)) and cell[-1] not in ".!?。"


def unique_names(header: Iterable[object]) -> list[str]:
    """Complete empty and repeated column names as pandas does, so that a user's own frame has the same."""
    names: dict[str, None] = {}
    for position, cell in enumerate(header):
        title = " ".join(str(cell).split())
        name = title or f"Unnamed: {position}"
        n_repeats = 0
        while name in names:
            n_repeats += 1
            name = f"{title}.{n_repeats}"
        names[name] = None
    return list(names)


def match_names(wanted: Iterable[str], names: Sequence[str]) -> dict[str, str]:
    """Map each wanted name to the same name in `names`, or else to the only one with the same `parsed_form`.

    A wanted name with no match, or with several, is not in the result.
    """
    wanted = list(wanted)
    exact = set(names) & set(wanted)
    if exact.issuperset(wanted):
        return {name: name for name in wanted}
    by_form: dict[object, list[str]] = {}
    for name in names:
        if name not in exact:
            by_form.setdefault(parsed_form(name), []).append(name)
    found = {name: [name] if name in exact else by_form.get(parsed_form(name), []) for name in wanted}
    return {name: matches[0] for name, matches in found.items() if len(matches) == 1}


def find_column(column: str | int, names: Sequence[str], setting: str) -> str:
    """Return the column with this name or position. Positions start at 0, and -1 is the last.

    `setting` is the user's setting that gave `column`, for the error message.
    """
    text = str(column)
    by_name = match_names([text], names).get(text)
    position = int(text) if text.removeprefix("-").isdecimal() else None
    by_position = names[position] if position is not None and -len(names) <= position < len(names) else None
    if by_name is not None and by_position not in (None, by_name):
        raise InputError(
            f"{setting}={column} is the name of one column and the position of another, {by_position!r}. "
            f"Write {names.index(by_name) - len(names)} for the first, or the name of the second."
        )
    found = by_name if by_name is not None else by_position
    if found is None:
        raise InputError(
            f"{setting}={column} is not a column. Use a position from 0, or one of: {listing(names)}. "
            "If those are not the column names, set task.header, task.skip_rows or task.separator."
        )
    return found


def listing(items: Iterable[object], limit: int = 12) -> str:
    """Join the first `limit` items with commas for a message, and say how many more there are."""
    items = list(items)
    rest = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(str(item)[:40] for item in items[:limit]) + rest
