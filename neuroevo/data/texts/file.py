"""The texts of a file: its lines, or one or two columns of a table."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import fields
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from neuroevo.core.errors import InputError
from neuroevo.data.tables.names import find_column, fold, listing
from neuroevo.data.tables.options import ReadOptions, as_list
from neuroevo.data.texts.columns import ID_NAMES, column_names, text_candidates, undoubted_columns
from neuroevo.data.texts.delimited import delimited_records
from neuroevo.data.texts.header import SAMPLE_ROWS, Record, named_records
from neuroevo.data.texts.json_records import flattened, json_records, starts_as_json
from neuroevo.data.texts.lines import lines_of

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
UNREAD_SUFFIXES = (".xls", ".xlsb", ".ods", ".numbers", ".zip", ".gz", ".bz2", ".xz", ".arrow", ".feather")
USUAL_NAMES = ("text", "texts", "sentence", "sentences", "label", "id")
READING = ("column", "header", "skip_rows", "separator", "encoding", "sheet")  # the settings of `TextFile`
NO_SEPARATOR = "none"  # as task.separator: every line is a text, whatever it looks like

ColumnKeys = str | int | Sequence[str | int] | None


class TextRow(NamedTuple):
    id: Any  # the line number from 1; in a table, the cell of its id column, or else the row number from 0
    text: str | list[str]  # a list is a pair
    group: str | None = None


class TextFile:
    """A file of texts, which is read anew, a row at a time, whenever it is iterated.

    Args:
        path: plain lines, or a CSV, TSV, JSON, JSON Lines, Parquet or xlsx file.
        column: the name or position of the texts' column, or of two for pairs. None: the only candidate.
        usual: the columns that a run was fitted on, which are the default if the file has them.
        group: the column whose value each row brings along, for `split.group`.
        reading: the other settings in `READING`, which are fields of `ReadOptions`.
    """

    def __init__(
        self,
        path: str | Path,
        column: ColumnKeys = None,
        *,
        usual: Sequence[str] = (),
        group: str | int | None = None,
        **reading: Any,
    ) -> None:
        self.path = Path(path).expanduser()
        if not self.path.is_file():
            raise InputError(f"There is no file {self.path}. Name a file of texts, such as a .txt or a .csv.")
        wanted = as_list(column)
        if len(wanted) > 2:
            raise InputError("task.column takes one column, or two for pairs, as in [premise,hypothesis].")
        self._only_lines = reading.get("separator") == NO_SEPARATOR
        self._options = ReadOptions(**(reading | {"separator": None} if self._only_lines else reading))
        self._known = [str(name) for name in (*wanted, *usual, *as_list(group))]
        self.left_out = 0  # rows without a text, in the last pass
        self._id: str | None = None
        self._group: str | None = None
        self.columns: list[str] = []  # empty for plain lines

        if (records := self._records()) is not None:
            self._choose_columns(list(islice(records, SAMPLE_ROWS)), wanted, usual, group)
        elif wanted or group is not None:
            raise InputError(
                f"{self.path.name} was read as lines of text, and has no column for "
                f"{'task.column' if wanted else 'split.group'}. If it is a table, set task.separator."
            )
        if len(usual) == 2 and len(self.columns) < 2 and not wanted:
            raise InputError(
                f"This run was fitted on pairs of texts, from the columns {listing(usual)}. Give a table "
                "with those, or name its own in task.column=[FIRST,SECOND]."
            )

    def _records(self) -> Iterator[Record] | None:
        return None if self._only_lines else _records_of(self.path, self._options, self._known)

    def _choose_columns(
        self, sample: list[Record], wanted: list[Any], usual: Sequence[str], group: str | int | None
    ) -> None:
        if not (names := column_names(sample)):
            raise InputError(f"There is no text in {self.path}.")
        chosen = [find_column(key, names, "task.column") for key in wanted] or undoubted_columns(
            sample, usual
        )
        if not chosen:
            raise InputError(
                f"Which column of {self.path.name} holds the texts? Set task.column to one of "
                f"{listing(text_candidates(sample) or names)}, or to [FIRST,SECOND] for pairs."
            )
        self.columns = chosen
        self._id = next((name for name in names if fold(name) in ID_NAMES and name not in chosen), None)
        self._group = None if group is None else find_column(group, names, "split.group")

    def __iter__(self) -> Iterator[TextRow]:
        records = self._records()
        rows = self._lines() if records is None else self._cells(records)
        self.left_out = 0
        if (first := next(rows, None)) is None:
            raise InputError(f"There is no text in {self.path}. Check task.column.")
        return chain([first], rows)

    def _lines(self) -> Iterator[TextRow]:
        previous = self._options.skip_rows or 0
        for number, text in lines_of(self.path, self._options.encoding):
            if number > previous:
                self.left_out += number - previous - 1
                previous = number
                yield TextRow(number, text)

    def _cells(self, records: Iterator[Record]) -> Iterator[TextRow]:
        for number, record in enumerate(records):
            texts = [self._cell(record, name, number) for name in self.columns]
            if not "".join(texts).strip():
                self.left_out += 1
                continue
            group = self._group and self._cell(record, self._group, number).strip()
            if self._group and not group:
                raise InputError(f"Row {number} of {self.path.name} has no {self._group!r}, for split.group.")
            own_id = self._cell(record, self._id, number).strip() if self._id else number
            yield TextRow(own_id, texts if len(texts) == 2 else texts[0], group)

    def _cell(self, record: Record, name: str, number: int) -> str:
        cell = record.get(name)
        if isinstance(cell, list | bytes | np.ndarray):
            raise InputError(
                f"Row {number} of {self.path.name} has {cell!r:.40} in {name!r}, which is not a text. "
                "Check task.column."
            )
        return "" if cell is None or cell != cell else str(cell)  # JSON may hold NaN

    def columns_note(self) -> str:
        """Return a sentence that says which columns are read."""
        columns = " and ".join(map(repr, self.columns))
        return f"Read the column{'s' * (len(self.columns) > 1)} {columns} of {self.path.name}."

    def left_out_note(self) -> str:
        """Return a sentence that says how many rows had no text."""
        return f"Left out {self.left_out:,} {'row(s) without a text' if self.columns else 'blank line(s)'}."


def _records_of(path: Path, options: ReadOptions, known: Collection[str]) -> Iterator[Record] | None:
    """Return the file's records, each a dict by column name, or None if it is plain lines of text.

    `known` holds the names of columns that the caller expects, which mark the header.
    """
    suffix = path.suffix.lower()
    if suffix in UNREAD_SUFFIXES:
        raise InputError(f"{path.name}: {suffix} files are not read. Save it as CSV, JSON Lines or Parquet.")
    if suffix in (".parquet", ".pq"):
        _check_applies(path, options)
        from neuroevo.data.tables.files import parquet_frames  # pandas is slow to import

        frames = (frame.astype(object).where(frame.notna(), None) for frame in parquet_frames(path, False))
        return (flattened(record) for frame in frames for record in frame.to_dict("records"))
    names = {fold(name) for name in (*known, *USUAL_NAMES) if not name.isdecimal()}
    if suffix in (".xlsx", ".xlsm"):
        from neuroevo.data.tables.files import workbook_rows

        _check_applies(path, options, "header", "skip_rows", "sheet")
        rows = workbook_rows(path, options, lambda note: None)
        return named_records(path, islice(rows, options.skip_rows, None), options.header, names)
    if suffix in JSON_SUFFIXES or starts_as_json(path, options.encoding):
        _check_applies(path, options, "encoding")
        return json_records(path, options.encoding)
    _check_applies(path, options, "header", "skip_rows", "separator", "encoding")
    return delimited_records(path, options, names)


def _check_applies(path: Path, options: ReadOptions, *used: str) -> None:
    for field in fields(options):
        if field.name not in used and getattr(options, field.name) != field.default:
            raise InputError(f"task.{field.name} does not apply to a file such as {path.name}. Remove it.")
