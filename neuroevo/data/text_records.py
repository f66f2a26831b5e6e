"""The records of a file that holds texts: plain lines, CSV, TSV, JSON, JSON Lines, Parquet or xlsx.

The readers of `data.tables` trim cells and take lines for comments or totals. A text must reach the model
exactly as it was written, so only their Parquet and workbook readers are used here.
"""

import codecs
import csv
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from neuroevo.core.errors import InputError
from neuroevo.data.preprocessors import MAX_CHARACTERS
from neuroevo.data.tables.names import fold
from neuroevo.data.tables.options import ReadOptions

ENCODING = ReadOptions.encoding
SAMPLE_ROWS, TITLE_ROWS = 200, 20  # from which the layout is told, and among which the header may stand
MAX_JSON_BYTES = 500_000_000  # of a document that is parsed whole
SEPARATORS = ("\t", ";", "|", ",")
TABLE_SUFFIXES, JSON_SUFFIXES = (".csv", ".tsv", ".tab"), (".json", ".jsonl", ".ndjson")
UNREAD_SUFFIXES = (".xls", ".xlsb", ".ods", ".numbers", ".zip", ".gz", ".bz2", ".xz", ".arrow", ".feather")
USUAL_NAMES = ("text", "texts", "sentence", "sentences", "label", "id")

Record = dict[str, Any]
NumberedRow = tuple[int, list[str]]  # a line number and its cells


class Dialect(NamedTuple):
    separator: str
    quoting: int = csv.QUOTE_MINIMAL


def lines_of(path: Path, encoding: str = ENCODING) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank, with its number from 1. The file is never in memory as a whole."""
    found = False
    for number, line in enumerate(_raw_lines(path, encoding), 1):
        if line.strip():
            found = True
            yield number, line.rstrip("\r\n")
    if not found:
        raise InputError(f"There is no text in {path}.")


def _raw_lines(path: Path, encoding: str, limit: int = MAX_CHARACTERS) -> Iterator[str]:
    """With their line endings, which are part of a quoted cell."""
    try:
        with path.open("rb") as raw:
            if encoding == ENCODING and raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
                encoding = "utf-16"
        with path.open(encoding=encoding, newline="") as file:
            for number, line in enumerate(iter(partial(file.readline, limit + 2), ""), 1):
                if "\0" in line:
                    raise UnicodeError
                if len(line.rstrip("\r\n")) > limit:
                    raise InputError(
                        f"Line {number:,} of {path.name} has over {limit:,} characters, the limit. "
                        "Put one input on each line."
                    )
                yield line
    except UnicodeError:
        raise InputError(
            f"{path.name} is not text in {encoding.removesuffix('-sig')}. Save it as UTF-8 text, or name its "
            "encoding, as in task.encoding=utf-16 or task.encoding=cp1252."
        ) from None
    except LookupError:
        raise InputError(f"There is no text encoding {encoding!r}. Check task.encoding.") from None


def records_of(path: Path, options: ReadOptions, known: Collection[str]) -> Iterator[Record] | None:
    """Return the file's records, each a dict by column name, or None if it is plain lines of text.

    `known` holds the names of columns that the caller expects, which mark the header.
    """
    suffix = path.suffix.lower()
    if suffix in UNREAD_SUFFIXES:
        raise InputError(f"{path.name}: {suffix} files are not read. Save it as CSV, JSON Lines or Parquet.")
    if suffix in (".parquet", ".pq"):
        from neuroevo.data.tables.files import parquet_frames  # pandas is slow to import

        frames = (frame.astype(object).where(frame.notna(), None) for frame in parquet_frames(path, False))
        return (_flat(record) for frame in frames for record in frame.to_dict("records"))
    names = {fold(name) for name in (*known, *USUAL_NAMES) if not name.isdecimal()}
    if suffix in (".xlsx", ".xlsm"):
        from neuroevo.data.tables.files import workbook_rows

        rows = workbook_rows(path, options, lambda note: None)
        return _named(path, islice(rows, options.skip_rows, None), options.header, names)
    if suffix in JSON_SUFFIXES or _starts_as_json(path, options.encoding):
        return (_record_of(value) for value in _json_values(path, options.encoding))
    return _delimited(path, options, names)


def _starts_as_json(path: Path, encoding: str) -> bool:
    start = "".join(islice(_raw_lines(path, encoding, MAX_JSON_BYTES), 5))
    return bool(re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', start))


def _json_values(path: Path, encoding: str) -> Iterator[Any]:
    """One value for each record, from JSON Lines or from a single document."""
    numbered = enumerate(_raw_lines(path, encoding, MAX_JSON_BYTES), 1)
    lines = ((number, line) for number, line in numbered if line.strip())
    head = list(islice(lines, 2))
    if len(head) == 2 and _is_json(head[0][1]):
        yield from (_parsed(path, line, number) for number, line in chain(head, lines))
        return
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{path.name} has over {MAX_JSON_BYTES:,} bytes, the limit. Save it as JSON Lines.")
    if head:
        yield from _listed(_parsed(path, "".join(_raw_lines(path, encoding, MAX_JSON_BYTES)), 1))


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _parsed(path: Path, text: str, first_line: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise InputError(f"Line {line:,} of {path.name} is not valid JSON: {error.msg}.") from None
    except RecursionError:
        raise InputError(f"The JSON of {path.name} is nested too deeply to read.") from None


def _listed(document: Any) -> Iterable[Any]:
    """The records of a list, of an object that holds one such list, or of the layouts that pandas writes."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if {"columns", "data"} <= document.keys():
        return (dict(zip(document["columns"], row, strict=False)) for row in document["data"])
    values = list(document.values())
    lists = {name: value for name, value in document.items() if isinstance(value, list)}
    tables = [value for value in lists.values() if value and isinstance(value[0], dict)]
    if len(tables) == 1:
        return tables[0]
    if lists and len(lists) == len(values) and len(set(map(len, values))) == 1:
        return (dict(zip(lists, row, strict=True)) for row in zip(*values, strict=True))
    if values and all(isinstance(value, dict) for value in values):
        if len(values) > len(values[0]) and not all(key.isdecimal() for key in values[0]):
            return values  # by row, and then by column
        return ({name: column.get(row) for name, column in document.items()} for row in values[0])
    if len(values) > SAMPLE_ROWS // 10:  # too many for the fields of one record
        return ({"id": key, "text": value} for key, value in document.items())
    return [document]


