"""Encoders, which turn one column into floats.

Each has `fit`, `features`, `encode` and `describe`. The last gives a few words for `neuroevo inspect`. Their
fields are saved in run folders: add fields, but change none.
"""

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
# The days that the training dates must span for a cycle to become a feature. A network that saw only a part
# of a cycle would have to guess the rest.
_CYCLE_DAYS = {"month": 334, "weekday": 6, "hour": 23 / 24}


@dataclass(frozen=True, kw_only=True)
class NumberEncoder:
    """Encodes a number as one feature, and fills missing values with the training median."""

    type: ClassVar[ColumnType] = "number"
    fill: float  # replaces a missing value
    offset: float = 0.0  # subtracted while the values are still float64
    # The training range of a column that holds a time. Later times will come, so they are clipped to it.
    seen: list[float] | None = None
    part: str | None = None  # a key of `CALENDAR`; an impossible value is left for the range check

    @classmethod
    def fit(
        cls, column: pd.Series, statistics: SharedStatistics, part: str | None = None, counts_up: bool = False
    ) -> "NumberEncoder":
        """Fit on a column. `part` is its key in `CALENDAR`. `counts_up` says that it rises in each row."""
        check_numbers(column)
        values = column.dropna().to_numpy()
        return cls(
            fill=statistics.median(values),
            offset=offset_of(values),
            seen=list(map(float, statistics.bounds(values, column))) if part or counts_up else None,
            part=None if counts_up else part,
        )

    def features(self, name: str) -> list[str]:
        """Return the name of the one feature, which shows any offset."""
        return [f"{name} {'-' if self.offset > 0 else '+'} {abs(self.offset)!r}" if self.offset else name]

    def encode(self, column: pd.Series) -> np.ndarray:
        """Return float64 `[rows, 1]`."""
        check_numbers(column)
        values = column.to_numpy()
        values = np.where(np.isnan(values), self.fill, values)
        if self.seen:
            low, high = CALENDAR.get(self.part or "", (-np.inf, np.inf))
            is_possible = (low <= values) & (values <= high)
            values = np.where(is_possible, values.clip(self.seen[0], self.seen[1]), values)
        return values[:, None] - self.offset

    def describe(self) -> str:
        changes = [f"clipped from {self.seen[0]:.15g} to {self.seen[1]:.15g}"] if self.seen else []
        changes += [f"minus {self.offset!r}"] if self.offset else []
        return f"{', '.join(changes) or 'unchanged'}; {self.fill:g} where missing"


@dataclass(frozen=True, kw_only=True)
class CategoryEncoder:
    """Encodes a category as one-hot features. A missing, rare or new value has 0 in all of them."""

    type: ClassVar[ColumnType] = "category"
    categories: list[str]

    @classmethod
    def fit(cls, column: pd.Series, statistics: SharedStatistics) -> "CategoryEncoder":
        """Choose the most frequent categories of a training column."""
        # A rare value, such as a name, may be private, so it must not be saved with the model.
        counts = statistics.common_values(column).sort_values(ascending=False, kind="stable")
        return cls(categories=sorted(counts.index[:MAX_CATEGORIES]))

    def features(self, name: str) -> list[str]:
        """Return a name such as `colour=red` for each category."""
        return [f"{name}={category}" for category in self.categories]

    def encode(self, column: pd.Series) -> np.ndarray:
        """Return booleans `[rows, categories]`."""
        codes, values = pd.factorize(column.to_numpy())
        # One value at a time, so that a row's encoding does not depend on the rows beside it.
        matches = [match_names([value], self.categories).get(value) for value in values]
        positions = [-1 if match is None else self.categories.index(match) for match in [*matches, None]]
        return np.array(positions)[codes][:, None] == np.arange(len(self.categories))

    def describe(self) -> str:
        most = ", the most frequent" if len(self.categories) == MAX_CATEGORIES else ""
        return f"one-hot, {len(self.categories)} categories{most}"


@dataclass(frozen=True, kw_only=True)
class DateEncoder:
    """Encodes a date as the days since `origin`, and as the sine and cosine of each cycle.

    With sine and cosine, December lies next to January.
    """

    type: ClassVar[ColumnType] = "date"
    origin: str  # near the median date, so that float32 is precise enough for hours
    trend: bool  # whether the days since `origin` are a feature
    cycles: list[str]  # keys of `_CYCLE_DAYS`
    seen: list[list[float]] | None = None  # the minimum and maximum of each feature, to which it is clipped

    @classmethod
    def fit(cls, column: pd.Series, statistics: SharedStatistics, trend: bool) -> "DateEncoder":
        """Choose the origin, and the cycles that the training dates cover."""
        dates = column.dropna().sort_values()
        days = (dates.iloc[-1] - dates.iloc[0]) / _DAY
        cycles = [
            name for name in _CYCLE_DAYS if days >= _CYCLE_DAYS[name] and _phase(dates, name).nunique() > 1
        ]
        if dates.dt.is_month_start.all() or dates.dt.is_month_end.all():  # monthly: the weekday is noise
            cycles = [cycle for cycle in cycles if cycle != "weekday"]
        # With an odd number of dates, the median cannot fall halfway between two of them.
        middle_day = statistics.median(((dates - _EPOCH) / _DAY).to_numpy()[1 - len(dates) % 2 :])
        middle = _EPOCH + np.timedelta64(round(middle_day * DAY * 1e6), "us")
        encoder = cls(origin=middle.isoformat(), trend=trend, cycles=cycles)
        seen = statistics.bounds(encoder.encode(column.dropna()), column)
        return replace(encoder, seen=[bound.tolist() for bound in seen])

    def features(self, name: str) -> list[str]:
        """Return the names of the features: the days, if `trend` is set, and then two for each cycle."""
        waves = [f"{name} {cycle} {wave}" for cycle in self.cycles for wave in ("sin", "cos")]
        return [f"{name} days", *waves] if self.trend else waves

    def encode(self, column: pd.Series) -> np.ndarray:
        """Return float64 `[rows, features]`. A missing date is encoded as `origin`."""
        origin = pd.Timestamp(self.origin)
        dates = column.fillna(origin)
        parts = [(dates - origin) / _DAY] if self.trend else []
        for cycle in self.cycles:
            angle = 2 * np.pi * _phase(dates, cycle)
            parts += [np.sin(angle), np.cos(angle)]
        features = np.array(parts).reshape(len(parts), len(dates)).T
        return features.clip(self.seen[0], self.seen[1]) if self.seen else features

    def describe(self) -> str:
        parts = [f"days since {self.origin[:10]}"] if self.trend else []
        parts += [f"{cycle} cycle" for cycle in self.cycles]
        return ", ".join(parts) or "orders the rows"


Encoder = NumberEncoder | CategoryEncoder | DateEncoder
ENCODERS: dict[str, type[Encoder]] = {encoder.type: encoder for encoder in get_args(Encoder)}


def _phase(dates: pd.Series, cycle: str) -> pd.Series:
    """Return the position of each date within the cycle, from 0 to 1."""
    if cycle == "month":
        return (dates.dt.month - 1) / 12
    if cycle == "weekday":
        return dates.dt.day_of_week / 7
    return (dates - dates.dt.normalize()) / _DAY
