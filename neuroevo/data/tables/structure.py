"""Finding the table among a file's rows: titles, the header, empty rows and columns, footers."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd

from neuroevo.data.tables.columns import missing_markers
from neuroevo.data.tables.dates import is_date
from neuroevo.data.tables.files import Row
from neuroevo.data.tables.names import fold, listing
from neuroevo.data.tables.numbers import is_number
from neuroevo.data.tables.options import ReadOptions
from neuroevo.errors import InputError

_SAMPLE_ROWS = 200
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Cells:
    """A table whose columns are named but not yet typed."""

    frame: pd.DataFrame  # indexed by line number
    header: bool
    separator: str | None = None  # None: not a text file
    notes: tuple[str, ...] = ()


def find_table(
    rows: list[Row], options: ReadOptions, known: Collection[str] = (), widths: Collection[int] = ()
) -> Cells:
    """`known` holds names that mark a row as the header; `widths`, column counts that need no trimming."""
    rows = [row for row in rows if row.line > (options.skip_rows or 0) and any(row.cells)]
    if not rows:
        raise InputError("The table is empty.")
    known = {fold(name) for name in known if not is_number(name)}
    start = _count_titles(rows, options, known) if options.skip_rows is None else 0
    end = len(rows) - _count_footers(rows[start:])
    notes = [
        f"Skipped {place} the table: line {listing(row.line for row in part)} ({_start_of(part[0])!r})."
        for place, part in (("above", rows[:start]), ("below", rows[end:]))
        if part
    ]
    rows = rows[start:end]

    header = _has_header(rows, options, known) if options.header is None else options.header
    titles = rows[0].cells if header else []
    body = [row for row in rows if row.cells != titles]  # joined files repeat their header
    if header and _gives_units(body, options):
        notes.append(f"Skipped line {body.pop(0).line}, which gives units.")
    if not body:
        raise InputError("The table has a header but no rows. If that line is data, set task.header=false.")
    grid = _to_grid(body, titles)
    used = (grid != "").any(axis=0)
    if header:
        titles = _fit_titles(titles, used)
        kept = np.flatnonzero(used | (np.array(titles) != ""))
        names = unique_names([titles[position] for position in kept])
    else:
        inside = np.flatnonzero(used)
        kept = np.arange(len(used)) if len(used) in widths else np.arange(inside[0], inside[-1] + 1)
        names = [str(position) for position in range(len(kept))]
        if len(kept) < len(used):
            notes.append("Skipped empty columns at the edges of the table. Positions do not count them.")
    lines = pd.Index([row.line for row in body], name="line")
    frame = pd.DataFrame(grid[:, kept], columns=names, index=lines, dtype=object)
    return Cells(frame=frame, header=header, notes=tuple(notes))


def unique_names(titles: list[str]) -> list[str]:
    """Empty and repeated names are completed as pandas does it, so that a user's own frame matches."""
    names: dict[str, None] = {}
    for position, title in enumerate(titles):
        name = stem = " ".join(title.split()) or f"Unnamed: {position}"
        repeats = 0
        while name in names:
            repeats += 1
            name = f"{stem}.{repeats}"
        names[name] = None
    return list(names)


def _filled(row: Row) -> list[str]:
    return [cell for cell in row.cells if cell]


def _start_of(row: Row) -> str:
    return _filled(row)[0][:40]


def _is_value(cell: str) -> bool:
    return is_number(cell) or is_date(cell)


def _usual(counts: list[int]) -> int:
    """The most frequent count; of equals, the largest."""
    return max(Counter(counts).items(), key=lambda item: (item[1], item[0]))[0]


def _count_titles(rows: list[Row], options: ReadOptions, known: set[str]) -> int:
    sample = rows[:_SAMPLE_ROWS]
    wide = [row for row in sample if len(_filled(row)) > 1 and not row.cells[0].startswith("#")]
    if len(wide) < len(sample) / 4:
        wide = sample
    width = _usual([len(row.cells) for row in wide])
    filled = _usual([len(_filled(row)) for row in wide])
    margin = min(row.cells.index(_filled(row)[0]) for row in wide)

    certain = 0
    for position, row in enumerate(sample[:-1]):
        cells = _filled(row)
        alone = len(cells) == 1 and filled > 1 and any(row.cells[: margin + 1]) and not is_number(cells[0])
        comment = cells[0].startswith("#") and (
            len(row.cells) != width or rows[position + 1].cells[0][:1] == "#"
        )
        if comment or (alone and not (is_date(cells[0]) and len(row.cells) == width)):
            certain += certain == position
        elif (
            len(cells) > filled / 2 and len(row.cells) >= width - 1 and not _set_apart(rows, position, filled)
        ):
            # Sparse rows such as "Exported:,2024-03-01" could be data, unless a header follows them.
            if (
                position > certain
                and options.header is not False
                and _names_columns(rows[position:], options, known)
            ):
                return position
            break
    return certain


