"""Deciding whether a file of texts is a table or plain lines, and how its cells are quoted.

Sentences hold commas and quotes too. So a separator needs more evidence here than in a table of numbers.
"""

import csv
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from neuroevo.data.preprocessors import MAX_CHARACTERS
from neuroevo.data.tables.delimited import (
    SEPARATORS,
    DelimitedFile,
    Dialect,
    has_columns,
    sample_rows,
    usual_width,
)
from neuroevo.data.tables.files import Row
from neuroevo.data.tables.names import fold, is_name
from neuroevo.data.tables.options import ReadOptions
from neuroevo.data.tables.quotes import swallowed_lines
from neuroevo.data.tables.structure import has_known_name

TABLE_SUFFIXES = (".csv", ".tsv", ".tab")


def delimited_rows(path: Path, options: ReadOptions, known: Collection[str]) -> Iterator[Row] | None:
    """Return the rows of the file, or None if it is plain lines. `known` holds folded names of columns."""
    file = DelimitedFile(path, options, MAX_CHARACTERS, MAX_CHARACTERS)
    is_table = bool(file.separator) or options.header is not None or path.suffix.lower() in TABLE_SUFFIXES
    samples = {separator: _sample(file.head, separator) for separator in file.separator or SEPARATORS}
    wide = {separator: rows for separator, rows in samples.items() if usual_width(rows) > 1}
    fitting = [mark for mark, rows in wide.items() if file.separator or _has_known_header(rows, known)]
    fitting += [mark for mark, rows in wide.items() if _has_text_columns(rows, mark, is_table)]
    if fitting:
        separator = fitting[0]
        is_spaced = _is_spaced(samples[separator])
        return file.rows(Dialect(separator, is_spaced, _quoting(file.lines, separator), strict=True))

    top = next((line.strip().strip('"') for line in file.head if line.strip()), "")
    if not file.head or not (is_table or fold(top) in known):
        return None
    # There is one column. A CSV writer has quoted the cells that hold its separator; other programs have not.
    unused = [separator for separator, rows in samples.items() if all(len(row) == 1 for row in rows)]
    if unused and _is_well_quoted(file.lines(), unused[0]):
        return file.rows(Dialect(unused[0], skipinitialspace=False, strict=True))
    if fold(top) in known or options.header is not None or is_name(top):
        lines = enumerate(file.lines(), file.n_skipped + 1)
        return (Row(number, [line.rstrip("\r\n")]) for number, line in lines)
    return None


def _sample(head: list[str], separator: str) -> list[list[str]]:
    """Return the first rows that are not empty."""
    dialect = Dialect(
        separator, skipinitialspace=False, quoting=_quoting(lambda: head, separator, whole=False)
    )
    return [row for row in sample_rows(head, dialect) if "".join(row).strip()]


def _has_known_header(rows: list[list[str]], known: Collection[str]) -> bool:
    """Return whether one of the first three rows that look like headers has a known name."""
    headers = [row for row in rows[:20] if len(row) > 1 and all(map(is_name, filter(None, row)))]
    return any(has_known_name(row, known) for row in headers[:3])


def _has_text_columns(rows: list[list[str]], separator: str, is_table: bool) -> bool:
    """Return whether the separator divides columns. In sentences, a space follows a comma or semicolon."""
    if not has_columns(rows, spare_rows=int(is_table)):
        return False
    width = usual_width(rows)
    full = [row for row in rows if len(row) == width]
    is_spaced = sum(row[1].startswith(" ") for row in full) > len(full) / 2
    if separator == "\t" or (is_table and not is_spaced):
        return True
    has_numbers = any(all(re.fullmatch(r"\s*-?[\d.]+", row[at]) for row in full[1:]) for at in range(width))
    return len(full) > 2 and (has_numbers or (not is_spaced and all(map(is_name, filter(None, full[0])))))


def _is_spaced(rows: list[list[str]]) -> bool:
    """Return whether a space belongs to the separator: it does if the header has it, or else every row."""
    width = usual_width(rows)
    rows = [row for row in rows if len(row) == width and row[1]]
    has_header = bool(rows) and all(map(is_name, rows[0]))
    return all(row[1].startswith(" ") for row in (rows[:1] if has_header else rows))


def _quoting(read: Callable[[], Iterable[str]], separator: str, whole: bool = True) -> int:
    """Return the quoting rule. Many TSV files, such as GLUE's, have none: their quotes belong to the text."""
    if separator != "\t":
        return csv.QUOTE_MINIMAL
    is_raw = not _is_well_quoted(read(), separator, whole) or swallowed_lines(read(), delimiter=separator)
    return csv.QUOTE_NONE if is_raw else csv.QUOTE_MINIMAL


def _is_well_quoted(lines: Iterable[str], separator: str, whole: bool = True) -> bool:
    """Return whether the quotes are valid CSV. Lines that are not the `whole` file may end inside a cell."""
    try:
        deque(csv.reader(lines, delimiter=separator, strict=True), maxlen=0)
    except csv.Error as error:
        return not whole and "end of data" in str(error)
    return True
