"""Telling a CSV or TSV file from plain lines, and reading its cells.

The reader in `data.tables` trims cells, and takes some lines for comments or totals. That suits numbers, but
a text must reach the model exactly as it was written.
"""

import csv
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from neuroevo.core.errors import InputError
from neuroevo.data.preprocessors import MAX_CHARACTERS
from neuroevo.data.tables.names import fold
from neuroevo.data.tables.options import ReadOptions
from neuroevo.data.texts.header import (
    SAMPLE_ROWS,
    TITLE_ROWS,
    NumberedRow,
    Record,
    is_name,
    named_records,
    usual_width,
)
from neuroevo.data.texts.lines import raw_lines

SEPARATORS = ("\t", ";", "|", ",")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab")


class Dialect(NamedTuple):
    """Arguments of `csv.reader`."""

    delimiter: str
    quoting: int = csv.QUOTE_MINIMAL
    skipinitialspace: bool = False


def delimited_records(path: Path, options: ReadOptions, names: Collection[str]) -> Iterator[Record] | None:
    """Return the file's records, or None if it is plain lines. `names`, in folded form, mark a header."""
    first = next(raw_lines(path, options.encoding), "")
    excel = re.fullmatch(r'"?sep=(.)"?\s*', first, re.IGNORECASE)
    skipped = options.skip_rows or int(bool(excel))
    stated = {"tab": "\t", "space": " "}.get(options.separator or "", options.separator)
    stated = stated or (excel[1] if excel else None)
    is_table = bool(stated) or options.header is not None or path.suffix.lower() in TABLE_SUFFIXES

    def lines() -> Iterator[str]:
        return islice(raw_lines(path, options.encoding), skipped, None)

    def named(dialect: Dialect | None) -> Iterator[Record]:
        if dialect:
            rows = _rows(path, lines(), dialect, skipped)
        else:
            rows = ((number, [line.rstrip("\r\n")]) for number, line in enumerate(lines(), skipped + 1))
        return named_records(path, rows, options.header, names)

    head = list(islice(lines(), 5 * SAMPLE_ROWS))
    samples = {separator: _sample(head, separator) for separator in ([stated] if stated else SEPARATORS)}
    wide = {separator: sample for separator, sample in samples.items() if usual_width(sample) > 1}
    fitting = [mark for mark, sample in wide.items() if stated or _has_known_header(sample, names)]
    fitting += [mark for mark, sample in wide.items() if _has_columns(sample, mark, is_table)]
    if fitting:
        return named(_dialect(lines(), fitting[0], samples[fitting[0]]))

    top = next((line.strip().strip('"') for line in head if line.strip()), "")
    if not (is_table or fold(top) in names):
        return None
    # One column. Its writer has quoted the cells that hold its separator, unless it just wrote lines.
    single = [separator for separator, sample in samples.items() if all(len(row) == 1 for row in sample)]
    if single and _is_well_quoted(lines(), single[0]):
        return named(Dialect(single[0]))
    return named(None) if fold(top) in names or options.header is not None or is_name(top) else None


def _sample(lines: Sequence[str], separator: str) -> list[list[str]]:
    """The first rows that are not empty. A stray quote in a TSV file must not swallow the others."""
    rows: list[list[str]] = []
    raw = separator == "\t" and not _is_well_quoted(lines, separator, whole=False)
    with suppress(csv.Error):
        reader = csv.reader(lines, delimiter=separator, quoting=csv.QUOTE_NONE if raw else csv.QUOTE_MINIMAL)
        rows.extend(islice((row for row in reader if "".join(row).strip()), SAMPLE_ROWS))
    return rows


def _has_known_header(rows: list[list[str]], names: Collection[str]) -> bool:
    headers = (row for row in rows[:TITLE_ROWS] if len(row) > 1 and all(map(is_name, filter(None, row))))
    return any(fold(cell) in names for row in islice(headers, 3) for cell in row)


def _has_columns(rows: list[list[str]], separator: str, is_table: bool) -> bool:
    """Sentences have commas too, but seldom equally many, and a space follows them."""
    width = usual_width(rows)
    whole = [row for row in rows if len(row) == width]
    if len(whole) < 0.9 * len(rows) - is_table:
        return False
    spaced = sum(row[1].startswith(" ") for row in whole) > len(whole) / 2
    if separator == "\t" or (is_table and not spaced):
        return True
    has_numbers = any(all(re.fullmatch(r"\s*-?[\d.]+", row[at]) for row in whole[1:]) for at in range(width))
    return len(whole) > 2 and (has_numbers or (not spaced and all(map(is_name, filter(None, whole[0])))))


def _is_well_quoted(lines: Iterable[str], separator: str, whole: bool = True) -> bool:
    """Unless they are the `whole` file, the lines may end inside a quoted cell."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    try:
        for _ in csv.reader(lines, delimiter=separator, strict=True):
            pass
    except csv.Error as error:
        return not whole and "end of data" in str(error)
    return True


def _dialect(lines: Iterable[str], separator: str, sample: list[list[str]]) -> Dialect:
    # Many TSV files, such as GLUE's, are written without quoting, so their quotes are part of the text.
    raw = separator == "\t" and not _is_well_quoted(lines, separator)
    # A space belongs to the separator only if every row has it.
    spaced = all(row[1].startswith(" ") for row in sample if len(row) > 1 and row[1])
    return Dialect(separator, csv.QUOTE_NONE if raw else csv.QUOTE_MINIMAL, spaced)


def _rows(path: Path, lines: Iterable[str], dialect: Dialect, skipped: int) -> Iterator[NumberedRow]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    reader = csv.reader(lines, strict=True, **dialect._asdict())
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