def _set_apart(rows: list[Row], position: int, filled: int) -> bool:
    """Whether a row is a short one with an empty line after it."""
    return len(_filled(rows[position])) < filled and rows[position + 1].line > rows[position].line + 1


def _count_footers(rows: list[Row]) -> int:
    """Totals, and remarks in one cell. A lone word in the next line may be a row that was cut short."""
    if _usual([len(_filled(row)) for row in rows[:_SAMPLE_ROWS]]) == 1:
        return 0
    for count, row in enumerate(rows[:1:-1]):
        first, *others = _filled(row)
        before = rows[-count - 2]
        prose = ": " in first or (" " in first and len(row.cells) < len(rows[0].cells))
        remark = not others and not _is_value(first) and (prose or row.line > before.line + 1)
        total = _TOTAL.fullmatch(first) and sum(first in other.cells for other in rows) == 1
        if not (remark or total or (first.startswith("#") and len(row.cells) != len(rows[0].cells))):
            return count
    return max(len(rows) - 2, 0)


def _columns(rows: list[Row], options: ReadOptions) -> list[tuple[str, list[str]]]:
    """Each filled cell of the first row, with the filled cells under it."""
    markers = missing_markers(options.missing, "number")
    top, *body = (row.cells for row in rows[:_SAMPLE_ROWS])
    return [
        (cell, [row[place] for row in body if place < len(row) and row[place].casefold() not in markers])
        for place, cell in enumerate(top)
        if cell.casefold() not in markers
    ]


def _holds_values(cells: list[str]) -> bool:
    return sum(map(_is_value, cells[:20])) > len(cells[:20]) / 2


def _names_columns(rows: list[Row], options: ReadOptions, known: set[str]) -> bool:
    """Whether the first row has a known name, or words where most columns of numbers and dates begin."""
    columns = _columns(rows, options)
    if any(fold(cell) in known and cell not in below for cell, below in columns):
        return True
    words = [not _is_value(cell) for cell, below in columns if _holds_values(below)]
    return sum(words) > len(words) / 2


def _has_header(rows: list[Row], options: ReadOptions, known: set[str]) -> bool:
    if _names_columns(rows, options, known):
        return True
    top = _filled(rows[0])
    if len(top) > 2 and top == [str(position) for position in range(len(top))]:
        return True  # pandas writes these for a frame without names
    columns = _columns(rows, options)
    words = [(cell, below) for cell, below in columns if not _is_value(cell)]
    repeated = any(fold(cell) in map(fold, below) for cell, below in words)
    if len(words) == len(columns) and not repeated and len(rows) > 1:
        return True
    # Years or wavelengths as names look like a row of data, but for their even steps.
    steps = set(np.diff([int(cell) for cell in top if cell.isdecimal() and len(cell) > 2]))
    evenly_spaced = len(top) - len(words) > 2 and len(steps) == 1 and steps != {0}
    evenly_spaced &= all(cell.isdecimal() and len(cell) > 2 for cell in top if is_number(cell))
    # A word that its column never repeats, though the column repeats its other words, may be a name.
    strange = [len(below) >= 20 and len(set(below)) <= len(below) / 10 for _, below in words]
    if evenly_spaced or (not repeated and any(strange)) or any(_holds_values(below) for _, below in words):
        raise InputError(
            f"Line {rows[0].line} ({listing(top, 4)}) could be column names or data. "
            "Set task.header=true or false."
        )
    return False


def _gives_units(body: list[Row], options: ReadOptions) -> bool:
    """Whether the first row has words, such as "kg" or "-", above numbers and dates, and nothing else."""
    markers = missing_markers(options.missing, "category")
    if len(body) < 3 or any(cell and cell.casefold() in markers for cell in body[0].cells):
        return False
    columns = _columns(body, options)
    return len(body[0].cells) > 1 and all(
        not _is_value(cell) and _holds_values(below) for cell, below in columns
    )


def _to_grid(body: list[Row], titles: list[str]) -> np.ndarray:
    width = _usual([len(row.cells) for row in body] + [len(titles)] * bool(titles))
    if titles and len(body) == 1 and len(body[0].cells) < width and not titles[-1]:
        width = len(body[0].cells)
    for row in body:
        if len(row.cells) < width or any(row.cells[width:]):
            raise InputError(
                f"Line {row.line} has {len(row.cells)} cells where the table has {width}. Correct the line; "
                "or set task.separator, or task.skip_rows to the number of lines above the table."
            )
    return np.array(
        [row.cells if len(row.cells) == width else row.cells[:width] for row in body], dtype=object
    )


def _fit_titles(titles: list[str], used: np.ndarray) -> list[str]:
    """One title for each column of the body."""
    titles = [titles[0].removeprefix("# "), *titles[1:]]  # numpy writes its header as a comment
    if any(titles[len(used) :]) or used[len(titles) :].any():
        raise InputError(
            f"The header has {len(titles)} names but the rows have {len(used)} cells. "
            "Name every column, or set task.separator or task.skip_rows."
        )
    return (titles + [""] * len(used))[: len(used)]
