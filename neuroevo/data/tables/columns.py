"""Giving each column its type: float64 numbers, datetime64 dates, or categories as text."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from neuroevo.data.tables.dates import is_date, parse_dates, to_naive
from neuroevo.data.tables.numbers import is_number, parse_numbers
from neuroevo.data.tables.options import ReadOptions
from neuroevo.errors import InputError

ColumnType = Literal["number", "date", "category"]

_MARKERS = frozenset({"", "?", "na", "n/a", "n.a.", "nan", "nat", "null", "<na>", "#n/a", "\\n"})
# Among words these may be real categories; among numbers and dates they cannot be.
_VALUE_MARKERS = _MARKERS | {"none", "nil", "missing", "unknown", "-", "--", "\u2013", "\u2014", "."}
_VALUE_MARKERS |= {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
_WHOLE = re.compile(r"(-?\d+)\.0")
_SAMPLE_VALUES = 500
_SETTINGS = {
    "number": "task.decimal=point or comma",
    "date": "task.day_first=true or false",
}


def missing_markers(chosen: Sequence[str | float] | None, kind: ColumnType) -> frozenset[str]:
    if chosen is not None:
        return frozenset({"", *(as_text(marker).casefold() for marker in chosen)})
    return _MARKERS if kind == "category" else _VALUE_MARKERS


def as_text(value: object) -> str:
    """One spelling for 3, 3.0 and " 3", which are one category in different files."""
    text = " ".join(str(value).split())
    return text[:-2] if _WHOLE.fullmatch(text) else text


def type_of(column: pd.Series) -> ColumnType:
    if pd.api.types.is_datetime64_any_dtype(column):
        return "date"
    return "number" if pd.api.types.is_any_real_numeric_dtype(column) else "category"


def place(column: pd.Series, position: int) -> str:
    """Where a cell is, for a message."""
    unit = "line" if column.index.name == "line" else "row"
    return f"Column {column.name!r}, {unit} {column.index[position]}"


def type_columns(
    frame: pd.DataFrame,
    types: Mapping[str, ColumnType],
    options: ReadOptions,
    separator: str | None = None,
    habits: ReadOptions | None = None,
) -> tuple[pd.DataFrame, ReadOptions]:
    """The typed frame, and the options with the decimal mark and date order that it turned out to use.

    Columns not in `types` get the type of their cells. `habits` settles what neither the options nor any
    column does: it holds the spelling of the training file.
    """
    columns = {}
    undecided: dict[str, _Spelled] = {}
    for name in frame.columns:
        column = frame[name]
        native = type_of(column)
        kind = types.get(name, "category" if column.dtype == "category" else None)
        if native == "date" and kind in (None, "date"):
            columns[name] = to_naive(column)
        elif native == "number" and kind in (None, "number") and options.missing is None:
            columns[name] = column.astype("float64")
        else:
            undecided[name] = _Spelled.read(column, kind or (native if native == "number" else None), options)

    decimal = options.decimal or _agreed(undecided, "number")
    day_first = _agreed(undecided, "date") if options.day_first is None else options.day_first
    found = replace(options, decimal=decimal, day_first=day_first)
    if habits is not None:
        decimal = decimal or habits.decimal
        day_first = habits.day_first if day_first is None else day_first
    for name, spelled in undecided.items():
        choice = decimal if spelled.kind == "number" else day_first
        if spelled.kind == "number" and options.decimal is None and not spelled.has_comma:
            # 1.234 is a thousand only in a text file, and in one whose commas are free to be decimal marks.
            if separator is None or (choice is None and separator != ";"):
                choice = "point"
        columns[name] = spelled.choose(choice)
    return pd.DataFrame({name: columns[name] for name in frame.columns}, index=frame.index), found


def _agreed(columns: Mapping[str, "_Spelled"], kind: ColumnType) -> Any:
    """The one spelling that the unambiguous columns of this type use, if there is one."""
    used = {
        next(iter(one.readings)) for one in columns.values() if one.kind == kind and len(one.readings) == 1
    }
    return used.pop() if len(used) == 1 else None


@dataclass(frozen=True)
class _Spelled:
    """A column's distinct texts, and their values under every spelling that fits them all."""

    column: pd.Series
    kind: ColumnType
    codes: np.ndarray  # each row's place in `texts`; -1 where it is missing
    texts: list[str]
    readings: dict[Any, np.ndarray]

    @classmethod
    def read(cls, column: pd.Series, kind: ColumnType | None, options: ReadOptions) -> "_Spelled":
        try:
            codes, values = pd.factorize(column)
        except (TypeError, NotImplementedError) as error:
            raise InputError(
                f"Column {column.name!r} holds lists or records. Add it to task.ignore."
            ) from error
        texts = [str(value).strip() for value in values.tolist()]
        kind = kind or _infer_type(*_drop_missing(codes, texts, options, "number"))
        codes, texts = _drop_missing(codes, texts, options, kind)
        if kind == "category":
            return cls(
                column, kind, codes, texts, {None: np.array([as_text(text) for text in texts], object)}
            )

        readings: dict[Any, np.ndarray] = parse_numbers(texts) if kind == "number" else parse_dates(texts)
        setting = options.decimal if kind == "number" else options.day_first
        if setting is not None and type_of(column) == "category":
            readings = {setting: readings[setting]}
        fitting = {key: values for key, values in readings.items() if not pd.isna(values).any()}
        spelled = cls(column, kind, codes, texts, fitting)
        if not fitting:
            failed = min((pd.isna(values) for values in readings.values()), key=np.count_nonzero)
            if setting is not None and kind == "number":
                failed = np.array([not _fits(text, str(setting)) for text in texts])
            raise InputError(
                f"{spelled._quote(failed)} is not a {kind} like the others. Correct it, list it in "
                "task.missing, or add the column to task.categorical or task.ignore."
            )
        return spelled

    @property
    def has_comma(self) -> bool:
        return any("," in text for text in self.texts)

    def choose(self, spelling: object) -> pd.Series:
        first, *others = self.readings.values()
        if others and spelling in self.readings:
            first = self.readings[spelling]
        elif others and (differ := first != others[0]).any():
            raise InputError(f"{self._quote(differ)} can be read in two ways. Set {_SETTINGS[self.kind]}.")
        values = pd.api.extensions.take(first, self.codes, allow_fill=True)
        return pd.Series(values, index=self.column.index, dtype=first.dtype)

    def _quote(self, chosen: np.ndarray) -> str:
        code = int(chosen.argmax())
        return f"{place(self.column, int((self.codes == code).argmax()))}: {self.texts[code][:40]!r}"


def _fits(text: str, decimal: str) -> bool:
    return not np.isnan(parse_numbers([text])[decimal][0])


def _drop_missing(
    codes: np.ndarray, texts: list[str], options: ReadOptions, kind: ColumnType
) -> tuple[np.ndarray, list[str]]:
    markers = missing_markers(options.missing, kind)
    plain: Callable[[str], str] = str if options.missing is None else as_text  # -999 also marks -999.0
    present = np.array([plain(text).casefold() not in markers for text in texts], dtype=bool)
    renumbered = np.append(np.where(present, present.cumsum() - 1, -1), -1)
    return renumbered[codes], [text for text, keep in zip(texts, present, strict=True) if keep]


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
