"""From a table's rows of cells to records: finding the header below any titles."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from neuroevo.core.errors import InputError
from neuroevo.data.tables.names import fold

SAMPLE_ROWS, TITLE_ROWS = 200, 20  # from which the layout is told, and among which the header may stand

Record = dict[str, Any]  # a row's cells by column name
NumberedRow = tuple[int, list[str]]  # a line number and its cells


def usual_width(rows: Iterable[Sequence[str]]) -> int:
    """Return the most frequent number of cells; of equals, the largest."""
    counts = Counter(map(len, rows))
    return max(counts, key=lambda width: (counts[width], width), default=0)


def is_name(cell: str) -> bool:
    """Return whether the cell could name a column: a few words that do not end like a sentence."""
    cell = cell.strip()
    return (
        len(cell) <= 40
        and len(cell.split()) <= 3
        and bool(re.search(r"[^\W\d]", cell))
        and cell[-1] not in ".!?。"
    )


def named_records(
    path: Path, rows: Iterator[NumberedRow], header: bool | None, names: Collection[str]
) -> Iterator[Record]:
    """Yield the rows below the header, as records. Without a header the columns are "0", "1" and so on."""
    rows = (row for row in rows if len(row[1]) > 1 or "".join(row[1]).strip())
    head = list(islice(rows, SAMPLE_ROWS))
    if not any("".join(cells).strip() for _, cells in head):
        return
    place = _header_place(path, head, header, names)
    if place is None:
        titles, width = [], usual_width(cells for _, cells in head)
    else:
        titles, head = head[place][1], head[place + 1 :]
        width = max(number for number, title in enumerate(titles, 1) if title.strip())
    columns = _column_names(titles, max(width, len(titles)))
    remark = None  # a line of one cell, which is a footer unless more records follow
    for line, cells in chain(head, rows):
        if len(cells) == 1 < width:
            remark = remark or line
            yield {}
        elif remark or len(cells) < width or "".join(cells[len(columns) :]).strip():
            raise InputError(
                f"Line {remark or line:,} of {path.name} has {1 if remark else len(cells)} cell(s) where the "
                f"table has {width}. Put quotes around texts that hold the separator or a line break, or set "
                "task.separator or task.skip_rows."
            )
        elif cells != titles:  # joined files repeat their header
            yield dict(zip(columns, cells, strict=False))


def _header_place(
    path: Path, head: Sequence[NumberedRow], header: bool | None, names: Collection[str]
) -> int | None:
    """Where the header is among the first rows, below any titles. None if there is none."""
    if header is False:
        return None
    filled = [[cell for cell in cells if cell.strip()] for _, cells in head]
    usual = usual_width(filter(None, filled))
    for place, cells in enumerate(filled[:TITLE_ROWS]):
        is_wide = len(cells) >= min(usual, 2)
        if is_wide and any(fold(cell) in names for cell in cells) and all(map(is_name, cells)):
            return place
    place = next(place for place, cells in enumerate(filled) if len(cells) >= max(usual - 1, min(usual, 2)))
    cells, below = filled[place], filled[place + 1 :]
    if header or cells == list(map(str, range(len(cells)))):  # pandas numbers the columns that lack names
        return place
    repeated = {fold(cell) for row in below for cell in row}
    if not all(is_name(cell) and fold(cell) not in repeated for cell in cells):
        return None
    if len(cells) == 1 and (
        " " in cells[0].strip() or sum(is_name(row[0]) for row in below if row) > len(below) / 4
    ):
        raise InputError(
            f"Line {head[place][0]} of {path.name} ({cells[0]}) could be a column's name or a text. "
            "Set task.header=true or false, and task.skip_rows to the number of any lines above the table."
        )
    return place


def _column_names(titles: Sequence[str], width: int) -> list[str]:
    """A column whose name is empty or repeated is named by its position."""
    names: list[str] = []
    for place in range(width):
        title = titles[place].strip() if place < len(titles) else ""
        names.append(title if title and title not in names else str(place))
    return names
