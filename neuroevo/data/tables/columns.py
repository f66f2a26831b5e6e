"""Parsing each column of a table as float64 numbers, datetime64 dates, or categories held as text.

Among numbers and dates, `-`, `.`, `none`, `missing`, `unknown` and spreadsheet errors are missing values too.
An ambiguous value such as `1,234` or `01/02/2024` is read as the rest of its column requires, or else as the
other columns do. `1.234` is a decimal unless the file has semicolons or decimal commas. New files get the
training file's types, decimal mark and order of day and month.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import compress
from typing import Any, Literal

import numpy as np
import pandas as pd

from neuroevo.core.errors import InputError
from neuroevo.data.tables.dates import is_date, is_unknown_zone, parse_dates
from neuroevo.data.tables.numbers import cell_text, is_number, parse_number, parse_numbers
from neuroevo.data.tables.options import MISSING_MARKERS, VALUE_MARKERS, ReadOptions

ColumnType = Literal["number", "date", "category"]

_WHOLE = re.compile(r"(-?\d+)\.0")
_SAMPLE_VALUES = 500  # the type of a column is inferred from this many cells
_SETTINGS = {"number": "task.decimal=point or comma", "date": "task.day_first=true or false"}
# Common codes for a missing value: nines, 7777, 8888, the limits of integer types, and netCDF's fill values.
_CODE = re.compile(r"-9|-?(9+[89](\.9+|\.25)?|7{3,}|8{3,}|3276[78]|65535|214748364[78]|.*e\+[23]\d)")


def as_text(value: object) -> str:
    """Return a category as text. 3, 3.0 and " 3" give the same text, because files write it in these ways."""
    text = " ".join(str(value).split())
    return text[:-2] if _WHOLE.fullmatch(text) else text


def type_of(column: pd.Series) -> ColumnType:
    """Return the type of a parsed column, from its dtype."""
    return "date" if column.dtype.kind == "M" else "number" if column.dtype.kind in "iuf" else "category"


def is_whole(column: pd.Series) -> bool:
    """Return whether the column holds only whole numbers and missing values."""
    return type_of(column) == "number" and not (column.to_numpy() > np.floor(column.to_numpy())).any()


def locate(column: pd.Series, position: int) -> str:
    """Return where a cell is, for a message: "Column 'a', line 4"."""
    unit = "line" if column.index.name == "line" else "row"
    return f"Column {column.name!r}, {unit} {column.index[position]}"


class ColumnParser:
    """Parses the columns of one table, so that all its chunks are read in the same way.

    A cell such as 1.234 or 01/02/2024 depends on a *convention*: the decimal mark ("point" or "comma"), or
    whether the day comes first (True or False). The parser tracks which conventions fit each column.

    Args:
        types: the types of some columns, by name. The type of any other column is inferred from its cells.
        separator: the separator of a text file. A semicolon suggests decimal commas.
        defaults: the conventions of the training file. They decide when no option and no column does.

    Attributes:
        zones: the time zones seen in each column of dates, each with the first cell that has it.
    """

    def __init__(
        self,
        types: Mapping[str, ColumnType],
        options: ReadOptions,
        separator: str | None = None,
        defaults: ReadOptions | None = None,
    ) -> None:
        self._types = types
        self._options = options
        self._separator = separator
        self._defaults = defaults or ReadOptions()
        # For each type and column, the conventions that fit all cells so far.
        self._fitting: dict[ColumnType, dict[str, set[Any]]] = {"number": {}, "date": {}}
        self.zones: dict[str, dict[str, str]] = {}
        markers = [parse_numbers([str(marker)]).values() for marker in options.missing or ()]
        codes = [comma[0] if np.isnan(point[0]) else point[0] for point, comma in markers]
        self._missing_codes = [*codes, *(float(np.float32(code)) for code in codes if abs(code) < 1e38)]

    def parse(self, frame: pd.DataFrame, all_chunks: Iterable[pd.DataFrame] = ()) -> pd.DataFrame:
        """Return the frame with parsed columns.

        `all_chunks` is the whole table. It is read only if `frame` alone does not decide the conventions.
        """
        columns = {name: self._read(name, column) for name, column in frame.items()}
        if any(isinstance(column, _Readings) and column.differ().any() for column in columns.values()):
            for chunk in all_chunks:
                for name, column in chunk.items():
                    self._read(name, column)
        usual = {kind: self.usual_convention(kind) for kind in self._fitting}
        # 1.234 is read as over a thousand only if there is some sign of decimal commas.
        prefers_point = self._separator in (",", None) or (self._separator != ";" and usual["number"] is None)
        prefers_point &= not self.required_conventions("number")
        arrays = {}
        for name, values in columns.items():
            if isinstance(values, _Readings):
                fitting = self._fitting[values.kind][name]
                is_point = values.kind == "number" and prefers_point and "," not in "".join(values.texts)
                default = "point" if is_point else usual[values.kind]
                values = values.choose(next(iter(fitting)) if len(fitting) == 1 else default)
            if values.dtype == float and self._missing_codes:
                values = np.where(np.isin(values, self._missing_codes), np.nan, values)
            arrays[name] = pd.Series(values, frame.index, object) if values.dtype == object else values
        return pd.DataFrame(arrays, index=frame.index)

    def required_conventions(self, kind: ColumnType) -> set[Any]:
        """Return each convention that is the only one to fit some column of this type."""
        return {key for fitting in self._fitting[kind].values() if len(fitting) == 1 for key in fitting}

    def usual_convention(self, kind: ColumnType) -> Any:
        """Return the convention for columns that fit both, or None if the evidence is absent or conflicts."""
        stated = _convention_of(self._options, kind)
        found = {stated} - {None} or self.required_conventions(kind) or {_convention_of(self._defaults, kind)}
        return found.pop() if len(found) == 1 else None

    def _read(self, name: str, column: pd.Series) -> "np.ndarray | _Readings":
        """Return the values of a column or, for numbers and dates in text, their possible readings."""
        kind = self._types.get(name, "category" if column.dtype == "category" else None)
        if type_of(column) == "date" and kind in (None, "date"):
            return pd.to_datetime(column, utc=True).dt.tz_convert(None).to_numpy("datetime64[us]")
        if type_of(column) == "number" and kind in (None, "number"):
            return column.to_numpy(float, na_value=np.nan)
        try:
            # For a Series, `factorize` builds an Index, which takes longer than parsing a few rows.
            cells = column.array if isinstance(column.dtype, pd.StringDtype) else column
            codes, values = pd.factorize(column.to_numpy() if column.dtype == object else cells)
        except (TypeError, NotImplementedError) as error:
            raise InputError(f"Column {name!r} holds lists or records. Add it to task.ignore.") from error
        decimal = self._options.decimal
        texts = [str(value).strip() if kind == "category" else cell_text(value, decimal) for value in values]
        kind = kind or _infer_type(*self._without_missing(codes, texts, "number"))
        codes, texts = self._without_missing(codes, texts, kind)
        if kind == "category":
            return np.array([*map(as_text, texts), np.nan], object)[codes]

        parsed: dict[Any, np.ndarray]
        parsed, zones = (parse_numbers(texts), []) if kind == "number" else parse_dates(texts)
        stated = _convention_of(self._options, kind)
        fitting = self._fitting[kind].setdefault(name, set(parsed) if stated is None else {stated})
        failed = {key: pd.isna(values) for key, values in parsed.items() if key in fitting}
        fitting -= {key for key in failed if failed[key].any()}
        readings = _Readings(column, kind, codes, texts, {key: parsed[key] for key in sorted(fitting)})
        if not fitting:
            key: Any = min(failed, key=lambda key: failed[key].sum())
            wrong = np.isnan([parse_number(text, key) for text in texts]) if kind == "number" else failed[key]
            raise InputError(
                f"{readings.quote(wrong.argmax())} is not a {kind} like the others. Correct it, list it in "
                "task.missing, or add the column to task.categorical or task.ignore."
            )
        if any(zones):
            self._check_zones(name, zones, readings)
        return readings

    def _check_zones(self, name: str, zones: list[str], readings: "_Readings") -> None:
        """Refuse a column that has an unknown time zone and another zone. Its times cannot be compared."""
        seen = self.zones.setdefault(name, {})
        for zone in dict.fromkeys(filter(None, zones)):
            if zone not in seen:
                seen[zone] = readings.quote(zones.index(zone))
        unknown = next(filter(is_unknown_zone, seen), None)
        if unknown and len(seen) > 1:
            other = next(zone for zone in seen if zone != unknown)
            raise InputError(
                f"{seen[unknown]} has the unknown time zone {unknown}, and the column also has times in "
                f"{other}. Write each zone as an offset from UTC, such as +05:30, or use one zone for all."
            )

    def _without_missing(
        self, codes: np.ndarray, texts: list[str], kind: ColumnType
    ) -> tuple[np.ndarray, list[str]]:
        """Remove the texts that mean a missing value. Their rows get the code -1, and the rest new codes."""
        chosen = self._options.missing
        markers = VALUE_MARKERS if kind != "category" else MISSING_MARKERS if chosen is None else {""}
        markers = markers | {as_text(text).casefold() + end for text in chosen or () for end in ("", ".0")}
        present = np.array([text.casefold() not in markers for text in texts], dtype=bool)
        renumbered = np.append(np.where(present, present.cumsum() - 1, -1), -1)
        return renumbered[codes], list(compress(texts, present.tolist()))


@dataclass(frozen=True)
class _Readings:
    """The distinct texts of a column, and their values under each convention that fits them all."""

    column: pd.Series
    kind: ColumnType
    codes: np.ndarray  # [rows]: each row's position in `texts`, or -1 for a missing value
    texts: list[str]
    values: dict[Any, np.ndarray]  # [len(texts)], by convention

    def differ(self) -> np.ndarray:
        """Return, for each text, whether its value depends on the convention."""
        values = list(self.values.values())
        return values[0] != values[-1]

    def choose(self, convention: object) -> np.ndarray:
        """Return the value of each row. The convention may be None if it makes no difference."""
        if convention not in self.values and self.differ().any():
            cell = self.quote(self.differ().argmax())
            raise InputError(f"{cell} can be read in two ways. Set {_SETTINGS[self.kind]}.")
        values = self.values.get(convention, next(iter(self.values.values())))
        return pd.api.extensions.take(values, self.codes, allow_fill=True)

    def quote(self, code: int | np.integer) -> str:
        """Return the text with this code and the location of its first cell, for a message."""
        return f"{locate(self.column, int((self.codes == code).argmax()))}: {self.texts[code][:40]!r}"


def _convention_of(options: ReadOptions, kind: ColumnType) -> Any:
    return options.decimal if kind == "number" else options.day_first


def _infer_type(codes: np.ndarray, texts: list[str]) -> ColumnType:
    """Return the type of most cells. A typing error among numbers is then reported, and not a category."""
    present = codes[codes >= 0]
    if not len(present):
        return "category"
    stride = math.ceil(len(present) / _SAMPLE_VALUES)
    sample, counts = np.unique(present[::stride], return_counts=True)
    tests: dict[ColumnType, Callable[[str], bool]] = {"number": is_number, "date": is_date}
    for kind, test in tests.items():
        fits = np.array([test(texts[code]) for code in sample])
        share = counts[fits].sum() / counts.sum()
        # In a few levels such as 2, 3, 4 and "5+", the words are too common to be typing errors.
        has_levels = len(texts) <= 8 and share < 0.9 and counts[~fits].min() > 1
        if share > 0.5 and not has_levels:
            return kind
    return "category"


def check_numbers(column: pd.Series, codes: bool = False, accepted: pd.Series | None = None) -> None:
    """Refuse numbers that float32 cannot hold.

    Args:
        codes: whether to also refuse a number that looks like a code for a missing value, such as -999.
        accepted: numbers that are known to be real values.
    """
    values = column.to_numpy()
    if (too_large := np.abs(values) > np.finfo(np.float32).max).any():
        raise InputError(
            f"{locate(column, too_large.argmax())}: {values[too_large][0]:g} is infinite or too large for "
            "float32. Correct it, or list it in task.missing."
        )
    if not codes:
        return
    distinct = np.unique(values[~np.isnan(values)])
    ends = [*distinct[:3], *distinct[-3:]]
    common = [value for value in ends if _CODE.fullmatch(f"{value:.10g}") or _CODE.fullmatch(f"{value:.7g}")]
    for value in ends[:1] + ends[-1:]:
        rest = distinct[~np.isin(distinct, [value, *common])]
        if len(rest) < 2 or (accepted is not None and accepted.eq(value).any()):
            continue
        count = np.count_nonzero(values == value)
        is_far = abs(value) > 4 * np.abs(rest).max()
        if value in common:
            is_below = value < 0 <= rest[0] or value < min(rest[0] - np.ptp(rest), -9)
            is_price = value > 0 and np.mean([f"{other:.7g}".endswith("9") for other in rest]) >= 0.5
            is_rare = -99 < value < 100 and count <= max(2, len(values) / 100)  # a rare -9 or 98 may be real
            is_code = (is_far or (is_below and count > 1)) and not is_price and not is_rare
        else:  # such as a repeated -200 among readings that are never negative
            is_code = (
                is_far and value <= -100 and value % 1 == 0 and count > 2 and rest[0] >= 0 and len(rest) > 4
            )
        if is_code:
            raise InputError(
                f"{locate(column, int((values == value).argmax()))}: {value:.10g} looks like a code for a "
                f"missing value, because the others run from {rest[0]:g} to {rest[-1]:g}. Set "
                f"task.missing=[{value:.10g}] or, if it is a real value, add the column to task.keep."
            )
