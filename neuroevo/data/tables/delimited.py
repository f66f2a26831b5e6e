"""Reading a text file: its encoding, its lines, the separator between its cells, and its rows.

Tables and files of texts are both read here. pandas' reader is not used, because it fills a short row with
missing values, and takes an extra first cell for an index, without any message.
"""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from neuroevo.core.errors import InputError
from neuroevo.data.tables import files
from neuroevo.data.tables.files import SAMPLE_ROWS, Row
from neuroevo.data.tables.numbers import is_number
from neuroevo.data.tables.options import ReadOptions
from neuroevo.data.tables.quotes import swallowed_lines

SEPARATORS = ("\t", ";", "|", ",")  # commas also occur inside values, so the rarer marks are tried first


class Dialect(NamedTuple):
    """The arguments of `csv.reader`."""

    delimiter: str
    skipinitialspace: bool = True
    quoting: int = csv.QUOTE_MINIMAL
    strict: bool = False


def read_lines(path: Path, encoding: str, limit: int) -> Iterator[str]:
    """Yield each line with its line ending. Refuse a line of over `limit` characters before it is read."""
    try:
        if encoding == ReadOptions.encoding:
            with path.open("rb") as raw:
                encoding = json.detect_encoding(raw.read(4))  # UTF-8, UTF-16 or UTF-32
        with path.open(encoding=encoding, newline="") as file:
            for number, line in enumerate(iter(partial(file.readline, limit + 2), ""), 1):
                if "\0" in line:
                    raise UnicodeError
                if len(line) > limit and len(line.rstrip("\r\n")) > limit:
                    raise InputError(
                        f"Line {number:,} of {path.name} is over the limit of {limit:,} characters in a "
                        "line. Put each row on a line of its own."
                    )
                yield line
    except UnicodeError:
        raise InputError(
            f"{path.name} is not {encoding.removesuffix('-sig')} text, or it has NUL characters. "
            "Save it as UTF-8, or name its encoding, as in task.encoding=cp1252."
        ) from None
    except LookupError:
        raise InputError(f"task.encoding={encoding} is not a known encoding.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


class DelimitedFile:
    """A text file that may hold a table. It is never in memory as a whole.

    Args:
        max_line: the most characters in a line.
        max_cell: the most characters in a cell.

    Attributes:
        head: the first lines below the skipped ones.
        separator: the separator that `options` or the file itself states, or None.
    """

    def __init__(self, path: Path, options: ReadOptions, max_line: int, max_cell: int) -> None:
        self.path = path
        self._read_lines = partial(read_lines, path, options.encoding, max_line)
        self._max_cell = max_cell
        csv.field_size_limit(max(csv.field_size_limit(), max_cell))
        self.n_skipped = options.skip_rows or 0
        self.head = list(islice(self.lines(), 2 * SAMPLE_ROWS))
        self.separator = {"tab": "\t", "space": " "}.get(options.separator or "", options.separator)
        # Excel reads the separator from a first line such as "sep=;".
        if self.head and (stated := re.fullmatch(r'"?sep=([^\r\n])"?\s*', self.head[0], re.IGNORECASE)):
            self.separator = self.separator or stated[1]
            self.n_skipped += 1
            del self.head[0]

    def lines(self) -> Iterator[str]:
        """Read the file again, and return its lines below the skipped ones."""
        return islice(self._read_lines(), self.n_skipped, None)

    def rows(self, dialect: Dialect) -> Iterator[Row]:
        """Yield the rows. Refuse an unmatched or a stray quote, and a row that is over a limit."""
        lines = self.lines()
        if dialect.delimiter == " " and not dialect.strict:  # columns that are aligned with spaces or tabs
            lines = (line.replace("\t", " ").strip() for line in lines)
        # No real line has a NUL character. After an unmatched quote, this last line becomes part of a cell.
        reader = csv.reader(chain(lines, ["\0"]), **dialect._asdict())
        first_line = line = self.n_skipped + 1
        are_quotes_checked = False
        with suppress(csv.Error):
            for cells in reader:
                text = "".join(cells)
                if "\0" in text:
                    if text == "\0" and first_line + reader.line_num == line + 1:
                        return
                    break
                if len(text) > self._max_cell and max(map(len, cells)) > self._max_cell:
                    break
                if len(cells) > files.MAX_COLUMNS:
                    files.check_limit(self.path, len(cells), files.MAX_COLUMNS, "columns")
                next_line = first_line + reader.line_num
                if next_line > line + 1 and not are_quotes_checked:
                    self._refuse_stray_quotes(dialect)
                    are_quotes_checked = True
                yield Row(line, cells)
                line = next_line
        raise InputError(
            f"{self.path.name} has an unmatched quote near line {line}, or a cell of over {self._max_cell:,} "
            "characters. Correct the file. Inside a quoted cell, a quote is written twice."
        )

    def _refuse_stray_quotes(self, dialect: Dialect) -> None:
        if span := swallowed_lines(self.lines(), **dialect._asdict()):
            first, last = (self.n_skipped + line for line in span)
            raise InputError(
                f"A quote on line {first} of {self.path.name} opens a cell that ends on line {last}, but "
                "these lines look like separate rows. Remove the two quotes, or put each of their cells in "
                "quotes and write the quote inside twice. If it is one cell, save the file as Parquet."
            )


def table_rows(path: Path, options: ReadOptions, whole: bool) -> tuple[Iterator[Row], str]:
    """Return an iterator over the rows of a text table, and the separator between its cells.

    `whole` says that the caller keeps all rows in memory. The limits on the total size apply only then.
    """
    files.check_limit(path, path.stat().st_size if whole else 0, files.MAX_TEXT_BYTES, "bytes")
    file = DelimitedFile(path, options, files.MAX_ROW_LENGTH, files.MAX_CELL_LENGTH)
    separator = file.separator or _find_separator(file.head)
    if whole and separator != " ":
        files.check_limit(path, path.read_bytes().count(separator.encode()), files.MAX_CELLS, "cells")
    return file.rows(Dialect(separator)), separator


def sample_rows(lines: Iterable[str], dialect: Dialect) -> list[list[str]]:
    """Split the lines into rows of cells, up to the first line that the dialect cannot read."""
    rows: list[list[str]] = []
    with suppress(csv.Error):
        rows.extend(csv.reader(lines, **dialect._asdict()))
    return rows


def usual_width(rows: Iterable[Sized]) -> int:
    """Return the most frequent number of cells in a row. In a tie, the largest number wins."""
    counts = Counter(map(len, rows))
    return max(counts, key=lambda width: (counts[width], width), default=0)


def has_columns(rows: Sequence[Sized], spare_rows: int = 0) -> bool:
    """Return whether 90% of the rows, less `spare_rows`, have the same width of two cells or more."""
    width = usual_width(rows)
    return width > 1 and sum(len(row) == width for row in rows) >= 0.9 * len(rows) - spare_rows


def _find_separator(head: list[str]) -> str:
    """Return the first separator that gives regular columns, or else one that splits most lines at all."""
    lines = [line for line in head if line.strip() and line[0] != "#"]
    body = [line.strip() for line in lines[1:]]
    if body and "," not in lines[0] and all(" " not in text and is_number(text) for text in body):
        return ";"  # there is one column, and any commas are part of its numbers
    split_share = {}
    for separator in SEPARATORS:
        rows = sample_rows(lines, Dialect(separator))
        if has_columns(rows):
            return separator
        split_share[separator] = sum(len(row) > 1 for row in rows) / max(len(rows), 1)
    best = max(SEPARATORS, key=lambda separator: min(split_share[separator], 0.5))
    widths = Counter(map(len, sample_rows(lines, Dialect(" "))))
    is_aligned = any(width > 1 and count > widths.total() / 2 for width, count in widths.items())
    if is_aligned and split_share[best] < 0.5:
        return " "
    return best if split_share[best] > 0.25 else ","
