"""What a later file of the same table needs to know about the training file."""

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
# What pandas reads as missing, unless it is told otherwise.
_PANDAS_GAPS = {"None", "NA", "N/A", "n/a", "NULL", "null", "NaN", "nan", "-nan", "<NA>", "#N/A", "#NA"}


@dataclass(frozen=True, kw_only=True)
class Source:
    """Travels in the `attrs` of a task's frame, which row selection keeps, into the saved encoding."""

    names: tuple[str, ...]  # every column of the file, in order
    header: bool = True
    target: str | None = None
    identifier: str | None = None
    decimal: str | None = None
    day_first: bool | None = None
    missing: tuple[str, ...] | None = None
    whole: tuple[str, ...] = ()  # with decimal commas, the columns of whole numbers
    lags: Lags | None = None
    clock: tuple[str, ...] = ()  # a column of dates and the column of their times, which are read as one
    kept_group: str | None = None  # the column that groups the rows, if it is a feature too

    def attach(self, frame: pd.DataFrame) -> pd.DataFrame:
        # As text, because pandas deep-copies attrs in every operation.
        frame.attrs[_ATTRIBUTE] = json.dumps(self.to_json())
        return frame

    @classmethod
    def of(cls, frame: pd.DataFrame) -> "Source":
        if _ATTRIBUTE in frame.attrs:
            return cls.from_json(json.loads(frame.attrs[_ATTRIBUTE]))
        return cls(names=tuple(map(str, frame.columns)))

    def to_json(self) -> dict[str, Any]:
        return json.loads(json.dumps(asdict(self)))

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Source":
        fields: dict[str, Any] = {key: tuple(one) if type(one) is list else one for key, one in data.items()}
        fields["lags"] = data["lags"] and Lags(**data["lags"])
        return cls(**fields)

    def select(
        self,
        frame: pd.DataFrame,
        types: Mapping[str, ColumnType],
        categories: Mapping[str, Collection[str]] | None = None,
    ) -> pd.DataFrame:
        """A user's frame as the file would have been read. `categories` holds those of training."""
        ours = _ATTRIBUTE in frame.attrs
        if match_names(self.names, [str(name) for name in frame.index.names if name not in frame.columns]):
            frame = frame.reset_index(allow_duplicates=True)
        cells = self._chosen(frame, types, ours)
        parser = self._parser(types, ReadOptions(), None)
        typed = parser.parse(cells)
        if not ours:
            # Decimal commas that are still text show that pandas took every point for a decimal mark.
            commas = parser.shown("number") == {"comma"}
            for name in (
                name for name in types if types[name] == "number" and (commas or name in self.whole)
            ):
                _check_thousands(cells[name], commas)
        for name, known in (categories or {}).items():
            if not ours:
                _check_recoverable(cells[name], known)
            gaps, column = _PANDAS_GAPS - set(known), typed[name]
            if not gaps.isdisjoint(column.to_numpy()):
                typed[name] = column.mask(column.isin(gaps))
        return typed

    def chunks(
        self,
        path: str | Path,
        types: Mapping[str, ColumnType],
        options: ReadOptions,
        notes: Notes,
        whole: bool = False,
    ) -> Iterator[pd.DataFrame]:
        """The columns in `types`, by identifier or row number. Unless `whole`, an empty row may count."""
        parser, again = None, read_chunks(path, options, self.names, Notes())
        everything = (self._chosen(self._named(cells, options), types) for cells in again)
        parts = read_chunks(path, options, self.names, notes, keep_empty=self.identifier is None)
        for cells in [read_cells(path, options, self.names, notes)] if whole else parts:
            parser = parser or self._parser(types, options, cells.separator)
            frame, ids = self._named(cells, options), cells.numbers
            if found := match_names([self.identifier] if self.identifier else [], list(frame.columns)):
                ids = ids_of(frame[found.popitem()[1]])
            elif self.identifier and not (self.lags and self.lags.time):
                notes.add(f"The table has no column {self.identifier!r}, so the ids are row numbers from 0.")
            typed = parser.parse(self._chosen(frame, types), () if whole else everything)
            yield self.attach(typed.set_axis(pd.Index(ids, dtype=ids.dtype)))

    def _named(self, cells: Cells, options: ReadOptions) -> pd.DataFrame:
        frame, unnamed = cells.named(trim=False), self.names == tuple(map(str, range(len(self.names))))
        if cells.header and (not unnamed or set(frame.columns) <= set(self.names)):
            return frame
        if self.header and not unnamed and options.header is None:
            raise InputError(
                "The table has no header, but the training table had one. Add it, "
                "or set task.header=false if the columns are in the same order."
            )
        orders = {len(order): order for order in ([n for n in self.names if n != self.target], self.names)}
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

    def _chosen(self, frame: pd.DataFrame, types: Collection[str], ours: bool = False) -> pd.DataFrame:
        clock = self.clock if self.clock and self.clock[0] in types and not ours else ()
        names, wanted = [str(name) for name in frame.columns], [*types, *clock[1:]]
        found, counts = match_names(wanted, names), Counter(names)
        if absent := [name for name in wanted if name not in found]:
            raise InputError(f"The table lacks these columns: {listing(absent)}. It has: {listing(names)}.")
        if twice := [name for name in found.values() if counts[name] > 1]:
            raise InputError(f"The table has several columns named {twice[0]!r}. Keep one.")
        frame = frame.set_axis(names, axis=1)[list(found.values())].set_axis(list(found), axis=1)
        return join_clock(frame, *clock) if clock else frame


def ids_of(cells: pd.Series) -> np.ndarray:
    return cells.str.strip().to_numpy(object) if cells.index.name == "line" else cells.to_numpy()


def _check_thousands(cells: pd.Series, misread: bool) -> None:
    """Refuses floats that pandas may have made of 69.268 or, if it `misread` the file's marks, of 69.000."""
    if cells.dtype.kind == "f" and len(values := cells.dropna().to_numpy(float)):
        grouped = abs(values).max() < 1000 and np.allclose(values, values.round(3), rtol=1e-7)
        if grouped and ((values % 1).any() or (misread and len(values) == len(cells))):
            raise InputError(
                f"Column {cells.name!r}: pandas may have read a point between thousands as a decimal mark. "
                'Read the file with dtype=str, or with decimal="," and thousands=".".'
            )


def _check_recoverable(cells: pd.Series, known: Collection[str]) -> None:
    """Refuses cells that pandas may have made of a category, if they could also be something else."""
    if _PANDAS_GAPS.isdisjoint(known) and pd.api.types.infer_dtype(cells) == "string":
        return
    values = cells.dropna().unique()
    lost = sorted(_PANDAS_GAPS & set(known) - set(values)) if cells.isna().any() else []
    for value in (value for value in values if not isinstance(value, str)):
        alike = [category for category in known if parsed_form(category) == parsed_form(value)]
        respelled = isinstance(value, datetime | time) and not alike
        if len(alike) > 1 or respelled or (isinstance(value, float) and abs(value) >= 2**53):
            lost = alike or [str(value)]
    if lost:
        raise InputError(
            f"Column {cells.name!r}: pandas may have read the category {lost[0]!r} as a gap, number or time. "
            'Read the file with dtype=str and keep_default_na=False, or write its gaps as "".'
        )
