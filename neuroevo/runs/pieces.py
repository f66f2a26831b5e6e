"""A new table in pieces, so that memory does not grow with its length."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain, islice, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from neuroevo.data.tables import files
from neuroevo.data.tables.columns import type_columns
from neuroevo.data.tables.encoding import TableEncoding
from neuroevo.data.tables.names import match_names
from neuroevo.data.tables.options import ReadOptions
from neuroevo.data.tables.reading import read_cells
from neuroevo.data.tables.source import Source
from neuroevo.data.tables.structure import Cells, find_table
from neuroevo.errors import InputError

PIECE_BYTES = 4_000_000  # of text
PIECE_CELLS = 1_000_000  # of Parquet
CONTEXT_LINES = 256  # more than `find_table` looks at to tell titles and the header from data


def pieces_of(path: Path, encoding: TableEncoding, reading: Mapping[str, Any]) -> Iterator[pd.DataFrame]:
    """The rows of `encoding.read(path, **reading)`, in order.

    A workbook is read whole, and so is a forecaster's series, which has to be sorted by time.
    """
    suffix, options = path.suffix.lower(), ReadOptions(**reading)
    if encoding.source.lags or suffix in files.WORKBOOK_SUFFIXES or not path.is_file() or _is_short(path):
        yield encoding.read(path, **reading)
        return
    with TemporaryDirectory() as folder:
        copy = Path(folder, path.name)  # holds one piece, under the name that messages should give
        if suffix in files.PARQUET_SUFFIXES:
            pieces = _parquet_cells(path, copy, options)
        else:
            options = replace(options, encoding=files.text_encoding(path, options))
            pieces = _text_cells(_text_rows(path, copy, options), encoding.source, options)
        yield from _typed(pieces, encoding, options)


def _is_short(path: Path) -> bool:
    """Also true of a file that is not a table, so that the reader of whole files says what is wrong."""
    if path.suffix.lower() not in files.PARQUET_SUFFIXES:
        return path.stat().st_size <= PIECE_BYTES
    import pyarrow.parquet

    try:
        metadata = pyarrow.parquet.read_metadata(path)
    except (pyarrow.ArrowException, OSError):
        return True
    return metadata.num_rows * metadata.num_columns <= PIECE_CELLS


def _parquet_cells(path: Path, copy: Path, options: ReadOptions) -> Iterator[Cells]:
    import pyarrow.parquet

    done = 0
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**16, pre_buffer=False) as file:
            for batch in file.iter_batches(max(1, PIECE_CELLS // file.metadata.num_columns)):
                pyarrow.parquet.write_table(pyarrow.table(batch), copy, use_dictionary=False)
                cells = read_cells(copy, options)
                yield replace(cells, frame=cells.frame.set_axis(range(done, done + len(batch))))
                done += len(batch)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path.name} is not a readable Parquet file: {error}") from error


def _text_rows(path: Path, copy: Path, options: ReadOptions) -> Iterator[tuple[list[files.Row], str]]:
    """Each piece's rows that are not empty, numbered as in the whole file, and their separator."""
    copy.write_text("\n")
    files.check_file(copy)  # refuses formats that are not text by their suffix, before any is decoded
    done = 0
    for text in _texts(path, options):
        copy.write_text(text, encoding=options.encoding)
        files.check_file(copy)
        try:
            rows, separator = files.read_text(copy, options)
        except InputError as error:
            raise InputError(f"After the first {done:,} lines: {error}") if done else error from None
        if rows := [files.Row(done + line, cells) for line, cells in rows if any(cells)]:
            yield rows, separator
        done, options = done + text.count("\n"), replace(options, separator=separator, skip_rows=None)


