"""Finding columns and classes by the names that users type."""

import unicodedata
from collections.abc import Iterable, Sequence

from neuroevo.errors import InputError


def fold(name: object) -> str:
    """The form in which two spellings of one name are equal."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).split()).casefold().removesuffix(".")


def match_names(wanted: Iterable[str], names: Sequence[str]) -> dict[str, str]:
    """Each wanted name's exact match or, failing that, its only match up to letter case and spaces."""
    wanted = list(wanted)
    exact = set(names) & set(wanted)
    folded: dict[str, list[str]] = {}
    for name in names:
        if name not in exact:
            folded.setdefault(fold(name), []).append(name)
    found = {name: [name] if name in exact else folded.get(fold(name), []) for name in wanted}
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
    texts = [str(item)[:40] for item in items]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest
