"""Giving each column its type: float64 numbers, datetime64 dates, or categories as text."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from neuroevo.core.errors import InputError
from neuroevo.data.tables.dates import is_date, parse_dates
from neuroevo.data.tables.numbers import cell_text, is_number, parse_number, parse_numbers
from neuroevo.data.tables.options import MISSING_MARKERS, VALUE_MARKERS, ReadOptions

ColumnType = Literal["number", "date", "category"]

_WHOLE = re.compile(r"(-?\d+)\.0")
_SAMPLE_VALUES = 500
_SETTINGS = {"number": "task.decimal=point or comma", "date": "task.day_first=true or false"}
# Nines, 7777 and 8888, the ends of integer types, and netCDF's fill values.
_CODE = re.compile(r"-9|-?(9+[89](\.9+|\.25)?|7{3,}|8{3,}|3276[78]|65535|214748364[78]|.*e\+[23]\d)")


def as_text(value: object) -> str:
    """One spelling for 3, 3.0 and " 3", which are one category in different files."""
    text = " ".join(str(value).split())
    return text[:-2] if _WHOLE.fullmatch(text) else text


def type_of(column: pd.Series) -> ColumnType:
    return "date" if column.dtype.kind == "M" else "number" if column.dtype.kind in "iuf" else "category"


def is_whole(column: pd.Series) -> bool:
    return type_of(column) == "number" and not (column.to_numpy() > np.floor(column.to_numpy())).any()


def place(column: pd.Series, position: int) -> str:
    """Where a cell is, for a message."""
    unit = "line" if column.index.name == "line" else "row"
    return f"Column {column.name!r}, {unit} {column.index[position]}"


class ColumnParser:
    """Types one table's chunks alike. Columns not in `types` get the type of their cells.

    `habits`, the training file's spelling, settles what neither the options nor any column does.
    """

    def __init__(
        self,
        types: Mapping[str, ColumnType],
        options: ReadOptions,
        separator: str | None = None,
        habits: ReadOptions | None = None,
    ) -> None:
        self.types, self._options, self._separator = types, options, separator
        self._settings = options, habits or ReadOptions()
        self._fits: dict[ColumnType, dict[str, set[Any]]] = {"number": {}, "date": {}}  # spellings, by column
        markers = [parse_numbers([str(marker)]).values() for marker in options.missing or ()]
        codes = [comma[0] if np.isnan(point[0]) else point[0] for point, comma in markers]
        self._codes = [*codes, *(float(np.float32(code)) for code in codes if abs(code) < 1e38)]

    def parse(self, frame: pd.DataFrame, chunks: Iterable[pd.DataFrame] = ()) -> pd.DataFrame:
        """`chunks`, all those of the table, are read only if this one can be read in two ways."""
        columns = {name: self._read(name, column) for name, column in frame.items()}
        if any(isinstance(one, _Spelled) and one.in_doubt().any() for one in columns.values()):
            for chunk in chunks:
                for name, column in chunk.items():
                    self._read(name, column)
        usual = {kind: self.usual(kind) for kind in self._fits}
        # 1.234 is over a thousand only where there is some sign of decimal commas.
        points = self._separator in (",", None) or (self._separator != ";" and usual["number"] is None)
        points &= all(len(fits) > 1 for fits in self._fits["number"].values())
        arrays = {}
        for name, one in columns.items():
            if isinstance(one, _Spelled):
                fits = self._fits[one.kind][name]
                point = one.kind == "number" and points and "," not in "".join(one.texts)
                one = one.choose(
                    next(iter(fits)) if len(fits) == 1 else "point" if point else usual[one.kind]
                )
            if one.dtype == float and self._codes:
                one = np.where(np.isin(one, self._codes), np.nan, one)
            arrays[name] = pd.Series(one, frame.index, object) if one.dtype == object else one
        return pd.DataFrame(arrays, index=frame.index)

    def shown(self, kind: ColumnType) -> set[Any]:
        """The spellings that some column requires."""
        return {key for fits in self._fits[kind].values() if len(fits) == 1 for key in fits}

    def usual(self, kind: ColumnType) -> Any:
        """The spelling for ambiguous columns; None if there is no evidence, or it conflicts."""
        setting, habit = (one.decimal if kind == "number" else one.day_first for one in self._settings)
        spellings = {setting} - {None} or self.shown(kind) or {habit}
        return spellings.pop() if len(spellings) == 1 else None

    def _read(self, name: str, column: pd.Series) -> "np.ndarray | _Spelled":
        native, options = type_of(column), self._options
        kind = self.types.get(name, "category" if column.dtype == "category" else None)
        if native == "date" and kind in (None, "date"):
            return pd.to_datetime(column, utc=True).dt.tz_convert(None).to_numpy("datetime64[us]")
        if native == "number" and kind in (None, "number"):
            return column.to_numpy(float, na_value=np.nan)
        try:
            # Given a Series, it would build an Index, which takes longer than reading a few rows.
            cells = column.array if isinstance(column.dtype, pd.StringDtype) else column
            codes, values = pd.factorize(column.to_numpy() if column.dtype == object else cells)
        except (TypeError, NotImplementedError) as error:
            raise InputError(f"Column {name!r} holds lists or records. Add it to task.ignore.") from error
        texts = [
            str(one).strip() if kind == "category" else cell_text(one, options.decimal) for one in values
        ]
        kind = kind or _infer_type(*self._present(codes, texts, "number"))
        codes, texts = self._present(codes, texts, kind)
        if kind == "category":
            return np.array([*map(as_text, texts), np.nan], object)[codes]

        readings: dict[Any, np.ndarray] = parse_numbers(texts) if kind == "number" else parse_dates(texts)
        setting = options.decimal if kind == "number" else options.day_first
        fits = self._fits[kind].setdefault(name, set(readings) if setting is None else {setting})
        failed = {key: pd.isna(values) for key, values in readings.items() if key in fits}
        fits -= {key for key in failed if failed[key].any()}
        spelled = _Spelled(column, kind, codes, texts, {key: readings[key] for key in sorted(fits)})
        if not fits:
            key = min(failed, key=lambda key: failed[key].sum())
            wrong = np.isnan([parse_number(text, key) for text in texts]) if kind == "number" else failed[key]
            raise InputError(
                f"{spelled.quote(wrong)} is not a {kind} like the others. Correct it, list it in "
                "task.missing, or add the column to task.categorical or task.ignore."
            )
        return spelled

    def _present(self, codes: np.ndarray, texts: list[str], kind: ColumnType) -> tuple[np.ndarray, list[str]]:
        """The texts that mark no missing value, and each row's place among them, or -1."""
        chosen = self._options.missing
        markers = (
            VALUE_MARKERS if kind != "category" else MISSING_MARKERS if chosen is None else frozenset({""})
        )
        markers |= {as_text(marker).casefold() + end for marker in chosen or () for end in ("", ".0")}
        present = np.array([text.casefold() not in markers for text in texts], dtype=bool)
        renumbered = np.append(np.where(present, present.cumsum() - 1, -1), -1)
        return renumbered[codes], [text for text, keep in zip(texts, present.tolist(), strict=True) if keep]


