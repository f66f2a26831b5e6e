"""From a file to its rows of cells, within the limits. Each limit is checked before its cost is spent."""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile, ZipFile
from zlib import error as DeflateError

import pandas as pd

from neuroevo.core.errors import InputError
from neuroevo.data.tables.names import listing, match_names
from neuroevo.data.tables.numbers import is_number, spell
from neuroevo.data.tables.options import ReadOptions

MAX_TEXT_BYTES = 100_000_000
MAX_WORKBOOK_BYTES = 20_000_000
MAX_UNPACKED_BYTES = 1_000_000_000  # of Parquet
MAX_SHEET_AREA = 1_000_000_000  # cells, with the empty ones up to each row's last formatted one
MAX_CELLS = 25_000_000
MAX_COLUMNS = 20_000
MAX_ROW_LENGTH = 2_000_000
MAX_CELL_LENGTH = 131_072  # `csv` has such a limit too, but any library in the process may raise it
CHUNK_SIZE = 4_000_000  # characters, or bytes, of the rows that are typed at once
SAMPLE_ROWS = 200  # from which a file's layout is told

# Commas and spaces also occur inside values, so the rarer marks come first.
_SEPARATORS = ("\t", ";", "|", ",")


class Row(NamedTuple):
    line: int  # from 1, as an editor or a spreadsheet shows it
    cells: list[str]


def check_limit(path: Path, amount: float, limit: int, unit: str) -> None:
    if amount > limit:
        raise InputError(f"{path.name} has over {limit:,} {unit}, the limit. Use fewer rows or columns.")


