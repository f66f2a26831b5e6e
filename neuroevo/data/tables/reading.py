"""Reading a table file: the steps in order. Nothing here imports torch."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from neuroevo.data.tables import files
from neuroevo.data.tables.columns import ColumnType, type_columns
from neuroevo.data.tables.options import ReadOptions
from neuroevo.data.tables.structure import Cells, find_table, unique_names
from neuroevo.errors import InputError


def read_table(
    path: str | Path, types: Mapping[str, ColumnType] | None = None, **options: Any
) -> pd.DataFrame:
    """The typed columns of a text, xlsx or Parquet table. `options` are the fields of `ReadOptions`.

    Without a header the columns are named "0", "1" and so on. `types` overrides what their cells suggest.
    """
    settings = ReadOptions(**options)
    cells = read_cells(path, settings, known=types or ())
    frame, _ = type_columns(cells.frame, types or {}, settings, cells.separator)
    return frame.reset_index(drop=True)


def read_cells(
    path: str | Path, options: ReadOptions, known: Collection[str] = (), widths: Collection[int] = ()
) -> Cells:
    """Stops short of typing, so that a column which nobody uses cannot get the file refused."""
    path = Path(path).expanduser()
    files.check_file(path)
    if path.suffix.lower() in files.PARQUET_SUFFIXES:
        _refuse_unused(path, options, "header", "skip_rows", "separator", "encoding", "sheet")
        frame = files.read_parquet(path)
        if frame.empty:
            raise InputError(f"{path.name} is empty.")
        return Cells(frame=frame.set_axis(unique_names(list(map(str, frame.columns))), axis=1), header=True)
    if path.suffix.lower() in files.WORKBOOK_SUFFIXES:
        _refuse_unused(path, options, "separator", "encoding")
        rows, notes = files.read_workbook(path, options)
        cells = find_table(rows, options, known, widths)
        return replace(cells, notes=(*notes, *cells.notes))
    _refuse_unused(path, options, "sheet")
    rows, separator = files.read_text(path, options)
    return replace(find_table(rows, options, known, widths), separator=separator)


def _refuse_unused(path: Path, options: ReadOptions, *names: str) -> None:
    for name in names:
        if getattr(options, name) != getattr(ReadOptions, name):
            raise InputError(f"task.{name} does not apply to a file such as {path.name}. Remove it.")