def _texts(path: Path, options: ReadOptions) -> Iterator[str]:
    try:
        with path.open(encoding=options.encoding) as file:
            while lines := list(islice(file, CONTEXT_LINES + (options.skip_rows or 0))):
                lines += file.readlines(PIECE_BYTES)
                # A quoted cell may span lines. The search is bounded, since a quote may also mean inches.
                quotes = "".join(lines).count('"')
                for line in islice(file, CONTEXT_LINES * (quotes % 2)):
                    lines.append(line)
                    if (quotes := quotes + line.count('"')) % 2 == 0:
                        break
                yield "".join(lines)
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"{path.name} is not {options.encoding.removesuffix('-sig')} text. "
            "Set task.encoding, for example to cp1252."
        ) from error


def _text_cells(
    pieces: Iterator[tuple[list[files.Row], str]], source: Source, options: ReadOptions
) -> Iterator[Cells]:
    """A piece is read between the file's first lines and the next piece's, which are then dropped.

    That way it has the file's header, and a row at its edge is not taken for a title or a footer.
    """
    head: list[files.Row] = []
    for (rows, separator), (following, _) in pairwise(chain(pieces, [([], "")])):
        cells = find_table(head + rows + following[:CONTEXT_LINES], options, source.names, _orders(source))
        yield replace(cells, frame=cells.frame.loc[rows[0].line : rows[-1].line], separator=separator)
        head = head or rows[: CONTEXT_LINES + (options.skip_rows or 0)]
    if not head:
        raise InputError("The table is empty.")


def _typed(pieces: Iterator[Cells], encoding: TableEncoding, options: ReadOptions) -> Iterator[pd.DataFrame]:
    source, done = encoding.source, 0
    types = {column.name: column.type for column in encoding.columns if column.features}
    options = replace(options, missing=source.missing) if options.missing is None else options
    habits = ReadOptions(decimal=source.decimal, day_first=source.day_first)
    for cells in pieces:
        frame = _named(cells, source, options)
        if frame.empty:
            continue
        found = match_names(types, list(frame.columns))
        if len(found) < len(types):
            source.select(frame, types)  # names the columns that are absent
        chosen = frame[list(found.values())].set_axis(list(found), axis=1)
        typed, used = type_columns(chosen, types, options, cells.separator, habits)
        if done:
            _check_same_spelling(habits, used, done)
        identifier = match_names([source.identifier] if source.identifier else [], list(frame.columns))
        ids = frame[identifier.popitem()[1]].to_numpy() if identifier else range(done, done + len(frame))
        yield typed.set_axis(pd.Index(ids))
        habits, done = used, done + len(frame)


def _orders(source: Source) -> dict[int, list[str]]:
    """The columns of a file without a header, by their number."""
    orders = [name for name in source.names if name != source.target], list(source.names)
    return {len(order): order for order in orders}


def _named(cells: Cells, source: Source, options: ReadOptions) -> pd.DataFrame:
    frame, unnamed = cells.frame, source.names == tuple(map(str, range(len(source.names))))
    if cells.header and (not unnamed or set(frame.columns) <= set(source.names)):
        return frame
    if source.header and not unnamed and options.header is None:
        raise InputError(
            "The table has no header, but the training table had one. Add it, "
            "or set task.header=false if the columns are in the same order."
        )
    if (order := _orders(source).get(frame.shape[1])) is None:
        raise InputError(
            f"The table has {frame.shape[1]} columns, which are matched by position. It needs the "
            f"{len(source.names)} of the training table, or those without the target."
        )
    return frame.set_axis(order, axis=1)


def _check_same_spelling(before: ReadOptions, now: ReadOptions, done: int) -> None:
    """Earlier rows are answered already, and a 1,234 or 01/02/2024 among them may have been misread."""
    if now.decimal != before.decimal and (before.decimal, now.decimal) != (None, "point"):
        raise InputError(f"The decimal mark changes after row {done:,}. Set task.decimal=point or comma.")
    if now.day_first != before.day_first and before.day_first is not None:
        raise InputError(f"The date order changes after row {done:,}. Set task.day_first=true or false.")