@dataclass(frozen=True)
class _Spelled:
    """A column's distinct texts, and their values under every spelling that fits them all."""

    column: pd.Series
    kind: ColumnType
    codes: np.ndarray  # each row's place in `texts`; -1 where it is missing
    texts: list[str]
    readings: dict[Any, np.ndarray]

    def in_doubt(self) -> np.ndarray:
        readings = list(self.readings.values())
        return readings[0] != readings[-1]

    def choose(self, spelling: object) -> np.ndarray:
        if spelling not in self.readings and (differ := self.in_doubt()).any():
            raise InputError(f"{self.quote(differ)} can be read in two ways. Set {_SETTINGS[self.kind]}.")
        values = self.readings.get(spelling, next(iter(self.readings.values())))
        return pd.api.extensions.take(values, self.codes, allow_fill=True)

    def quote(self, chosen: np.ndarray) -> str:
        code = int(chosen.argmax())
        return f"{place(self.column, int((self.codes == code).argmax()))}: {self.texts[code][:40]!r}"


def _infer_type(codes: np.ndarray, texts: list[str]) -> ColumnType:
    """A column that is mostly numbers is numbers, so that a typing error in it is reported."""
    present = codes[codes >= 0]
    if not len(present):
        return "category"
    sample, counts = np.unique(present[:: -(-len(present) // _SAMPLE_VALUES)], return_counts=True)
    tests: dict[ColumnType, Callable[[str], bool]] = {"number": is_number, "date": is_date}
    for kind, test in tests.items():
        fits = np.array([test(texts[code]) for code in sample])
        share = counts[fits].sum() / counts.sum()
        # A few levels such as 2, 3, 4, "5+", where the words are too common to be slips.
        levels = len(texts) <= 8 and share < 0.9 and counts[~fits].min() > 1
        if share > 0.5 and not levels:
            return kind
    return "category"


def check_numbers(column: pd.Series, codes: bool = False, accepted: pd.Series | None = None) -> None:
    """Refuses what float32 cannot hold and, with `codes`, a code-like value that lies apart from the rest."""
    values = column.to_numpy()
    if (beyond := np.abs(values) > np.finfo(np.float32).max).any():
        raise InputError(
            f"{place(column, beyond.argmax())}: {values[beyond][0]:g} is infinite or too large for float32. "
            "Correct it, or list it in task.missing."
        )
    if not codes:
        return
    distinct = np.unique(values[~np.isnan(values)])
    ends = [*distinct[:3], *distinct[-3:]]
    usual = [value for value in ends if _CODE.fullmatch(f"{value:.10g}") or _CODE.fullmatch(f"{value:.7g}")]
    for value in ends[:1] + ends[-1:]:
        rest = distinct[~np.isin(distinct, [value, *usual])]
        if len(rest) < 2 or (accepted is not None and accepted.eq(value).any()):
            continue
        far, count = abs(value) > 4 * np.abs(rest).max(), np.count_nonzero(values == value)
        below = value < 0 <= rest[0] or value < min(rest[0] - np.ptp(rest), -9)
        if value in usual:
            prices = value > 0 and np.mean([f"{one:.7g}".endswith("9") for one in rest]) >= 0.5
            # A stray -9 or 98 is as likely to be real.
            stray = -99 < value < 100 and count <= max(2, len(values) / 100)
            suspect = (far or (below and count > 1)) and not prices and not stray
        else:  # such as -200, again and again among readings that are never negative
            suspect = (
                far and value <= -100 and value % 1 == 0 and rest[0] >= 0 and count > 2 and len(rest) > 4
            )
        if suspect:
            raise InputError(
                f"{place(column, int((values == value).argmax()))}: {value:.10g} looks like a code for a "
                f"missing value, as the others run from {rest[0]:g} to {rest[-1]:g}. Set "
                f"task.missing=[{value:.10g}] or, if it is a real value, add the column to task.keep."
            )
