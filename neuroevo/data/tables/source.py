"""What a later file of the same table needs to know about the training file."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from neuroevo.data.tables.columns import ColumnType, type_columns
from neuroevo.data.tables.lags import Lags
from neuroevo.data.tables.names import listing, match_names
from neuroevo.data.tables.options import ReadOptions
from neuroevo.data.tables.reading import read_cells
from neuroevo.errors import InputError

_ATTRIBUTE = "neuroevo.source"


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
    lags: Lags | None = None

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
        fields: dict[str, Any] = dict(data, names=tuple(data["names"]))
        fields["missing"] = None if data["missing"] is None else tuple(data["missing"])
        fields["lags"] = data["lags"] and Lags(**data["lags"])
        return cls(**fields)

    def select(
        self,
        frame: pd.DataFrame,
        types: Mapping[str, ColumnType],
        options: ReadOptions | None = None,
        separator: str | None = None,
    ) -> pd.DataFrame:
        """The columns in `types`, found by name and typed as in training."""
        names = [str(name) for name in frame.columns]
        found = match_names(types, names)
        if absent := [name for name in types if name not in found]:
            raise InputError(f"The table lacks these columns: {listing(absent)}. It has: {listing(names)}.")
        if len(set(names)) < len(names) and (
            twice := [one for one in found.values() if names.count(one) > 1]
        ):
            raise InputError(f"The table has several columns named {twice[0]!r}. Keep one.")
        chosen = frame.set_axis(names, axis=1)[list(found.values())].set_axis(list(found), axis=1)
        options = options or ReadOptions()
        if options.missing is None:
            options = replace(options, missing=self.missing)
        habits = ReadOptions(decimal=self.decimal, day_first=self.day_first)
        return type_columns(chosen, types, options, separator, habits)[0]

    def read(self, path: str | Path, types: Mapping[str, ColumnType], options: ReadOptions) -> pd.DataFrame:
        """The columns in `types`, indexed by the identifier if the file has it, and otherwise from 0."""
        orders = {len(order): order for order in ([n for n in self.names if n != self.target], self.names)}
        cells = read_cells(path, options, known=self.names, widths=orders)
        frame = cells.frame
        unnamed = self.names == tuple(map(str, range(len(self.names))))
        if not cells.header and self.header and not unnamed and options.header is None:
            raise InputError(
                "The table has no header, but the training table had one. Add it, "
                "or set task.header=false if the columns are in the same order."
            )
        if not cells.header or (unnamed and not set(frame.columns) <= set(self.names)):
            if frame.shape[1] not in orders:
                raise InputError(
                    f"The table has {frame.shape[1]} columns, which are matched by position. It needs the "
                    f"{len(self.names)} of the training table, or those without the target."
                )
            frame = frame.set_axis(list(orders[frame.shape[1]]), axis=1)
        typed = self.select(frame, types, options, cells.separator)
        identifier = match_names([self.identifier] if self.identifier else [], list(frame.columns))
        if identifier:
            return typed.set_axis(pd.Index(frame[identifier.popitem()[1]].to_numpy()))
        return typed.reset_index(drop=True)