def parquet_frames(path: Path, whole: bool) -> Iterator[pd.DataFrame]:
    import pyarrow.compute
    import pyarrow.parquet

    pd.io.parquet.get_engine("pyarrow")  # which registers pandas' own types, such as periods
    try:
        meta = pyarrow.parquet.read_metadata(path)
        if not meta.num_rows or not meta.num_columns:
            raise InputError(f"{path.name} is empty.")
        check_limit(path, meta.num_columns, MAX_COLUMNS, "columns")
        groups = map(meta.row_group, range(meta.num_row_groups))
        parts = [group.column(place) for group in groups for place in range(meta.num_columns)]
        values = sum(part.num_values for part in parts)  # each item of a list counts
        unpacked = sum(part.total_uncompressed_size for part in parts)
        row_length = max(1, (unpacked + 4 * values) // meta.num_rows)
        check_limit(path, row_length, MAX_ROW_LENGTH, "bytes in a row")
        check_limit(path, values * whole, MAX_CELLS, "cells")
        check_limit(path, unpacked * whole, MAX_UNPACKED_BYTES, "bytes when unpacked")
        schema = meta.schema.to_arrow_schema()
        # A long text that is stored once must not be copied into each of its rows.
        shared = {field.name for field in schema if str(field.type).endswith(("string", "binary"))}
        shared -= {part.path_in_schema for part in parts if not part.has_dictionary_page}
        # A named index, often the date, is a column to the user. pandas stores an even one as its ends.
        index = (schema.pandas_metadata or {}).get("index_columns", ())
        ranges = [one for one in index if type(one) is dict and one["name"] not in (None, *schema.names)]
        first = [name for name in schema.names if name in index and not name.startswith("__index_level_")]
        names = first + [name for name in schema.names if name not in index]
        done = 0
        with pyarrow.parquet.ParquetFile(
            path, read_dictionary=list(shared), buffer_size=2**16, pre_buffer=False
        ) as file:
            for batch in file.iter_batches(max(1, CHUNK_SIZE // row_length)):
                for column in (one for one in batch.columns if isinstance(one, pyarrow.DictionaryArray)):
                    lengths = pyarrow.compute.binary_length(column.dictionary).take(column.indices)
                    unpacked += pyarrow.compute.sum(lengths, min_count=0).as_py()
                    check_limit(path, unpacked * whole, MAX_UNPACKED_BYTES, "bytes when unpacked")
                frame = batch.to_pandas(integer_object_nulls=True, ignore_metadata=True)[
                    list(dict.fromkeys(names))
                ]
                frame.index = pd.RangeIndex(done, done := done + len(frame))
                for one in ranges:
                    frame.insert(0, one["name"], one["start"] + one["step"] * frame.index)
                yield frame.astype(dict.fromkeys(shared & set(frame.columns), object))
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path.name} is not a readable Parquet file: {error}") from error


def workbook_rows(path: Path, options: ReadOptions, note: Callable[[str], object]) -> Iterator[Row]:
    import openpyxl

    size = path.stat().st_size
    rows: dict[int, list[str]] = {}
    check_limit(path, size, MAX_WORKBOOK_BYTES, "bytes")
    try:
        with path.open("rb") as file:
            # Real sheets unpack to about ten times their size.
            limit = min(max(100 * size, MAX_WORKBOOK_BYTES), 10 * MAX_WORKBOOK_BYTES)
            unpacked = sum(part.file_size for part in ZipFile(file).infolist())
            check_limit(path, unpacked, limit, "bytes when unpacked")
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            for page in book.worksheets:
                page.reset_dimensions()  # some writers state a wrong size, which would cut the table short
            title = _choose_sheet({page.title: page for page in book.worksheets}, options.sheet)
            width = area = length = 0
            for line, values in enumerate(book[title].values, start=1):
                check_limit(path, line, 2**20, "rows")
                check_limit(path, area := area + len(values), MAX_SHEET_AREA, "cells with the formatted ones")
                if filled := len(values) - values.count(None):
                    if sum(value is not None for value in values[:width]) < filled:
                        width = max(place for place, value in enumerate(values, 1) if value is not None)
                    cells = ["" if one is None else spell(one, options.decimal) for one in values[:width]]
                    check_limit(path, line * width, MAX_CELLS, "cells")
                    check_limit(path, length := length + sum(map(len, cells)), MAX_TEXT_BYTES, "characters")
                    rows[line] = cells
    except InputError:
        raise
    except (BadZipFile, DeflateError, LookupError, OSError, SyntaxError, TypeError, ValueError) as error:
        raise InputError(f"{path.name} is not a readable xlsx workbook. Save it again, or as CSV.") from error
    if options.sheet is None and len(book.worksheets) > 1:
        note(f"Read the sheet {title!r}. For another, set task.sheet.")
    for line in range(1, max(rows, default=0) + 1):
        yield Row(line, (rows.pop(line, []) + [""] * width)[:width])


def _choose_sheet(pages: Mapping[str, Any], wanted: str | None) -> str:
    """The named sheet, or the only visible one with a table; a page of remarks has one column."""
    if wanted is None:
        ranks = {}
        for title, page in pages.items():
            filled = [len(row) - row.count(None) for row in islice(page.values, SAMPLE_ROWS)]
            ranks[title] = page.sheet_state == "visible", sum(n > 1 for n in filled) > 1, any(filled)
        titles = [title for title, rank in ranks.items() if rank == max(ranks.values())]
        if not any(has_cells for _, _, has_cells in ranks.values()) and len(pages) > 1:
            raise InputError("The workbook is empty.")
    else:
        titles = list(match_names([str(wanted)], list(pages)).values())
    if len(titles) != 1:
        raise InputError(f"Set task.sheet to one of the workbook's sheets: {listing(pages)}.")
    return titles[0]


def text_rows(path: Path, options: ReadOptions, whole: bool) -> tuple[Iterator[Row], str]:
    """The rows, which are read as they are asked for, and the separator between their cells."""
    check_limit(path, path.stat().st_size * whole, MAX_TEXT_BYTES, "bytes")
    lines = _lines(path, options)
    skipped = sum(1 for _ in islice(lines, options.skip_rows or 0))
    head = list(islice(lines, 2 * SAMPLE_ROWS))
    separator = {"tab": "\t", "space": " "}.get(options.separator or "", options.separator)
    if head and (stated := re.fullmatch(r'"?sep=(.)"?\n', head[0], re.IGNORECASE)):  # Excel's convention
        separator, head[0] = separator or stated[1], "\n"
    separator = separator or _find_separator(head)
    if whole and separator != " ":
        check_limit(path, path.read_bytes().count(separator.encode()), MAX_CELLS, "cells")
    return _split(path, chain(head, lines), separator, skipped), separator


def _lines(path: Path, options: ReadOptions) -> Iterator[str]:
    encoding = options.encoding
    try:
        if encoding == ReadOptions.encoding:
            with path.open("rb") as raw:
                encoding = json.detect_encoding(raw.read(4))  # it tells the forms of Unicode apart
        with path.open(encoding=encoding) as file:
            while line := file.readline(MAX_ROW_LENGTH + 1):
                if "\0" in line:
                    raise UnicodeError
                check_limit(path, len(line), MAX_ROW_LENGTH, "characters in a line")
                yield line
    except UnicodeError as error:
        raise InputError(
            f"{path.name} is not {encoding.removesuffix('-sig')} text, or has NUL characters. "
            "Set task.encoding, for example to cp1252."
        ) from error
    except LookupError as error:
        raise InputError(f"task.encoding={encoding} is not a known encoding.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _split(path: Path, lines: Iterable[str], separator: str, skipped: int) -> Iterator[Row]:
    if separator == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    # The reader takes an open quote to run to the end of the file, where it swallows this last line.
    reader = csv.reader(chain(lines, ["\0"]), delimiter=separator, skipinitialspace=True)
    line = skipped + 1
    with suppress(csv.Error):
        for cells in reader:
            if cells and cells[-1][-1:] == "\0":
                if cells == ["\0"] and skipped + reader.line_num == line:
                    return
                break
            if max(map(len, cells), default=0) > MAX_CELL_LENGTH:
                break
            check_limit(path, len(cells), MAX_COLUMNS, "columns")
            yield Row(line, cells)
            line = skipped + reader.line_num + 1
    raise InputError(
        f"{path.name} has an unmatched quote near line {line}, or a cell of over "
        f"{MAX_CELL_LENGTH:,} characters. Correct the file."
    )


def _find_separator(lines: list[str]) -> str:
    """The first mark that cuts most rows into the same number of cells, or else cuts most rows at all."""
    sample = [line for line in lines if line.strip() and line[0] != "#"]
    numbers = [line.strip() for line in sample[1:]]
    if numbers and "," not in sample[0] and all(" " not in text and is_number(text) for text in numbers):
        return ";"  # one column, in which any commas are part of the numbers
    cut = {}
    for separator in (*_SEPARATORS, " "):
        widths: Counter[int] = Counter()
        with suppress(csv.Error):
            widths.update(map(len, csv.reader(sample, delimiter=separator, skipinitialspace=True)))
        shares = [count / widths.total() for width, count in widths.items() if width > 1]
        if separator != " " and max(shares, default=0) >= 0.9:
            return separator
        cut[separator] = sum(shares) if separator != " " else max(shares, default=0)
    best = max(_SEPARATORS, key=lambda mark: min(cut[mark], 0.5))
    return " " if cut[best] < 0.5 < cut[" "] else best if cut[best] > 0.25 else ","
