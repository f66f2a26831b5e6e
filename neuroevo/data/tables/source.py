"""The layout of the training file, which is needed to read new rows of the same table."""

import json
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from datetime import datetime, time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from neuroevo.core.errors import InputError
from neuroevo.data.tables.columns import ColumnParser, ColumnType
from neuroevo.data.tables.lags import Lags
from neuroevo.data.tables.names import listing, match_names, parsed_form
from neuroevo.data.tables.options import ReadOptions
from neuroevo.data.tables.reading import Cells, read_cells, read_chunks
from neuroevo.data.tables.structure import Notes
from neuroevo.data.tables.time_of_day import join_clock

_ATTRIBUTE = "neuroevo.source"
# The cells that pandas reads as missing by default.
_PANDAS_MISSING = {"None", "NA", "N/A", "n/a", "NULL", "null", "NaN", "nan", "-nan", "<NA>", "#N/A", "#NA"}


@dataclass(frozen=True, kw_only=True)
class Source:
    """The columns and conventions of a training file.

    It is attached to the `attrs` of the task's frame, which pandas keeps when rows are selected. From there
    it becomes part of the saved `TableEncoding`.
    """

    names: tuple[str, ...]  # every column of the file, in order
    header: bool = True
    target: str | None = None
    identifier: str | None = None  # the column that gives the row ids
    decimal: str | None = None
    day_first: bool | None = None
    missing: tuple[str, ...] | None = None
    whole: tuple[str, ...] = ()  # in a file with decimal commas, the columns of whole numbers
    lags: Lags | None = None
    clock: tuple[str, ...] = ()  # a column of dates and the column of their times, which are read as one
    kept_group: str | None = None  # the column that groups the rows, if it is a feature too

    def attach(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Store this source in the frame's `attrs`, and return the frame."""
        # It is stored as text, because pandas deep-copies attrs in every operation.
        frame.attrs[_ATTRIBUTE] = json.dumps(self.to_json())
        return frame

    @classmethod
    def of(cls, frame: pd.DataFrame) -> "Source":
        """Return the source that is attached to the frame, or else one that has only its column names."""
        if _ATTRIBUTE in frame.attrs:
            return cls.from_json(json.loads(frame.attrs[_ATTRIBUTE]))
        return cls(names=tuple(map(str, frame.columns)))

    def to_json(self) -> dict[str, Any]:
        """Return the source as plain data that `from_json` reads."""
        return json.loads(json.dumps(asdict(self)))

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Source":
        """Rebuild a source that `to_json` saved."""
        fields: Any = {key: tuple(value) if type(value) is list else value for key, value in data.items()}
        fields["lags"] = data["lags"] and Lags(**data["lags"])
        return cls(**fields)

    def select(
        self,
        frame: pd.DataFrame,
        types: Mapping[str, ColumnType],
        categories: Mapping[str, Collection[str]] | None = None,
    ) -> pd.DataFrame:
        """Return the columns in `types` of a user's frame, parsed as if they were read from the file.

        `categories` holds the training categories of each column. A frame is refused if pandas may have
        lost information that the model needs.
        """
        is_parsed = _ATTRIBUTE in frame.attrs
        if match_names(self.names, [str(name) for name in frame.index.names if name not in frame.columns]):
            frame = frame.reset_index(allow_duplicates=True)
        cells = self._find_columns(frame, types, is_parsed)
        parser = self._parser(types, ReadOptions(), None)
        parsed = parser.parse(cells)
        if not is_parsed:
            # Decimal commas that are still text show that pandas took every point for a decimal mark.
            has_commas = parser.required_conventions("number") == {"comma"}
            for name, kind in types.items():
                if kind == "number" and (has_commas or name in self.whole):
                    _check_thousands(cells[name], has_commas)
        for name, known in (categories or {}).items():
            if not is_parsed:
                _check_recoverable(cells[name], known)
            markers = _PANDAS_MISSING - set(known)
            if not markers.isdisjoint(parsed[name].to_numpy()):
                parsed[name] = parsed[name].mask(parsed[name].isin(markers))
        return parsed

    def chunks(
        self,
        path: str | Path,
        types: Mapping[str, ColumnType],
        options: ReadOptions,
        notes: Notes,
        whole: bool = False,
    ) -> Iterator[pd.DataFrame]:
        """Read the columns in `types` from a new file, and yield them in chunks, indexed by row id.

        With `whole` there is one chunk, and empty rows are skipped. Otherwise a table without an identifier
        keeps them, so that each row of the file gets an answer.
        """
        parser = None
        second_pass = read_chunks(path, options, self.names, Notes())  # lazy, and rarely needed
        all_chunks = (self._find_columns(self._named(cells, options), types) for cells in second_pass)
        parts = read_chunks(path, options, self.names, notes, keep_empty=self.identifier is None)
        for cells in [read_cells(path, options, self.names, notes)] if whole else parts:
            parser = parser or self._parser(types, options, cells.separator)
            frame = self._named(cells, options)
            ids = cells.numbers
            if found := match_names([self.identifier] if self.identifier else [], list(frame.columns)):
                ids = ids_of(frame[found.popitem()[1]])
            elif self.identifier and not (self.lags and self.lags.time):
                notes.add(f"The table has no column {self.identifier!r}, so the ids are row numbers from 0.")
            parsed = parser.parse(self._find_columns(frame, types), () if whole else all_chunks)
            yield self.attach(parsed.set_axis(pd.Index(ids, dtype=ids.dtype)))

    def _named(self, cells: Cells, options: ReadOptions) -> pd.DataFrame:
        """Return the cells with column names: their own, or else those of the training file by position."""
        frame = cells.named(trim=False)
        unnamed = self.names == tuple(map(str, range(len(self.names))))
        if cells.header and (not unnamed or set(frame.columns) <= set(self.names)):
            return frame
        if self.header and not unnamed and options.header is None:
            raise InputError(
                "The table has no header, but the training table had one. Add it, "
                "or set task.header=false if the columns are in the same order."
            )
        without_target = [name for name in self.names if name != self.target]
        orders = {len(order): order for order in (without_target, self.names)}
        frame = frame if frame.shape[1] in orders else cells.named(trim=True)
        if frame.shape[1] not in orders:
            raise InputError(
                f"The table has {frame.shape[1]} columns, which are matched by position. It needs the "
                f"{len(self.names)} of the training table, or those without the target."
            )
        return frame.set_axis(list(orders[frame.shape[1]]), axis=1)

    def _parser(
        self, types: Mapping[str, ColumnType], options: ReadOptions, separator: str | None
    ) -> ColumnParser:
        options = replace(options, missing=self.missing) if options.missing is None else options
        return ColumnParser(
            types, options, separator, ReadOptions(decimal=self.decimal, day_first=self.day_first)
        )

    def _find_columns(
        self, frame: pd.DataFrame, types: Collection[str], is_parsed: bool = False
    ) -> pd.DataFrame:
        """Return the columns in `types` under their training names. A time of day is joined to its date."""
        clock = self.clock if self.clock and self.clock[0] in types and not is_parsed else ()
        names = [str(name) for name in frame.columns]
        wanted = [*types, *clock[1:]]
        found = match_names(wanted, names)
        counts = Counter(names)
        if absent := [name for name in wanted if name not in found]:
            raise InputError(f"The table lacks these columns: {listing(absent)}. It has: {listing(names)}.")
        if twice := [name for name in found.values() if counts[name] > 1]:
            raise InputError(f"The table has several columns named {twice[0]!r}. Keep one.")
        frame = frame.set_axis(names, axis=1)[list(found.values())].set_axis(list(found), axis=1)
        return join_clock(frame, *clock) if clock else frame


def ids_of(cells: pd.Series) -> np.ndarray:
    """Return the cells of an identifier column as row ids."""
    return cells.str.strip().to_numpy(object) if cells.index.name == "line" else cells.to_numpy()


def _check_thousands(cells: pd.Series, has_commas: bool) -> None:
    """Refuse floats that pandas may have made from 69.268 or, if the file `has_commas`, from 69.000."""
    if cells.dtype.kind == "f" and len(values := cells.dropna().to_numpy(float)):
        grouped = abs(values).max() < 1000 and np.allclose(values, values.round(3), rtol=1e-7)
        if grouped and ((values % 1).any() or (has_commas and len(values) == len(cells))):
            raise InputError(
                f"Column {cells.name!r}: pandas may have read a point between thousands as a decimal mark. "
                'Read the file with dtype=str, or with decimal="," and thousands=".".'
            )


def _check_recoverable(cells: pd.Series, known: Collection[str]) -> None:
    """Refuse cells that pandas may have made from a category, if that category cannot be recovered."""
    if _PANDAS_MISSING.isdisjoint(known) and pd.api.types.infer_dtype(cells) == "string":
        return
    values = cells.dropna().unique()
    lost = sorted(_PANDAS_MISSING & set(known) - set(values)) if cells.isna().any() else []
    for value in (value for value in values if not isinstance(value, str)):
        alike = [category for category in known if parsed_form(category) == parsed_form(value)]
        respelled = isinstance(value, datetime | time) and not alike
        if len(alike) > 1 or respelled or (isinstance(value, float) and abs(value) >= 2**53):
            lost = alike or [str(value)]
    if lost:
        raise InputError(
            f"Column {cells.name!r}: pandas may have read the category {lost[0]!r} as missing, or as a "
            "number or a time. Read the file with dtype=str and keep_default_na=False, or write missing "
            'values as "".'
        )
