"""Finding stray quotes that join several rows of a text file into one cell.

In a file that was written without quoting, one cell may begin with a quote, and a cell in a later row may
end with one. That is valid CSV for a single cell of many lines, so only its content shows the mistake.
"""

import csv
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

MANY_LINES = 20  # this many lines with the width of a row are no coincidence
WHOLE_SHARE = 0.9  # the share of a cell's lines that must have the width of a row
RARE_SHARE = 0.1  # in a single column, cells of many lines are real if more of the rows have them
_LINE_BREAK = re.compile(r"\r\n?|\n")


def swallowed_lines(lines: Iterable[str], **dialect: Any) -> tuple[int, int] | None:
    """Return the first and the last line, from 1, of the first quoted cell that holds whole rows.

    Return None if there is no such cell. Also return None if any cell is a real text of several lines,
    because the program that wrote the file then did quote its cells. `dialect` is for `csv.reader`.
    """
    reader = csv.reader(lines, **dialect)
    spans = []
    last_line = 0
    n_rows = 0
    has_columns = False
    with suppress(csv.Error):
        for cells in reader:
            if reader.line_num > last_line + 1:
                cell = next(filter(_LINE_BREAK.search, cells), "")
                if not _holds_rows(cell, len(cells), reader.dialect.delimiter):
                    return None
                spans.append((last_line + 1, reader.line_num))
                has_columns |= len(cells) > 1
            last_line = reader.line_num
            n_rows += 1
    return spans[0] if has_columns or 0 < len(spans) < RARE_SHARE * n_rows else None


def _holds_rows(cell: str, width: int, separator: str) -> bool:
    """Return whether the lines of a cell look like rows of `width` cells, and not like a text."""
    first, *others = _LINE_BREAK.split(cell)
    if width == 1:  # any line could be a row, so only a long block without paragraphs is suspicious
        return len(others) >= MANY_LINES and all(others)
    # The first line is the end of a row and the last is the start of one. Together they are as wide as a row.
    rows = [first + "".join(others[-1:]), *filter(None, others[:-1])]
    if sum(row.count(separator) == width - 1 for row in rows) < WHOLE_SHARE * len(rows):
        return False
    # In a text, a tab indents a line, and a space or the end of the line follows a comma or a semicolon.
    as_in_text = r"\n\t" if separator == "\t" else rf"{re.escape(separator)}(?!\S)"
    return len(rows) >= MANY_LINES or len(re.findall(as_in_text, cell)) <= cell.count(separator) / 2
