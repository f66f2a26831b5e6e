"""Reading a table file of any format into pandas, in chunks or whole. Nothing here imports torch."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from neuroevo.core.errors import InputError
from neuroevo.data.tables import files
from neuroevo.data.tables.columns import ColumnParser, ColumnType
from neuroevo.data.tables.delimited import table_rows
from neuroevo.data.tables.names import unique_names
from neuroevo.data.tables.options import ReadOptions
from neuroevo.data.tables.structure import Notes, TableLayout


@dataclass(frozen=True)
class Cells:
    """Rows whose cells are not yet parsed. A bad value in a column that is never used is then no error."""

    frame: pd.DataFrame  # indexed by line; a column without a name has the name ""
    numbers: np.ndarray  # [rows]: the number of each row in the file, from 0
    header: bool = True
    separator: str | None = None  # None if it is not a text file

    def named(self, trim: bool) -> pd.DataFrame:
        """Return the frame with a unique name for each column. Without a header, they are "0", "1" and so on.

        `trim` drops the empty columns that have no name. Without a header, it drops only those at the edges.
        """
        used = np.array([bool(str(name).strip()) or not trim for name in self.frame.columns])
        used[~used] = (self.frame.loc[:, ~used].to_numpy() != "").any(axis=0)
        if self.header:
            return self.frame.set_axis(unique_names(self.frame.columns), axis=1).loc[:, used]
        used = np.maximum.accumulate(used) & np.maximum.accumulate(used[::-1])[::-1]
        return self.frame.loc[:, used].set_axis(list(map(str, range(used.sum()))), axis=1)


def read_table(
    path: str | Path, types: Mapping[str, ColumnType] | None = None, **options: Any
) -> pd.DataFrame:
    """Read a text, xlsx or Parquet table, and parse each column as numbers, dates or categories.

    Args:
        types: the types of some columns, by name. The type of any other column is inferred from its cells.
        options: fields of `ReadOptions`.
    """
    settings = ReadOptions(**options)
    cells = read_cells(path, settings, types or (), Notes())
    parser = ColumnParser(types or {}, settings, cells.separator)
    return parser.parse(cells.named(trim=True)).reset_index(drop=True)


def read_cells(path: str | Path, options: ReadOptions, known: Collection[str], notes: Notes) -> Cells:
    """Read the whole table into memory, within the size limits. The arguments are those of `read_chunks`."""
    chunks = []
    n_cells = 0
    for chunk in read_chunks(path, options, known, notes, whole=True):
        n_cells += chunk.frame.size
        files.check_limit(Path(path), n_cells, files.MAX_CELLS, "cells")
        chunks.append(chunk)
    frame = pd.concat([chunk.frame for chunk in chunks])
    return replace(chunks[0], frame=frame, numbers=np.concatenate([chunk.numbers for chunk in chunks]))


def read_chunks(
    path: str | Path,
    options: ReadOptions,
    known: Collection[str],
    notes: Notes,
    *,
    whole: bool = False,
    keep_empty: bool = False,
) -> Iterator[Cells]:
    """Yield the rows of a table file in chunks.

    Args:
        known: column names that the caller expects. They help to find the header.
        notes: receives what was skipped or decided.
        whole: whether the caller keeps all chunks in memory, so that the limits on the total size apply.
        keep_empty: whether a line that holds only separators is a row of missing values.
    """
    path = Path(path).expanduser()
    file_format = files.format_of(path)
    if file_format == "json":
        raise InputError(f"{path.name}: JSON is not read as a table. Save the table as CSV, xlsx or Parquet.")
    if not path.stat().st_size:
        raise InputError(f"{path.name} is empty.")
    files.check_settings(path, file_format, options)
    if file_format == "parquet":
        yield from (Cells(frame, frame.index.to_numpy()) for frame in files.parquet_frames(path, whole))
        return
    separator = None
    if file_format == "workbook":
        all_rows = files.workbook_rows(path, options, notes.add)
    else:
        all_rows, separator = table_rows(path, options, whole)
    layout = TableLayout(all_rows, options, known)
    for rows, numbers in layout.chunks(notes, keep_empty, files.CHUNK_SIZE):
        grid = np.array([row.cells for row in rows], dtype=object)
        lines = pd.Index([row.line for row in rows], name="line")
        frame = pd.DataFrame(grid, lines, layout.names, dtype=object)
        yield Cells(frame, np.array(numbers), layout.header, separator)
