"""Finding the table among the rows of a file: its titles, its header, a row of units, and its footers."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, pairwise

import numpy as np

from neuroevo.core.errors import InputError
from neuroevo.data.tables.dates import is_date
from neuroevo.data.tables.delimited import usual_width
from neuroevo.data.tables.files import SAMPLE_ROWS, Row
from neuroevo.data.tables.names import fold, is_name, listing
from neuroevo.data.tables.numbers import is_number, parse_numbers
from neuroevo.data.tables.options import VALUE_MARKERS, ReadOptions

FOOTER_NOTE = "Skipped below the table"
_TITLE_ROWS = 20  # a header of texts is looked for among this many rows
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)


class Notes(dict[str, list[int]]):
    """Messages about what the reader decided or skipped, each with the lines that it is about."""

    def add(self, note: str, *lines: int) -> None:
        """Record a message, or add lines to a message that is already recorded."""
        self.setdefault(note, []).extend(lines)

    def texts(self) -> list[str]:
        """Return the messages as sentences for the user."""
        return [f"{note}: line {listing(sorted(lines))}." if lines else note for note, lines in self.items()]


class TableLayout:
    """The position and the width of a table, detected from the first rows of its file.

    Args:
        rows: all rows of the file. They are consumed once, here and in `chunks`.
        known: column names that the caller expects. A row that holds one is the header.
        free_text: whether the cells are texts for a model. A text may look like a title, a unit or a total,
            so fewer rows are skipped, and cells keep their spaces.

    Attributes:
        header: whether the table has a header.
        names: the cells of the header, one for each column. A column without a name has "".
    """

    def __init__(
        self, rows: Iterator[Row], options: ReadOptions, known: Collection[str], free_text: bool = False
    ) -> None:
        self._known = {fold(name) for name in known if not is_number(name)}
        self._markers = VALUE_MARKERS | {fold(marker) for marker in options.missing or ()}
        self._free_text = free_text
        head: list[Row] = []
        sample: list[Row] = []  # the first rows that are not empty
        while len(sample) < SAMPLE_ROWS and (row := next(rows, None)):
            if row.line > (options.skip_rows or 0):
                head.append(row if free_text else _stripped(row))
                if "".join(row.cells).strip():
                    sample.append(_stripped(row))
        if not sample:
            raise InputError("The table is empty.")
        self._rows = chain(head, rows)

        header = options.header
        if free_text:
            position = None if header is False else self._find_header_of_texts(sample, header)
            header = position is not None
            sample = sample[position:]
        elif options.skip_rows is None:
            sample = sample[self._count_titles(sample, header) :]
        first = sample[0]
        self._width, self._n_filled = _usual_shape(sample)
        body = [row for row in sample[1:] if len(row.cells) == self._width or len(_filled(row)) > 1]
        self.header = self._has_header([first, *body]) if header is None else header
        self._first_line = 0 if free_text and not self.header else first.line
        self._header_cells = first.cells if self.header else []
        self._units_line = body[0].line if self.header and self._starts_with_units(body) else None
        # A row may lack the empty cell that follows a separator at the end of the header.
        self._min_width = self._width - (self._header_cells[self._width - 1 :] == [""])
        if free_text and self.header:  # most rows may be too wide, if texts with commas are not quoted
            self._width = len(first.cells)
            self._min_width = max(column for column, name in enumerate(first.cells, 1) if name)
        self.names = (self._header_cells + [""] * self._width)[: self._width]
        self.names[0] = self.names[0].removeprefix("# ")  # numpy writes its header as a comment

    def chunks(self, notes: Notes, keep_empty: bool, size: int) -> Iterator[tuple[list[Row], list[int]]]:
        """Yield the data rows in chunks, each row with one cell for each column, and their row numbers.

        As in pandas, the numbers start at 0 below the header, and count every line but a blank one.

        Args:
            notes: receives the lines that are skipped.
            keep_empty: whether a line that holds only separators is a row of missing values.
            size: the number of characters after which a chunk ends.
        """
        header_cells = self._header_cells
        width = self._width
        start = self._first_line + self.header
        rows: list[Row] = []
        numbers: list[int] = []
        blank_lines = []
        number = -1
        n_characters = 0
        is_whole = True  # whether `rows` holds all rows so far
        for row in self._rows:
            line, cells = row
            length = len("".join(cells).strip())
            if line < start:
                number += not self.header and len(cells) == width
                if length and line != self._first_line:
                    notes.add("Skipped above the table", line)
                continue
            number += length > 0 or len(cells) > 1 or width == 1
            if not length and len(cells) < min(width, 2):
                blank_lines.append(line)
            elif not length and not keep_empty:
                notes.add("Skipped as empty", line)
            elif line == self._units_line:
                notes.add("Skipped a row of units", line)
            elif self.header and cells[0].strip() == header_cells[0] and _stripped(row).cells == header_cells:
                notes.add("Skipped a repeated header", line)
            else:
                rows.append(row if length else Row(line, [""] * width))
                numbers.append(number)
                n_characters += length + width
                # The last rows are held back, because they may turn out to be footers.
                if n_characters > size and length and len(rows) > SAMPLE_ROWS:
                    yield self._with_equal_widths(rows[:-SAMPLE_ROWS]), numbers[:-SAMPLE_ROWS]
                    del rows[:-SAMPLE_ROWS], numbers[:-SAMPLE_ROWS]
                    n_characters = 0
                    is_whole = False
        if not rows:
            raise InputError(
                "The table has a header but no rows. If that line is data, set task.header=false."
            )
        while len(rows) > 1 and self._ends_with_footer(rows, is_whole):
            notes.add(FOOTER_NOTE, rows.pop().line)
        if inner_lines := [line for line in blank_lines if line < rows[-1].line]:
            notes.add("Skipped as empty", *inner_lines)
        yield self._with_equal_widths(rows), numbers[: len(rows)]

    def _with_equal_widths(self, rows: list[Row]) -> list[Row]:
        """Add or remove empty cells at the ends of the rows. Refuse any other difference in width."""
        width = self._width
        for line, cells in rows:
            if len(cells) != width:
                if len(cells) < self._min_width or "".join(cells[width:]).strip():
                    raise InputError(
                        f"Line {line} has {len(cells)} cells, but the table has {width}. Correct the line, "
                        "with quotes around any cell that holds the separator or a line break. Or set "
                        "task.separator, or set task.skip_rows to the number of lines above the table."
                    )
                cells[:] = (cells + [""] * width)[:width]
        n_names = len(self._header_cells)
        has_unnamed_cells = 0 < n_names < width and any(any(row.cells[n_names:]) for row in rows)
        if has_unnamed_cells or any(self._header_cells[width:]):
            raise InputError(
                f"The header has {n_names} names but the rows have {width} cells. "
                "Name every column, or set task.separator or task.skip_rows."
            )
        return rows

    def _count_titles(self, rows: list[Row], header: bool | None) -> int:
        """Return the number of rows that stand above the table."""
        width, n_filled = _usual_shape(rows)
        margin = min(row.cells.index(_filled(row)[0]) for row in _wide(rows))  # empty columns on the left
        n_certain = 0
        for position, (row, below) in enumerate(pairwise(rows)):
            cells = _filled(row)
            fits = len(row.cells) == width
            is_alone = len(cells) == 1 < n_filled and any(row.cells[: margin + 1]) and not is_number(cells[0])
            is_comment = cells[0].startswith("#") and (not fits or below.cells[0].startswith("#"))
            is_set_apart = len(cells) < n_filled and below.line > row.line + 1
            if is_comment or (is_alone and not (fits and is_date(cells[0]))):
                n_certain += n_certain == position
            elif len(cells) > n_filled / 2 and len(row.cells) >= width - 1 and not is_set_apart:
                # Sparse rows such as "Exported:,2024-03-01" could be data, unless a header follows them.
                if position > n_certain and header is not False and self._names_columns(rows[position:]):
                    return position
                break
        return n_certain

    def _names_columns(self, rows: list[Row]) -> bool:
        """Return whether the first row has a known name, or words above most columns of numbers and dates."""
        columns = self._columns(rows)
        if any(fold(cell) in self._known and cell not in below for cell, below in columns):
            return True
        is_word = [not _is_value(cell) for cell, below in columns if _holds_values(below)]
        return sum(is_word) > len(is_word) / 2

    def _has_header(self, rows: list[Row]) -> bool:
        """Return whether the first row of the table is its header. Refuse a row that could be either."""
        top = _filled(rows[0])
        if self._names_columns(rows) or (len(top) > 2 and _are_positions(top)):
            return True
        columns = self._columns(rows)
        words = [(cell, below) for cell, below in columns if not _is_value(cell)]
        is_repeated = any(fold(cell) in map(fold, below) for cell, below in words)
        if len(words) == len(columns) > 0 and not is_repeated and len(rows) > 1:
            return True
        # Years or wavelengths as column names look like a row of data, except for their even steps.
        numbers = [int(cell) if cell.isdecimal() and len(cell) > 2 else 0 for cell in top if is_number(cell)]
        is_evenly_spaced = len(set(numbers)) > 2 and all(numbers) and len(set(np.diff(numbers))) == 1
        # A word that occurs once in a column whose other words repeat may be the name of the column.
        is_odd = not is_repeated and any(len(below) >= max(20, 10 * len(set(below))) for _, below in words)
        if is_evenly_spaced or is_odd or any(_holds_values(below) for _, below in words):
            raise _unclear_header(rows[0])
        return False

    def _find_header_of_texts(self, rows: list[Row], header: bool | None) -> int | None:
        """Return the position of the header in a table of texts, or None if every row is data."""
        min_filled = min(_usual_shape(rows)[1], 2)
        for position, row in enumerate(rows[:_TITLE_ROWS]):
            if len(_filled(row)) >= min_filled and has_known_name(row.cells, self._known):
                return position
        position = self._count_titles(rows, header)
        top = _filled(rows[position])
        if header or _are_positions(top) or self._names_columns(rows[position:]):
            return position
        below = rows[position + 1 :]
        later_cells = {fold(cell) for row in below for cell in row.cells}
        if not all(is_name(cell) and fold(cell) not in later_cells for cell in top):
            return None
        # A single name is not clear if it has several words, or if many texts are as short as a name.
        n_short = sum(is_name(_filled(row)[0]) for row in below)
        if len(top) == 1 and (" " in top[0] or n_short > len(below) / 4):
            raise _unclear_header(rows[position])
        return position

    def _starts_with_units(self, body: list[Row]) -> bool:
        """Return whether the first row holds only words, such as "kg" or "-", above numbers and dates."""
        if len(body) < 3 or self._width == 1 or self._free_text:
            return False
        is_unit = [not _is_value(cell) and _holds_values(below) for cell, below in self._columns(body)]
        return all(is_unit) and (any(is_unit) or set(_filled(body[0])) == {"-"})

    def _ends_with_footer(self, rows: list[Row], is_whole: bool) -> bool:
        """Return whether the last row is empty, a total, or a remark in one cell."""
        if self._free_text:
            return len(rows[-1].cells) == 1 < self._min_width
        row = _stripped(rows[-1])
        first, *others = _filled(row) or [""]
        if not first or self._n_filled == 1:
            return not first
        is_short = len(row.cells) != self._width
        if _TOTAL.fullmatch(first):
            return is_short or self._is_total([row, *map(_stripped, rows[:-1])], is_whole)
        # A single word directly below the table is not a remark. It may be a row that was cut short.
        is_set_apart = row.line > rows[-2].line + 1 or not any(rows[-2].cells)
        is_remark = ": " in first or (" " in first and is_short) or is_set_apart
        return (is_remark and not others and not _is_value(first)) or (first.startswith("#") and is_short)

    def _is_total(self, rows: list[Row], is_whole: bool) -> bool:
        """Return whether the first row, which starts with a word such as "Total", is the sum of the others.

        "Total" may also be the name of a company. The row is a total if that word stands in a column of
        numbers or dates, or if the other rows add up to it. If they are only a part of the table, their sum
        must stay below it.
        """
        (_, labels), *columns = self._columns(rows) or [("", [])]
        adds_up = []
        for cell, below in (column for column in columns if is_number(column[0])):
            values = np.array(list(parse_numbers([cell, *below]).values()))  # a row for each decimal mark
            stated = abs(values[:, 0])
            others = np.nan_to_num(values[:, 1:])
            added = abs(others.sum(axis=1))
            largest = abs(others).max(axis=1, initial=0)
            fits = np.isclose(stated, added, 1e-3) if is_whole else stated > np.maximum(added, 2 * largest)
            if any(fits & (stated > largest)):  # signed values may add up to a small number by chance
                return True
            adds_up.append(any(fits))
        return _holds_values(labels) or all(adds_up)

    def _columns(self, rows: list[Row]) -> list[tuple[str, list[str]]]:
        """Return each cell of the first row with the cells below it. Missing values are left out."""
        top, *body = (row.cells for row in rows)
        return [
            (cell, [row[at] for row in body if at < len(row) and row[at].casefold() not in self._markers])
            for at, cell in enumerate(top)
            if cell.casefold() not in self._markers
        ]


def has_known_name(cells: Sequence[str], known: Collection[str]) -> bool:
    """Return whether every cell could be a column name, and one is in `known`, which holds folded names."""
    filled = [cell for cell in cells if cell.strip()]
    return all(map(is_name, filled)) and any(fold(cell) in known for cell in filled)


def _unclear_header(row: Row) -> InputError:
    return InputError(
        f"Line {row.line} ({listing(_filled(row), 4)}) could be column names or data. Set task.header=true "
        "or false. If there are lines above the table, set task.skip_rows to their number."
    )


def _are_positions(cells: list[str]) -> bool:
    """Return whether the cells are 0, 1, 2 and so on, which pandas writes for columns without names."""
    return cells == list(map(str, range(len(cells))))


def _stripped(row: Row) -> Row:
    return Row(row.line, [cell.strip() for cell in row.cells])


def _filled(row: Row) -> list[str]:
    return [cell for cell in row.cells if cell]


def _wide(rows: list[Row]) -> list[Row]:
    """Return the rows that cannot be titles or remarks, or all rows if the table has only one column."""
    wide = [row for row in rows if len(_filled(row)) > 1 and not row.cells[0].startswith("#")]
    return rows if len(wide) < len(rows) / 4 else wide


def _usual_shape(rows: list[Row]) -> tuple[int, int]:
    """Return the usual number of cells in a row of the table, and the usual number that are not empty."""
    wide = _wide(rows)
    return usual_width(row.cells for row in wide), usual_width(map(_filled, wide))


def _is_value(cell: str) -> bool:
    return is_number(cell) or is_date(cell)


def _holds_values(cells: list[str]) -> bool:
    """Return whether most of the first cells are numbers or dates."""
    return sum(map(_is_value, cells[:20])) > len(cells[:20]) / 2
