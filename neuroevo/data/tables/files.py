"""The formats of table files, the limits on their size, and the readers of Parquet and xlsx.

Each limit is checked before the memory or the time is spent. `delimited` reads the text formats.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from zipfile import BadZipFile, ZipFile
from zlib import error as DeflateError

from neuroevo.core.errors import InputError
from neuroevo.data.tables.names import listing, match_names
from neuroevo.data.tables.numbers import cell_text
from neuroevo.data.tables.options import ReadOptions

if TYPE_CHECKING:
    import pandas as pd

MAX_TEXT_BYTES = 100_000_000
MAX_WORKBOOK_BYTES = 20_000_000
MAX_UNPACKED_BYTES = 1_000_000_000  # of a Parquet file
MAX_SHEET_AREA = 1_000_000_000  # cells of a sheet, including the empty ones that have a format
MAX_CELLS = 25_000_000
MAX_COLUMNS = 20_000
MAX_ROW_LENGTH = 2_000_000
MAX_CELL_LENGTH = 131_072  # `csv` has such a limit too, but any library in the process may raise it
CHUNK_SIZE = 4_000_000  # characters, or bytes, of the rows that are converted at once
SAMPLE_ROWS = 200  # the first rows, from which the layout of a file is detected

_SUFFIXES = {
    "parquet": (".parquet", ".pq"),
    "workbook": (".xlsx", ".xlsm"),
    "json": (".json", ".jsonl", ".ndjson"),
}
_UNSUPPORTED = (".xls", ".xlsb", ".ods", ".numbers", ".arff", ".arrow", ".feather")
_COMPRESSED = (".zip", ".gz", ".bz2", ".xz")
# The settings of `ReadOptions` that only some formats have.
_SETTINGS = {
    "parquet": (),
    "workbook": ("header", "skip_rows", "sheet"),
    "json": ("encoding",),
    "text": ("header", "skip_rows", "separator", "encoding"),
}


class Row(NamedTuple):
    """The cells of one row of a file, and the line on which the row starts."""

    line: int  # from 1, as an editor or a spreadsheet shows it
    cells: list[str]


def format_of(path: Path) -> str:
    """Return "parquet", "workbook", "json" or "text", by the suffix. Refuse a file that cannot be read."""
    if not path.is_file():
        raise InputError(f"{path} is a folder, not a file." if path.is_dir() else f"There is no file {path}.")
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED + _COMPRESSED:
        raise InputError(f"{path.name}: {suffix} files are not read. Save the table as CSV, xlsx or Parquet.")
    return next((name for name, suffixes in _SUFFIXES.items() if suffix in suffixes), "text")


def check_settings(path: Path, file_format: str, options: ReadOptions) -> None:
    """Refuse a setting that would have no effect on a file of this format."""
    for name in (*_SETTINGS["text"], "sheet"):
        if name not in _SETTINGS[file_format] and getattr(options, name) != getattr(ReadOptions, name):
            raise InputError(f"task.{name} does not apply to a file such as {path.name}. Remove it.")


def check_limit(path: Path, amount: float, limit: int, unit: str) -> None:
    """Refuse the file if `amount` is above `limit`. `unit` says what was counted, such as "cells"."""
    if amount > limit:
        raise InputError(f"{path.name} has over {limit:,} {unit}, the limit. Use fewer rows or columns.")


def parquet_frames(path: Path, whole: bool) -> Iterator["pd.DataFrame"]:
    """Yield the rows of a Parquet file in chunks, indexed by row number.

    `whole` says that the caller keeps all chunks in memory. The limits on the total size apply only then.
    """
    import pandas as pd  # slow to import, and not needed for a file of plain texts
    import pyarrow.compute
    import pyarrow.parquet

    pd.io.parquet.get_engine("pyarrow")  # this registers pandas' own types, such as periods
    try:
        meta = pyarrow.parquet.read_metadata(path)
        if not meta.num_rows or not meta.num_columns:
            raise InputError(f"{path.name} is empty.")
        check_limit(path, meta.num_columns, MAX_COLUMNS, "columns")
        groups = map(meta.row_group, range(meta.num_row_groups))
        parts = [group.column(position) for group in groups for position in range(meta.num_columns)]
        n_values = sum(part.num_values for part in parts)  # each item of a list counts
        unpacked = sum(part.total_uncompressed_size for part in parts)
        row_length = max(1, (unpacked + 4 * n_values) // meta.num_rows)
        check_limit(path, row_length, MAX_ROW_LENGTH, "bytes in a row")
        check_limit(path, n_values if whole else 0, MAX_CELLS, "cells")
        check_limit(path, unpacked if whole else 0, MAX_UNPACKED_BYTES, "bytes when unpacked")
        schema = meta.schema.to_arrow_schema()
        # A long text that the file stores once must not be duplicated in memory for each of its rows.
        shared = {field.name for field in schema if str(field.type).endswith(("string", "binary"))}
        shared -= {part.path_in_schema for part in parts if not part.has_dictionary_page}
        # To the user, a named index (often the date) is a column. Of a range, pandas stores only the ends.
        index = (schema.pandas_metadata or {}).get("index_columns", ())
        ranges = [level for level in index if type(level) is dict and level["name"] is not None]
        first = [name for name in schema.names if name in index and not name.startswith("__index_level_")]
        names = list(dict.fromkeys(first + [name for name in schema.names if name not in index]))
        n_read = 0
        with pyarrow.parquet.ParquetFile(
            path, read_dictionary=list(shared), buffer_size=2**16, pre_buffer=False
        ) as file:
            for batch in file.iter_batches(max(1, CHUNK_SIZE // row_length)):
                for column in batch.columns:
                    if whole and isinstance(column, pyarrow.DictionaryArray):
                        lengths = pyarrow.compute.binary_length(column.dictionary).take(column.indices)
                        unpacked += pyarrow.compute.sum(lengths, min_count=0).as_py()
                        check_limit(path, unpacked, MAX_UNPACKED_BYTES, "bytes when unpacked")
                frame = batch.to_pandas(integer_object_nulls=True, ignore_metadata=True)[names]
                frame.index = pd.RangeIndex(n_read, n_read + len(frame))
                n_read += len(frame)
                for level in ranges:
                    if level["name"] not in schema.names:
                        frame.insert(0, level["name"], level["start"] + level["step"] * frame.index)
                yield frame.astype(dict.fromkeys(shared & set(frame.columns), object))
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path.name} is not a readable Parquet file: {error}") from error


def workbook_rows(path: Path, options: ReadOptions, note: Callable[[str], object]) -> Iterator[Row]:
    """Yield the rows of one sheet of an xlsx workbook as text, all of the same width.

    If the workbook has several sheets, `note` is called with a message that names the chosen one.
    """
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
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # some programs write a wrong size, which would cut the table short
            title = _choose_sheet({sheet.title: sheet for sheet in book.worksheets}, options.sheet)
            width = area = length = 0
            for line, values in enumerate(book[title].values, start=1):
                area += len(values)
                check_limit(path, line, 2**20, "rows")
                check_limit(path, area, MAX_SHEET_AREA, "cells, including empty cells with a format")
                if n_filled := len(values) - values.count(None):
                    if sum(value is not None for value in values[:width]) < n_filled:
                        width = max(column for column, value in enumerate(values, 1) if value is not None)
                    check_limit(path, line * width, MAX_CELLS, "cells")
                    rows[line] = [cell_text(value, options.decimal) for value in values[:width]]
                    length += sum(map(len, rows[line]))
                    check_limit(path, length, MAX_TEXT_BYTES, "characters")
    except InputError:
        raise
    except (BadZipFile, DeflateError, LookupError, OSError, SyntaxError, TypeError, ValueError) as error:
        raise InputError(f"{path.name} is not a readable xlsx workbook. Save it again, or as CSV.") from error
    if options.sheet is None and len(book.worksheets) > 1:
        note(f"Read the sheet {title!r}. To read another, set task.sheet.")
    for line in range(1, max(rows, default=0) + 1):
        yield Row(line, (rows.pop(line, []) + [""] * width)[:width])


def _choose_sheet(sheets: Mapping[str, Any], wanted: str | None) -> str:
    """Return the title of the wanted sheet, or else of the only visible sheet that holds a table."""
    if wanted is None:
        ranks = {}
        for title, sheet in sheets.items():
            n_filled = [len(row) - row.count(None) for row in islice(sheet.values, SAMPLE_ROWS)]
            has_table = sum(count > 1 for count in n_filled) > 1  # a sheet of remarks has one column
            ranks[title] = (sheet.sheet_state == "visible", has_table, any(n_filled))
        titles = [title for title, rank in ranks.items() if rank == max(ranks.values())]
        if not any(has_cells for _, _, has_cells in ranks.values()) and len(sheets) > 1:
            raise InputError("The workbook is empty.")
    else:
        titles = list(match_names([str(wanted)], list(sheets)).values())
    if len(titles) != 1:
        raise InputError(f"Set task.sheet to one of the workbook's sheets: {listing(sheets)}.")
    return titles[0]
