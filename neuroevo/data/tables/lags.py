"""Turning a series into rows that hold only what was known at the time."""

from dataclasses import dataclass

import pandas as pd
from pandas.api.extensions import ExtensionArray

from neuroevo.data.tables.columns import place, type_of
from neuroevo.errors import InputError


def lag_name(column: str, lag: int) -> str:
    return f"{column}[t-{lag}]" if lag else f"{column}[t]"


@dataclass(frozen=True, kw_only=True)
class Lags:
    """Row t of the result serves to forecast the target `horizon` rows after t."""

    target: str
    counts: dict[str, int]  # how many of each column's values, from t backwards
    horizon: int
    time: str | None = None  # the date column that orders the rows

    @property
    def history(self) -> int:
        """The rows that one forecast needs."""
        return max(self.counts.values())

    def in_order(self, series: pd.DataFrame) -> pd.DataFrame:
        if self.time is None:
            return series
        dates = series[self.time]
        for wrong, fault in ((dates.isna(), "is missing"), (dates.duplicated(), "occurs twice")):
            if wrong.any():
                raise InputError(
                    f"{place(dates, wrong.argmax())}: the date {fault}. A forecast needs one series with one "
                    "row for each time. If the rows are such a series, add this column to task.ignore."
                )
        return series.sort_values(self.time)

    def apply(self, series: pd.DataFrame) -> pd.DataFrame:
        """One row, with its index label, for each row of an ordered series that has enough history."""
        started = int(
            series[self.target].notna().cummax().sum()
        )  # there is nothing to fill earlier gaps from
        if started < self.history:
            raise InputError(
                f"A forecast needs {self.history} rows from the first value of {self.target!r} on, "
                f"but there are {started}."
            )
        lagged: dict[str, ExtensionArray] = {}
        for name, count in self.counts.items():
            known = series[name].ffill() if type_of(series[name]) == "number" else series[name]
            lagged |= {lag_name(name, lag): known.shift(lag).array for lag in range(count)}
        return pd.DataFrame(lagged, index=series.index).tail(started - self.history + 1)