def _record_of(value: Any) -> Record:
    if isinstance(value, list):
        return {str(place): cell for place, cell in enumerate(value)}
    return _flat(value) if isinstance(value, dict) else {"text": value}


def _flat(record: dict[Any, Any]) -> Record:
    """A nested field is named as in `review.body`."""
    flat = {}
    for name, value in record.items():
        if isinstance(value, dict):
            flat |= {f"{name}.{inner}": cell for inner, cell in _flat(value).items()}
        else:
            flat[str(name)] = value
    return flat


def _delimited(path: Path, options: ReadOptions, names: Collection[str]) -> Iterator[Record] | None:
    first = next(_raw_lines(path, options.encoding), "")
    excel = re.fullmatch(r'"?sep=(.)"?\s*', first, re.IGNORECASE)
    skipped = options.skip_rows or int(bool(excel))
    stated = {"tab": "\t", "space": " "}.get(options.separator or "", options.separator)
    stated = stated or (excel[1] if excel else None)
    is_table = bool(stated) or options.header is not None or path.suffix.lower() in TABLE_SUFFIXES

    def lines() -> Iterator[str]:
        return islice(_raw_lines(path, options.encoding), skipped, None)

    def named(dialect: Dialect | None) -> Iterator[Record]:
        if dialect:
            rows = _rows(path, lines(), dialect, skipped)
        else:
            rows = ((number, [line.rstrip("\r\n")]) for number, line in enumerate(lines(), skipped + 1))
        return _named(path, rows, options.header, names)

    head = list(islice(lines(), 5 * SAMPLE_ROWS))
    samples = {separator: _sample(head, separator) for separator in ([stated] if stated else SEPARATORS)}
    for test in (_has_known_header, _has_columns):
        for separator, sample in samples.items():
            if _width(sample) > 1 and (stated or test(sample, separator, names, is_table)):
                return named(_dialect(lines(), separator))

    top = next((line.strip().strip('"') for line in head if line.strip()), "")
    if not (is_table or fold(top) in names):
        return None
    # One column. Its writer has quoted the cells that hold its separator, unless it just wrote lines.
    single = [separator for separator, sample in samples.items() if all(len(row) == 1 for row in sample)]
    if single and _is_well_quoted(lines(), single[0]):
        return named(Dialect(single[0]))
    return named(None) if fold(top) in names or options.header is not None or _is_name(top) else None


def _sample(lines: Sequence[str], separator: str) -> list[list[str]]:
    """The first rows that are not empty. A stray quote in a TSV file must not swallow the others."""
    rows: list[list[str]] = []
    raw = separator == "\t" and not _is_well_quoted(lines, separator, whole=False)
    with suppress(csv.Error):
        reader = csv.reader(lines, delimiter=separator, quoting=csv.QUOTE_NONE if raw else csv.QUOTE_MINIMAL)
        rows.extend(islice((row for row in reader if "".join(row).strip()), SAMPLE_ROWS))
    return rows


def _width(rows: Iterable[Sequence[str]]) -> int:
    """The most frequent; of equals, the largest."""
    counts = Counter(map(len, rows))
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _has_known_header(rows: list[list[str]], separator: str, names: Collection[str], is_table: bool) -> bool:
    headers = (row for row in rows[:TITLE_ROWS] if len(row) > 1 and all(map(_is_name, filter(None, row))))
    return any(fold(cell) in names for row in islice(headers, 3) for cell in row)


