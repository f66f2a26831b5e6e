"""Reading a table file of any format, in chunks or whole. Nothing here imports torch."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from neuroevo.core.errors import InputError
from neuroevo.data.tables import files
from neuroevo.data.tables.columns import ColumnType, Typer
from neuroevo.data.tables.options import ReadOptions
from neuroevo.data.tables.structure import Notes, TableLayout

_UNREAD = (".xls", ".xlsb", ".ods", ".numbers", ".json", ".jsonl", ".arff", ".zip", ".gz", ".bz2", ".xz")


@dataclass(frozen=True)
class Cells:
    """Rows that are not yet typed, so that a column which nobody uses cannot get the file refused."""

    frame: pd.DataFrame  # indexed by line; "" names a column without a name
    numbers: np.ndarray  # each row's number in the file, from 0
    header: bool = True
    separator: str | None = None  # None: not a text file

    def named(self, trim: bool) -> pd.DataFrame:
        """Empty and repeated names are completed as pandas does it, so that a user's own frame matches.

        `trim` drops the margins: empty columns without a name, or without a header those at the edges.
        """
        titles = [" ".join(str(title).split()) for title in self.frame.columns]
        used = np.array([bool(title) or not trim for title in titles])
        used[~used] = (self.frame.loc[:, ~used].to_numpy() != "").any(axis=0)
        if not self.header:
            used = np.maximum.accumulate(used) & np.maximum.accumulate(used[::-1])[::-1]
            return self.frame.loc[:, used].set_axis(list(map(str, range(used.sum()))), axis=1)
        names: dict[str, None] = {}
        for position, title in enumerate(titles):
            name, repeats = title or f"Unnamed: {position}", 0
            while name in names:
                name = f"{title}.{(repeats := repeats + 1)}"
            names[name] = None
        return self.frame.set_axis(list(names), axis=1).loc[:, used]


def read_table(
    path: str | Path, types: Mapping[str, ColumnType] | None = None, **options: Any
) -> pd.DataFrame:
    """The typed columns of a text, xlsx or Parquet table. `options` are the fields of `ReadOptions`.

    Without a header the columns are named "0", "1" and so on. `types` overrides what their cells suggest.
    """
    settings = ReadOptions(**options)
    cells = read_cells(path, settings, types or (), Notes())
    return Typer(types or {}, settings, cells.separator).typed(cells.named(trim=True)).reset_index(drop=True)


def read_cells(path: str | Path, options: ReadOptions, known: Collection[str], notes: Notes) -> Cells:
    """The whole table, within the limits of one that is held in memory."""
    chunks, size = [], 0
    for chunk in read_chunks(path, options, known, notes, whole=True):
        files.check_limit(Path(path), size := size + chunk.frame.size, files.MAX_CELLS, "cells")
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
    """`known` holds names that mark the header. `keep_empty` takes a line of bare separators for a row."""
    path = Path(path).expanduser()
    suffix = path.suffix.lower()
    if not path.is_file():
        raise InputError(
            f"{path} is a folder, not a table." if path.is_dir() else f"There is no file {path}."
        )
    if suffix in _UNREAD:
        raise InputError(f"{path.name}: {suffix} files are not read. Save the table as CSV, xlsx or Parquet.")
    if not path.stat().st_size:
        raise InputError(f"{path.name} is empty.")

    if suffix in (".parquet", ".pq"):
        _refuse_unused(path, options, "header", "skip_rows", "separator", "encoding", "sheet")
        yield from (Cells(frame, frame.index.to_numpy()) for frame in files.parquet_frames(path, whole))
        return
    if suffix in (".xlsx", ".xlsm"):
        _refuse_unused(path, options, "separator", "encoding")
        rows, separator = files.workbook_rows(path, options, notes.add), None
    else:
        _refuse_unused(path, options, "sheet")
        rows, separator = files.text_rows(path, options, whole)
    layout = TableLayout(rows, options, known)
    for frame, numbers in layout.frames(notes, keep_empty):
        yield Cells(frame, numbers, layout.header, separator)


def _refuse_unused(path: Path, options: ReadOptions, *names: str) -> None:
    for name in names:
        if getattr(options, name) != getattr(ReadOptions, name):
            raise InputError(f"task.{name} does not apply to a file such as {path.name}. Remove it.")
