"""How one column becomes floats. The fields of these classes are a stored format: add, never change."""

from dataclasses import dataclass, replace
from typing import ClassVar, get_args

import numpy as np
import pandas as pd

from neuroevo.data.centring import offset_of
from neuroevo.data.tables.clock import CALENDAR, DAY
from neuroevo.data.tables.columns import ColumnType, check_numbers
from neuroevo.data.tables.names import match_names
from neuroevo.data.tables.statistics import SharedStatistics

MAX_CATEGORIES = 32
_DAY = np.timedelta64(1, "D")
_EPOCH = pd.Timestamp(0).as_unit("s")
# From a cycle's first phase to its last. A net that saw a part of a cycle would guess at the rest.
_CYCLE_DAYS = {"month": 334, "weekday": 6, "hour": 23 / 24}


@dataclass(frozen=True, kw_only=True)
class NumberEncoder:
    type: ClassVar[ColumnType] = "number"
    fill: float
    offset: float = 0.0  # subtracted while the values are still float64
    # A column that tells the time is held within what training saw, since later times are sure to come.
    seen: list[float] | None = None
    part: str | None = None  # of `CALENDAR`; a value that it cannot have is left for the guard to judge

    @classmethod
    def fit(
        cls, column: pd.Series, statistics: SharedStatistics, part: str | None = None, counts_up: bool = False
    ) -> "NumberEncoder":
        check_numbers(column)
        values = column.dropna().to_numpy()
        return cls(
            fill=statistics.median(values),
            offset=offset_of(values),
            seen=list(map(float, statistics.bounds(values, column))) if part or counts_up else None,
            part=None if counts_up else part,
        )

    def features(self, name: str) -> list[str]:
        return [f"{name} {'-' if self.offset > 0 else '+'} {abs(self.offset)!r}" if self.offset else name]

    def encode(self, column: pd.Series) -> np.ndarray:
        check_numbers(column)
        values = column.to_numpy()
        values = np.where(np.isnan(values), self.fill, values)
        if self.seen:
            least, most = CALENDAR.get(self.part or "", (-np.inf, np.inf))
            values = np.where(
                (least <= values) & (values <= most), values.clip(self.seen[0], self.seen[1]), values
            )
        return values[:, None] - self.offset

    def describe(self) -> str:
        changes = [f"held from {self.seen[0]:.15g} to {self.seen[1]:.15g}"] if self.seen else []
        changes += [f"less {self.offset!r}"] * bool(self.offset)
        return f"{', '.join(changes) or 'as it is'}; {self.fill:g} where missing"


@dataclass(frozen=True, kw_only=True)
class CategoryEncoder:
    """A missing, rare or unseen value has 0 in every column."""

    type: ClassVar[ColumnType] = "category"
    categories: list[str]

    @classmethod
    def fit(cls, column: pd.Series, statistics: SharedStatistics) -> "CategoryEncoder":
        # A rare value, such as a name, belongs to its rows and must not be saved with the model.
        counts = statistics.common_values(column).sort_values(ascending=False, kind="stable")
        return cls(categories=sorted(counts.index[:MAX_CATEGORIES]))

    def features(self, name: str) -> list[str]:
        return [f"{name}={category}" for category in self.categories]

    def encode(self, column: pd.Series) -> np.ndarray:
        codes, values = pd.factorize(column.to_numpy())
        # One value at a time, so that a row's encoding does not depend on the rows beside it.
        matches = [match_names([value], self.categories).get(value) for value in values]
        places = np.array(
            [-1 if match is None else self.categories.index(match) for match in [*matches, None]]
        )
        return places[codes][:, None] == np.arange(len(self.categories))

    def describe(self) -> str:
        most = ", the most frequent" if len(self.categories) == MAX_CATEGORIES else ""
        return f"one-hot, {len(self.categories)} categories{most}"


@dataclass(frozen=True, kw_only=True)
class DateEncoder:
    """Days since `origin`, and the sine and cosine of each cycle, so that December lies beside January."""

    type: ClassVar[ColumnType] = "date"
    origin: str  # about the median date; counting from it keeps hours within float32's precision
    trend: bool
    cycles: list[str]
    seen: list[list[float]] | None = None  # each feature's least and greatest, within which it is held

    @classmethod
    def fit(cls, column: pd.Series, statistics: SharedStatistics, trend: bool) -> "DateEncoder":
        dates = column.dropna().sort_values()
        days = (dates.iloc[-1] - dates.iloc[0]) / _DAY
        cycles = [
            one for one, least in _CYCLE_DAYS.items() if days >= least and _phase(dates, one).nunique() > 1
        ]
        if dates.dt.is_month_start.all() or dates.dt.is_month_end.all():  # monthly: the weekday is noise
            cycles = [cycle for cycle in cycles if cycle != "weekday"]
        # An odd number of dates has no median halfway between two days.
        middle_day = statistics.median(((dates - _EPOCH) / _DAY).to_numpy()[1 - len(dates) % 2 :])
        middle = _EPOCH + np.timedelta64(round(middle_day * DAY * 1e6), "us")
        encoder = cls(origin=middle.isoformat(), trend=trend, cycles=cycles)
        seen = statistics.bounds(encoder.encode(column.dropna()), column)
        return replace(encoder, seen=[bound.tolist() for bound in seen])

    def features(self, name: str) -> list[str]:
        waves = [f"{name} {cycle} {wave}" for cycle in self.cycles for wave in ("sin", "cos")]
        return [f"{name} days"] * self.trend + waves

    def encode(self, column: pd.Series) -> np.ndarray:
        origin = pd.Timestamp(self.origin)
        dates = column.fillna(origin)
        parts = [(dates - origin) / _DAY] * self.trend
        for cycle in self.cycles:
            angle = 2 * np.pi * _phase(dates, cycle)
            parts += [np.sin(angle), np.cos(angle)]
        features = np.array(parts).reshape(len(parts), len(dates)).T
        return features.clip(self.seen[0], self.seen[1]) if self.seen else features

    def describe(self) -> str:
        parts = [f"days since {self.origin[:10]}"] * self.trend + [f"{cycle} cycle" for cycle in self.cycles]
        return ", ".join(parts) or "orders the rows"


Encoder = NumberEncoder | CategoryEncoder | DateEncoder
ENCODERS: dict[str, type[Encoder]] = {encoder.type: encoder for encoder in get_args(Encoder)}


def _phase(dates: pd.Series, cycle: str) -> pd.Series:
    """How far through the cycle each date is, from 0 to 1."""
    if cycle == "month":
        return (dates.dt.month - 1) / 12
    if cycle == "weekday":
        return dates.dt.day_of_week / 7
    return (dates - dates.dt.normalize()) / _DAY
