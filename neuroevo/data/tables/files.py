"""From a file to its rows of cells."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

import pandas as pd

from neuroevo.data.tables.names import listing, match_names
from neuroevo.data.tables.numbers import is_number, spell
from neuroevo.data.tables.options import ReadOptions
from neuroevo.errors import InputError

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
PARQUET_SUFFIXES = (".parquet", ".pq")
MAX_TEXT_BYTES = 100_000_000
MAX_WORKBOOK_BYTES = 20_000_000
MAX_CELLS = 25_000_000

_UNREAD_SUFFIXES = (
    ".xls",
    ".xlsb",
    ".ods",
    ".numbers",
    ".json",
    ".jsonl",
    ".arff",
    ".zip",
    ".gz",
    ".bz2",
    ".xz",
)
# Commas and spaces also occur inside values, so the rarer marks come first.
_SEPARATORS = ("\t", ";", "|", ",", " ")
_SEPARATOR_NAMES = {"tab": "\t", "space": " "}
_SAMPLE_ROWS = 200


class Row(NamedTuple):
    line: int  # from 1, as an editor or a spreadsheet shows it
    cells: list[str]


def check_file(path: Path) -> None:
    if not path.is_file():
        raise InputError(
            f"{path} is a folder, not a table." if path.is_dir() else f"There is no file {path}."
        )
    suffix, size = path.suffix.lower(), path.stat().st_size
    if suffix in _UNREAD_SUFFIXES:
        raise InputError(f"{path.name}: {suffix} files are not read. Save the table as CSV, xlsx or Parquet.")
    if size == 0:
        raise InputError(f"{path.name} is empty.")
    limit = MAX_WORKBOOK_BYTES if suffix in WORKBOOK_SUFFIXES else MAX_TEXT_BYTES
    if suffix not in PARQUET_SUFFIXES and size > limit:
        raise InputError(
            f"{path.name} has {size / 1e6:,.0f} MB, and the limit for its format is {limit / 1e6:.0f} MB. "
            "Use a sample of its rows, or Parquet."
        )


def _check_cells(path: Path, cells: int) -> None:
    if cells > MAX_CELLS:
        raise InputError(f"{path.name} has over {MAX_CELLS:,} cells, the limit. Use fewer rows or columns.")


def read_parquet(path: Path) -> pd.DataFrame:
    import pyarrow
    import pyarrow.parquet

    try:
        metadata = pyarrow.parquet.read_metadata(path)
        _check_cells(path, metadata.num_rows * metadata.num_columns)
        frame = pd.read_parquet(path)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path.name} is not a readable Parquet file: {error}") from error
    # A named index, often the date, is a column to the user.
    return frame.reset_index(drop=not any(frame.index.names))


def read_workbook(path: Path, options: ReadOptions) -> tuple[list[Row], list[str]]:
    """The rows, and a note of their sheet if there was a choice."""
    import openpyxl

    try:
        with path.open("rb") as file:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            for page in book.worksheets:
                page.reset_dimensions()  # some writers state a wrong size, which would cut the table short
            title = _choose_sheet({page.title: page for page in book.worksheets}, options.sheet)
            values = list(book[title].values)
    except (BadZipFile, KeyError, OSError, ParseError) as error:
        raise InputError(f"{path.name} is not a readable xlsx workbook. Save it again, or as CSV.") from error
    width = max(map(len, values), default=0)
    _check_cells(path, width * len(values))
    rows = [
        Row(line, ["" if value is None else spell(value, options.decimal) for value in row])
        for line, row in enumerate(values, start=1)
    ]
    for row in rows:
        row.cells.extend([""] * (width - len(row.cells)))
    chosen = options.sheet is None and len(book.worksheets) > 1
    return rows, [f"Read the sheet {title!r}. For another, set task.sheet."] * chosen


def _choose_sheet(pages: Mapping[str, Any], wanted: str | None) -> str:
    """The named sheet, or the only visible one with a table; a page of remarks has one column."""
    if wanted is None:
        columns = {}
        for title, page in pages.items():
            filled = [len(row) - row.count(None) for row in islice(page.values, _SAMPLE_ROWS)]
            if page.sheet_state == "visible":
                columns[title] = 2 if sum(count > 1 for count in filled) > 1 else int(any(filled))
        titles = [title for title, count in columns.items() if count == max(columns.values())]
        if not any(columns.values()):
            raise InputError("The workbook is empty.")
    else:
        titles = list(match_names([str(wanted)], list(pages)).values())
    if len(titles) != 1:
        raise InputError(f"Set task.sheet to one of the workbook's sheets: {listing(pages)}.")
    return titles[0]


def text_encoding(path: Path, options: ReadOptions) -> str:
    if options.encoding != ReadOptions.encoding:
        return options.encoding
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4))  # it tells the forms of Unicode apart, in any text


def read_text(path: Path, options: ReadOptions) -> tuple[list[Row], str]:
    """The rows, and the separator between their cells."""
    not_text = (
        f"{path.name} is not {options.encoding.removesuffix('-sig')} text. "
        "Set task.encoding, for example to cp1252."
    )
    try:
        text = path.read_text(encoding=text_encoding(path, options))
    except UnicodeError as error:
        raise InputError(not_text) from error
    except LookupError as error:
        raise InputError(f"task.encoding={options.encoding} is not a known encoding.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if "\0" in text:
        raise InputError(f"{not_text} It has NUL characters.")

    lines = io.StringIO(text).readlines()
    skipped = min(options.skip_rows or 0, len(lines))
    separator = _SEPARATOR_NAMES.get(options.separator or "", options.separator)
    if lines and (stated := re.fullmatch(r'"?sep=(.)"?\n', lines[0], re.IGNORECASE)):  # Excel's convention
        separator, skipped = separator or stated[1], max(skipped, 1)
    lines[:skipped] = ["\n"] * skipped
    separator = separator or _find_separator(lines)
    _check_cells(path, text.count(separator) if separator != " " else 0)
    rows: list[Row] = []
    try:
        rows.extend(_split(lines, separator))
    except csv.Error as error:
        line = rows[-1].line + 1 if rows else 1
        raise InputError(f"{path.name} has an unmatched quote near line {line}. Correct the file.") from error
    return rows, separator


def _split(lines: list[str], separator: str) -> Iterator[Row]:
    source = iter(lines)
    if separator == " ":
        source = (line.replace("\t", " ").strip() for line in lines)
    # The reader takes an open quote to run to the end of the file; this empty last line exposes that.
    reader = csv.reader(
        (line for part in (source, [""]) for line in part), delimiter=separator, skipinitialspace=True
    )
    line = 1
    for cells in reader:
        if cells and reader.line_num > len(lines):
            raise csv.Error
        yield Row(line, [cell.strip() for cell in cells])
        line = reader.line_num + 1


def _find_separator(lines: list[str]) -> str:
    """The first mark that cuts most rows into the same number of cells, or else cuts most rows at all."""
    sample = list(islice((line for line in lines if line.strip() and line[0] != "#"), _SAMPLE_ROWS))
    numbers = [line.strip() for line in sample[1:]]
    if numbers and "," not in sample[0] and all(" " not in text and is_number(text) for text in numbers):
        return ";"  # one column, in which any commas are part of the numbers
    even, cut = {}, {}
    for separator in _SEPARATORS:
        widths: Counter[int] = Counter()
        try:
            for row in _split(sample, separator):
                widths[len(row.cells)] += bool(row.cells)
        except csv.Error:
            pass  # the sample may end inside a quoted cell
        several = [count for width, count in widths.items() if width > 1]
        even[separator] = max(several, default=0) / max(widths.total(), 1)
        cut[separator] = sum(several) / max(widths.total(), 1)
    for scores, enough in ((even, 0.9), (cut, 0.5)):
        for separator in _SEPARATORS[:-1]:
            if scores[separator] >= enough:
                return separator
    best = max(_SEPARATORS[:-1], key=even.__getitem__)
    return " " if even[" "] > max(0.5, even[best]) else best if even[best] > 0.25 else ","
