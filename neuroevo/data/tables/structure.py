"""Finding the table among a file's rows: titles, the header, a row of units, and footers."""

import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, pairwise
from statistics import mode

import numpy as np
import pandas as pd

from neuroevo.core.errors import InputError
from neuroevo.data.tables import files
from neuroevo.data.tables.columns import VALUE_MARKERS
from neuroevo.data.tables.dates import is_date
from neuroevo.data.tables.files import SAMPLE_ROWS, Row
from neuroevo.data.tables.names import fold, listing
from neuroevo.data.tables.numbers import is_number, parse_numbers
from neuroevo.data.tables.options import ReadOptions

_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)


class Notes(dict[str, list[int]]):
    """What the reader decided or skipped, with the lines concerned."""

    def add(self, note: str, *lines: int) -> None:
        self.setdefault(note, []).extend(lines)

    def texts(self) -> list[str]:
        return [f"{note}: line {listing(sorted(lines))}." if lines else note for note, lines in self.items()]


class TableLayout:
    """Where the table lies, as told from its first rows. `known` holds names that mark the header."""

    def __init__(self, rows: Iterator[Row], options: ReadOptions, known: Collection[str]) -> None:
        self._known = {fold(name) for name in known if not is_number(name)}
        self._markers = VALUE_MARKERS | {fold(marker) for marker in options.missing or ()}
        head: list[Row] = []
        sample: list[Row] = []
        while len(sample) < SAMPLE_ROWS and (row := next(rows, None)):
            if row.line > (options.skip_rows or 0):
                head.append(row := _stripped(row))
                sample += [row] * any(row.cells)
        if not sample:
            raise InputError("The table is empty.")
        self._rows = chain(head, rows)
        sample = sample[self._count_titles(sample, options.header) if options.skip_rows is None else 0 :]
        self._first, wide = sample[0], _wide(sample)
        self._width, self._filled = _usual(row.cells for row in wide), _usual(map(_filled, wide))
        body = [row for row in sample[1:] if len(row.cells) == self._width or len(_filled(row)) > 1]
        self.header = self._has_header([self._first, *body]) if options.header is None else options.header
        self._titles, self._body = (self._first.cells, body) if self.header else ([], [self._first, *body])

    def frames(self, notes: Notes, keep_empty: bool) -> Iterator[tuple[pd.DataFrame, np.ndarray]]:
        """The cells in chunks, indexed by line, and each row's number from 0.

        As in pandas, each line below the header but a blank one has a number, even if it is skipped.
        """
        titles, width, start = self._titles, self._width, self._first.line + self.header
        units = self._body[0].line if self.header and self._gives_units() else None
        rows: list[Row] = []
        numbers, blank, number, size, whole = [], [], -1, 0, True
        for row in self._rows:
            line, cells = row
            length = len("".join(cells).strip())
            if line < start:
                number += not self.header and len(cells) == width
                if length and row is not self._first:
                    notes.add("Skipped above the table", line)
                continue
            number += length > 0 or len(cells) > 1 or width == 1
            if not length and len(cells) < min(width, 2):
                blank.append(line)
            elif not length and not keep_empty:
                notes.add("Skipped as empty", line)
            elif line == units or (
                titles and cells[0].strip() == titles[0] and _stripped(row).cells == titles
            ):
                notes.add("Skipped a row of units" if line == units else "Skipped a repeated header", line)
            else:
                rows.append(row if length else Row(line, [""] * width))
                numbers.append(number)
                # The last rows wait, as they may turn out to be footers.
                if (size := size + length + width) > files.CHUNK_SIZE and length and len(rows) > SAMPLE_ROWS:
                    yield self._frame(rows[:-SAMPLE_ROWS]), np.array(numbers[:-SAMPLE_ROWS])
                    rows, numbers, size, whole = rows[-SAMPLE_ROWS:], numbers[-SAMPLE_ROWS:], 0, False
        if not rows:
            raise InputError(
                "The table has a header but no rows. If that line is data, set task.header=false."
            )
        while len(rows) > 1 and self._is_footer(rows, whole):
            notes.add("Skipped below the table", rows.pop().line)
        if blank := [line for line in blank if line < rows[-1].line]:
            notes.add("Skipped as empty", *blank)
        yield self._frame(rows), np.array(numbers[: len(rows)])

    def _frame(self, rows: list[Row]) -> pd.DataFrame:
        titles, width = self._titles, self._width
        for line, cells in rows:
            if len(cells) != width:
                if any(cells[width:]) or (len(cells) < width and titles[len(cells) :] != [""]):
                    raise InputError(
                        f"Line {line} has {len(cells)} cells where the table has {width}. Correct the line; "
                        "or set task.separator, or task.skip_rows to the number of lines above the table."
                    )
                cells[:] = [*cells, ""][:width]
        grid = np.array([row.cells for row in rows], dtype=object)
        if titles and (any(titles[width:]) or grid[:, len(titles) :].astype(bool).any()):
            raise InputError(
                f"The header has {len(titles)} names but the rows have {width} cells. "
                "Name every column, or set task.separator or task.skip_rows."
            )
        names = (titles + [""] * width)[:width]
        names[0] = names[0].removeprefix("# ")  # numpy writes its header as a comment
        return pd.DataFrame(grid, pd.Index([row.line for row in rows], name="line"), names, dtype=object)

    def _count_titles(self, rows: list[Row], header: bool | None) -> int:
        wide = _wide(rows)
        width, filled = _usual(row.cells for row in wide), _usual(map(_filled, wide))
        margin = min(row.cells.index(_filled(row)[0]) for row in wide)
        certain = 0
        for position, (row, below) in enumerate(pairwise(rows)):
            cells, fits = _filled(row), len(row.cells) == width
            alone = len(cells) == 1 < filled and any(row.cells[: margin + 1]) and not is_number(cells[0])
            comment = cells[0].startswith("#") and (not fits or below.cells[0].startswith("#"))
            set_apart = len(cells) < filled and below.line > row.line + 1
            if comment or (alone and not (fits and is_date(cells[0]))):
                certain += certain == position
            elif len(cells) > filled / 2 and len(row.cells) >= width - 1 and not set_apart:
                # Sparse rows such as "Exported:,2024-03-01" could be data, unless a header follows them.
                named = position > certain and header is not False and self._names_columns(rows[position:])
                return position if named else certain
        return certain

    def _is_footer(self, rows: list[Row], whole: bool) -> bool:
        """A total, or a remark in one cell. A lone word in the next line may be a row that was cut short."""
        before, row = rows[-2], _stripped(rows[-1])
        first, *others = _filled(row) or [""]
        if not first or self._filled == 1:
            return not first
        short, apart = len(row.cells) != self._width, row.line > before.line + 1 or not any(before.cells)
        if _TOTAL.fullmatch(first):
            return short or self._is_total([row, *map(_stripped, rows[:-1])], whole)
        remark = not others and not _is_value(first) and (": " in first or (" " in first and short) or apart)
        return remark or (first.startswith("#") and short)

    def _is_total(self, rows: list[Row], whole: bool) -> bool:
        """The first may be a firm's, unless its name stands among numbers or dates, or the rest add up to it.

        Unless they are the `whole` table, they need only stay below it.
        """
        (_, labels), *columns = self._columns(rows) or [("", [])]
        adds_up, stands_out = [], []
        for cell, cells in (column for column in columns if is_number(column[0])):
            values = np.array(list(parse_numbers([cell, *cells]).values()))  # a row for each decimal mark
            stated, others = abs(values[:, 0]), np.nan_to_num(values[:, 1:])
            added, largest = abs(others.sum(axis=1)), abs(others).max(axis=1, initial=0)
            fits = np.isclose(stated, added, rtol=1e-3) if whole else stated > np.maximum(added, 2 * largest)
            adds_up.append(any(fits))
            stands_out.append(any(fits & (stated > largest)))  # signed values may add up by chance
        return _holds_values(labels) or all(adds_up) or any(stands_out)

    def _columns(self, rows: list[Row]) -> list[tuple[str, list[str]]]:
        """Each cell of the first row that is not missing, with those under it."""
        top, *body = (row.cells for row in rows)
        return [
            (cell, [row[at] for row in body if at < len(row) and row[at].casefold() not in self._markers])
            for at, cell in enumerate(top)
            if cell.casefold() not in self._markers
        ]

    def _names_columns(self, rows: list[Row]) -> bool:
        """Whether the first row has a known name, or words where most columns of numbers and dates begin."""
        columns = self._columns(rows)
        if any(fold(cell) in self._known and cell not in below for cell, below in columns):
            return True
        words = [not _is_value(cell) for cell, below in columns if _holds_values(below)]
        return sum(words) > len(words) / 2

    def _has_header(self, rows: list[Row]) -> bool:
        top = _filled(rows[0])
        # pandas writes the positions for a frame without names.
        if self._names_columns(rows) or (len(top) > 2 and top == list(map(str, range(len(top))))):
            return True
        columns = self._columns(rows)
        words = [(cell, below) for cell, below in columns if not _is_value(cell)]
        repeated = any(fold(cell) in map(fold, below) for cell, below in words)
        if len(words) == len(columns) > 0 and not repeated and len(rows) > 1:
            return True
        # Years or wavelengths as names look like a row of data, but for their even steps.
        numbers = [int(cell) if cell.isdecimal() and len(cell) > 2 else 0 for cell in top if is_number(cell)]
        evenly_spaced = len(set(numbers)) > 2 and all(numbers) and len(set(np.diff(numbers))) == 1
        # A word that its column never repeats, though the column repeats its other words, may be a name.
        strange = not repeated and any(len(below) >= max(20, 10 * len(set(below))) for _, below in words)
        if evenly_spaced or strange or any(_holds_values(below) for _, below in words):
            raise InputError(
                f"Line {rows[0].line} ({listing(top, 4)}) could be column names or data. "
                "Set task.header=true or false."
            )
        return False

    def _gives_units(self) -> bool:
        """Whether the first row has words, such as "kg" or "-", above numbers and dates, and nothing else."""
        if len(self._body) < 3 or self._width == 1:
            return False
        units = [not _is_value(cell) and _holds_values(below) for cell, below in self._columns(self._body)]
        return all(units) and (any(units) or set(_filled(self._body[0])) == {"-"})


def _stripped(row: Row) -> Row:
    return Row(row.line, [cell.strip() for cell in row.cells])


def _filled(row: Row) -> list[str]:
    return [cell for cell in row.cells if cell]


def _wide(rows: list[Row]) -> list[Row]:
    """Those that cannot be titles or remarks, unless the table has only one column."""
    wide = [row for row in rows if len(_filled(row)) > 1 and not row.cells[0].startswith("#")]
    return rows if len(wide) < len(rows) / 4 else wide


def _usual(rows: Iterable[list[str]]) -> int:
    """The most frequent length; of equals, the largest."""
    return mode(sorted(map(len, rows), reverse=True))


def _is_value(cell: str) -> bool:
    return is_number(cell) or is_date(cell)


def _holds_values(cells: list[str]) -> bool:
    return sum(map(_is_value, cells[:20])) > len(cells[:20]) / 2