def _has_columns(rows: list[list[str]], separator: str, names: Collection[str], is_table: bool) -> bool:
    """Sentences have commas too, but seldom equally many, and a space follows them."""
    width = _width(rows)
    whole = [row for row in rows if len(row) == width]
    if len(whole) < 0.9 * len(rows) - is_table:
        return False
    spaced = sum(row[1].startswith(" ") for row in whole) > len(whole) / 2
    if separator == "\t" or (is_table and not spaced):
        return True
    has_numbers = any(all(re.fullmatch(r"\s*-?[\d.]+", row[at]) for row in whole[1:]) for at in range(width))
    return len(whole) > 2 and (has_numbers or (not spaced and all(map(_is_name, filter(None, whole[0])))))


def _is_well_quoted(lines: Iterable[str], separator: str, whole: bool = True) -> bool:
    """Unless they are the `whole` file, the lines may end inside a quoted cell."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    try:
        for _ in csv.reader(lines, delimiter=separator, strict=True):
            pass
    except csv.Error as error:
        return not whole and "end of data" in str(error)
    return True


def _dialect(lines: Iterable[str], separator: str) -> Dialect:
    """Many TSV files, such as GLUE's, are written without quoting, and their quotes are part of the text."""
    raw = separator == "\t" and not _is_well_quoted(lines, separator)
    return Dialect(separator, csv.QUOTE_NONE if raw else csv.QUOTE_MINIMAL)


def _rows(path: Path, lines: Iterable[str], dialect: Dialect, skipped: int) -> Iterator[NumberedRow]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    reader = csv.reader(lines, delimiter=dialect.separator, quoting=dialect.quoting, strict=True)  # type: ignore[arg-type]
    line = skipped + 1
    try:
        for cells in reader:
            yield line, cells
            line = skipped + reader.line_num + 1
    except csv.Error:
        raise InputError(
            f"{path.name} has an unmatched quote near line {line:,}. Correct the file: a quote inside a "
            "quoted cell is written twice."
        ) from None


def _is_name(cell: str) -> bool:
    """Whether it could name a column: a few words that do not end like a sentence."""
    cell = cell.strip()
    return (
        len(cell) <= 40
        and len(cell.split()) <= 3
        and bool(re.search(r"[^\W\d]", cell))
        and cell[-1] not in ".!?。"
    )


def _named(
    path: Path, rows: Iterator[NumberedRow], header: bool | None, names: Collection[str]
) -> Iterator[Record]:
    """The rows below the header, as records. Without a header the columns are "0", "1" and so on."""
    rows = (row for row in rows if len(row[1]) > 1 or "".join(row[1]).strip())
    head = list(islice(rows, SAMPLE_ROWS))
    if not head:
        return
    width = _width(cells for _, cells in head)
    place = _header_place(path, head, header, names)
    titles = [] if place is None else head[place][1]
    columns = _column_names(titles, max(width, len(titles)))
    remark = None
    for line, cells in chain(head[0 if place is None else place + 1 :], rows):
        if cells == titles:
            continue
        if remark is None and len(cells) == 1 < width:
            remark = line  # which is a footer, unless more records follow
        elif len(cells) == 1 < width:
            continue
        elif remark is not None or len(cells) < width or any(cells[len(columns) :]):
            raise InputError(
                f"Line {remark or line:,} of {path.name} has {1 if remark else len(cells)} cell(s) where the "
                f"table has {width}. Put quotes around texts that hold the separator or a line break, or set "
                "task.separator or task.skip_rows."
            )
        else:
            yield dict(zip(columns, cells, strict=False))


def _header_place(
    path: Path, head: Sequence[NumberedRow], header: bool | None, names: Collection[str]
) -> int | None:
    """Where the header is among the first rows, below any titles. None if there is none."""
    if header is False:
        return None
    filled = [[cell for cell in cells if cell.strip()] for _, cells in head]
    usual = _width(filter(None, filled))
    for place, cells in enumerate(filled[:TITLE_ROWS]):
        is_wide = len(cells) >= min(usual, 2)
        if is_wide and any(fold(cell) in names for cell in cells) and all(map(_is_name, cells)):
            return place
    place = next(place for place, cells in enumerate(filled) if len(cells) >= max(usual - 1, min(usual, 2)))
    cells, below = filled[place], filled[place + 1 :]
    if header or cells == list(map(str, range(len(cells)))):  # pandas numbers the columns that lack names
        return place
    repeated = {fold(cell) for row in below for cell in row}
    if not all(_is_name(cell) and fold(cell) not in repeated for cell in cells):
        return None
    if len(cells) == 1 and (
        " " in cells[0].strip() or sum(_is_name(row[0]) for row in below if row) > len(below) / 4
    ):
        raise InputError(
            f"Line {head[place][0]} of {path.name} ({cells[0]}) could be a column's name or a text. "
            "Set task.header=true or false."
        )
    return place


def _column_names(titles: Sequence[str], width: int) -> list[str]:
    """A column whose name is empty or repeated is named by its position."""
    names: list[str] = []
    for place in range(width):
        title = titles[place].strip() if place < len(titles) else ""
        names.append(title if title and title not in names else str(place))
    return names
