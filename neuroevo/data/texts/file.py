"""Reading the texts of a file: its lines, or one or two columns of a table."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from neuroevo.core.errors import InputError
from neuroevo.data.tables import files
from neuroevo.data.tables.names import find_column, fold, listing, match_names, unique_names
from neuroevo.data.tables.options import ReadOptions, as_list
from neuroevo.data.tables.structure import FOOTER_NOTE, Notes, TableLayout
from neuroevo.data.texts.columns import ID_NAMES, column_names, default_columns, text_candidates
from neuroevo.data.texts.delimited import delimited_rows
from neuroevo.data.texts.json_records import Record, flattened, json_records, starts_as_json
from neuroevo.data.texts.lines import lines_of
from neuroevo.data.texts.queries import QUERY_KEYS, grouped, is_list

USUAL_NAMES = ("text", "texts", "sentence", "sentences", "label", "id")  # a row with one of them is a header
READING = ("column", "header", "skip_rows", "separator", "encoding", "sheet")  # the settings of `TextFile`
QUERY_COLUMNS = (QUERY_KEYS, ("query", "document"))  # the names that need no task.column
NAME_QUERIES = "Name the columns of the queries and of their documents in task.column=[QUERY,DOCUMENT]."
NO_SEPARATOR = "none"  # with this task.separator, every line is a text, whatever it looks like
_CHUNK_CHARACTERS = 50_000  # small, so that a look at the first rows reads little of the file

ColumnKeys = str | int | Sequence[str | int] | None


class TextRow(NamedTuple):
    """One input from a file of texts."""

    id: Any  # the line number from 1; in a table, the cell of its id column, or else the row number from 0
    text: str | list[str]  # a list is a pair of texts
    group: str | None = None


class TextFile:
    """A file of texts. Each iteration reads it again and yields `TextRow`s, so it may be larger than memory.

    Args:
        path: plain lines, or a CSV, TSV, JSON, JSON Lines, Parquet or xlsx file.
        column: the name or position of the column of texts, or two of them for pairs. With None, the only
            column that could hold texts is read.
        usual: the columns that a run was fitted on. They are the default if the file has them.
        group: the column that `split.group` names.
        has_queries: whether the two columns hold the queries of a ranking and their documents. A row's text
            is then the query and the list of its documents.
        reading: the other settings in `READING`, which are fields of `ReadOptions`.

    Attributes:
        columns: the names of the columns that are read. It is empty for plain lines.
        left_out: the number of rows without a text, in the last iteration.
    """

    def __init__(
        self,
        path: str | Path,
        column: ColumnKeys = None,
        *,
        usual: Sequence[str] = (),
        group: str | int | None = None,
        has_queries: bool = False,
        **reading: Any,
    ) -> None:
        self.path = Path(path).expanduser()
        if not self.path.is_file():
            raise InputError(f"There is no file {self.path}. Name a file of texts, such as a .txt or a .csv.")
        wanted = as_list(column)
        self._has_queries = has_queries
        if len(wanted) > 2:
            raise InputError("task.column takes one column, or two for pairs, as in [premise,hypothesis].")
        if unknown := [key for key, value in reading.items() if key not in READING and value is not None]:
            raise InputError(f"task.{unknown[0]} does not apply to a file of texts. Remove it.")
        self._only_lines = reading.get("separator") == NO_SEPARATOR
        self._options = ReadOptions(**(reading | {"separator": None} if self._only_lines else reading))
        known = map(str, (*wanted, *usual, *as_list(group), *USUAL_NAMES, *["query"] * has_queries))
        self._known = {fold(name) for name in known if not name.isdecimal()}
        self._id: str | None = None
        self._group: str | None = None
        self.columns: list[str] = []
        self.left_out = 0

        if (records := self._records()) is not None:
            self._choose_columns(list(islice(records, files.SAMPLE_ROWS)), wanted, usual, group)
        elif wanted or group is not None:
            raise InputError(
                f"{self.path.name} was read as lines of text, and has no column for "
                f"{'task.column' if wanted else 'split.group'}. If it is a table, set task.separator."
            )
        if has_queries and len(self.columns) < 2:
            raise InputError(f"A ranking needs a table. {NAME_QUERIES}")
        if len(usual) == 2 and len(self.columns) < 2 and not wanted:
            raise InputError(
                f"This run was fitted on pairs of texts, from the columns {listing(usual)}. Give a table "
                "with those columns, or name two others in task.column=[FIRST,SECOND]."
            )

    def __iter__(self) -> Iterator[TextRow]:
        records = self._records()
        rows = self._rows_of_lines() if records is None else self._rows_of_records(records)
        self.left_out = 0
        if (first := next(rows, None)) is None:
            raise InputError(f"There is no text in {self.path}. Check task.column.")
        return grouped(chain([first], rows)) if self._has_queries else chain([first], rows)

    def columns_note(self) -> str:
        """Return a sentence that says which columns are read."""
        columns = " and ".join(map(repr, self.columns))
        return f"Read the {'columns' if len(self.columns) > 1 else 'column'} {columns} of {self.path.name}."

    def left_out_note(self) -> str:
        """Return a sentence that says how many rows had no text."""
        return f"Left out {self.left_out:,} {'row(s) without a text' if self.columns else 'blank line(s)'}."

    def _records(self) -> Iterator[Record] | None:
        """Return the rows as dicts by column name, or None if the file is plain lines."""
        if self._only_lines:
            return None
        file_format = files.format_of(self.path)
        if file_format == "text" and starts_as_json(self.path, self._options.encoding):
            file_format = "json"
        files.check_settings(self.path, file_format, self._options)
        if file_format == "json":
            return json_records(self.path, self._options.encoding)
        if file_format == "parquet":
            chunks = files.parquet_frames(self.path, whole=False)
            frames = (frame.astype(object).where(frame.notna(), None) for frame in chunks)
            return (flattened(record) for frame in frames for record in frame.to_dict("records"))
        if file_format == "workbook":
            return self._table_records(files.workbook_rows(self.path, self._options, lambda note: None))
        rows = delimited_rows(self.path, self._options, self._known)
        return None if rows is None else self._table_records(rows)

    def _table_records(self, all_rows: Iterator[files.Row]) -> Iterator[Record]:
        layout = TableLayout(all_rows, self._options, self._known, free_text=True)
        names = unique_names(layout.names if layout.header else range(len(layout.names)))
        notes = Notes()
        for rows, _ in layout.chunks(notes, keep_empty=len(names) > 1, size=_CHUNK_CHARACTERS):
            for _, cells in rows:
                yield dict(zip(names, cells))  # noqa: B905 (the widths are checked, and `strict` is slow)
        # A footer may be a row that was cut short, so the user is told of it as a row without a text.
        yield from ({} for _ in notes.get(FOOTER_NOTE, ()))

    def _choose_columns(
        self, sample: list[Record], wanted: list[Any], usual: Sequence[str], group: str | int | None
    ) -> None:
        if not (names := column_names(sample)):
            raise InputError(f"There is no text in {self.path}.")
        chosen: Any = [find_column(key, names, "task.column") for key in wanted]
        if self._has_queries and not chosen:
            known = (list(match_names(keys, names).values()) for keys in (usual, *QUERY_COLUMNS))
            if not (chosen := next((found for found in known if len(found) == 2), None)):
                raise InputError(f"{self.path.name} has the columns {listing(names)}. {NAME_QUERIES}")
        chosen = chosen or default_columns(sample, usual)
        if not chosen:
            raise InputError(
                f"Which column of {self.path.name} holds the texts? Set task.column to one of "
                f"{listing(text_candidates(sample) or names)}, or to [FIRST,SECOND] for pairs."
            )
        self.columns = chosen
        self._id = next((name for name in names if fold(name) in ID_NAMES and name not in chosen), None)
        self._group = None if group is None else find_column(group, names, "split.group")

    def _rows_of_lines(self) -> Iterator[TextRow]:
        previous = self._options.skip_rows or 0
        for number, text in lines_of(self.path, self._options.encoding):
            if number > previous:
                self.left_out += number - previous - 1
                previous = number
                yield TextRow(number, text)

    def _rows_of_records(self, records: Iterator[Record]) -> Iterator[TextRow]:
        for number, record in enumerate(records):
            has_list = self._has_queries and is_list(documents := record.get(self.columns[1]))
            texts: Any = [self._cell(record, name, number) for name in self.columns[: 1 if has_list else 2]]
            if has_list:
                texts.append(list(documents))  # type: ignore[arg-type]
            if not (texts[1] if has_list else "".join(texts).strip()):
                self.left_out += 1
                continue
            group = self._group and self._cell(record, self._group, number).strip()
            if self._group and not group:
                raise InputError(
                    f"Row {number} of {self.path.name} has no {self._group!r}, but split.group needs a value."
                )
            row_id = self._cell(record, self._id, number).strip() if self._id else number
            yield TextRow(row_id, texts if len(texts) == 2 else texts[0], group)

    def _cell(self, record: Record, name: str, number: int) -> str:
        """Return a cell as text, which is "" for a missing value. `number` is that of the row."""
        cell = record.get(name)
        if type(cell) is str:
            return cell
        if isinstance(cell, list | bytes | np.ndarray):
            raise InputError(
                f"Row {number} of {self.path.name} has {cell!r:.40} in {name!r}, which is not a text. "
                "Check task.column."
            )
        return "" if cell is None or cell != cell else str(cell)  # JSON may hold NaN
