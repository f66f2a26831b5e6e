"""Giving each column its type: float64 numbers, datetime64 dates, or categories as text."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd

from neuroevo.data.tables.dates import is_date, parse_dates, to_naive
from neuroevo.data.tables.numbers import is_number, parse_number, parse_numbers, spell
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
        elif native == "number" and kind in (None, "number"):
            codes = [parse_number(str(marker), "point") for marker in options.missing or ()]
            numbers = column.astype("float64")
            columns[name] = numbers.mask(numbers.isin(codes)) if codes else numbers
        else:
            undecided[name] = _Spelled.read(column, kind, options)

    habits = habits or ReadOptions()
    marks, orders = _shown(undecided, "number"), _shown(undecided, "date")
    decimal = _settle(options.decimal, marks, habits.decimal)
    day_first = _settle(options.day_first, orders, habits.day_first)
    # 1.234 is over a thousand only where there is some sign of decimal commas.
    points_likely = not marks and (separator in (",", None) or (separator != ";" and decimal is None))
    for name, spelled in undecided.items():
        if spelled.kind != "number":
            columns[name] = spelled.choose(day_first)
        else:
            columns[name] = spelled.choose("point" if points_likely and not spelled.has_comma else decimal)
    typed = pd.DataFrame({name: columns[name] for name in frame.columns}, index=frame.index)
    return typed, replace(options, decimal=decimal, day_first=day_first)


def _shown(columns: Mapping[str, "_Spelled"], kind: ColumnType) -> set[Any]:
    """The spellings that the unambiguous columns of this type use."""
    return {
        key for one in columns.values() if one.kind == kind and len(one.readings) == 1 for key in one.readings
    }


def _settle(setting: Any, shown: set[Any], habit: Any) -> Any:
    """The spelling for ambiguous columns; None if there is no evidence, or it conflicts."""
    if setting is not None:
        return setting
    if not shown:
        return habit
    return next(iter(shown)) if len(shown) == 1 else None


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
        text_of = str if kind == "category" else partial(spell, decimal=options.decimal)
        texts = [text_of(value).strip() for value in values.tolist()]
        kind = kind or _infer_type(*_drop_missing(codes, texts, options, "number"))
        codes, texts = _drop_missing(codes, texts, options, kind)
        if kind == "category":
            return cls(
                column, kind, codes, texts, {None: np.array([as_text(text) for text in texts], object)}
            )

        readings: dict[Any, np.ndarray] = parse_numbers(texts) if kind == "number" else parse_dates(texts)
        setting = options.decimal if kind == "number" else options.day_first
        if setting is not None:
            readings = {setting: readings[setting]}
        fitting = {key: values for key, values in readings.items() if not pd.isna(values).any()}
        spelled = cls(column, kind, codes, texts, fitting)
        if not fitting:
            failed = min((pd.isna(values) for values in readings.values()), key=np.count_nonzero)
            if setting is not None and kind == "number":
                failed = np.isnan([parse_number(text, str(setting)) for text in texts])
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
