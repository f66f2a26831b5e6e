"""The encoding of a table's columns as a model's input. It is fitted on training rows, and saved."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from neuroevo.core.batches import Array, as_tensors
from neuroevo.core.errors import InputError
from neuroevo.data.tables.clock import calendar_part
from neuroevo.data.tables.columns import ColumnParser, ColumnType, type_of
from neuroevo.data.tables.encoders import ENCODERS, CategoryEncoder, DateEncoder, Encoder, NumberEncoder
from neuroevo.data.tables.lags import NO_FORECAST, Lags, lag_name
from neuroevo.data.tables.options import ReadOptions
from neuroevo.data.tables.source import Source
from neuroevo.data.tables.statistics import ExactStatistics, SharedStatistics
from neuroevo.data.tables.structure import Notes
from neuroevo.data.tables.trends import fit_slopes, has_trend, levels_help

FORMAT = 2
MAX_ENCODED_VALUES = 250_000_000  # 1 GB of float32
_TREND_ROWS = 10_000


@dataclass(frozen=True, kw_only=True)
class Column:
    """One column of the training table, with its encoder."""

    name: str
    type: ColumnType
    missing: int  # the training rows without a value; if there were any, a feature marks missing values
    encoder: Encoder | None  # None if the column never varied in training, or nearly no row had a value
    less: str | None = None  # another column, which is subtracted before this one is encoded

    @property
    def features(self) -> list[str]:
        """The names of the features that this column gives."""
        if self.encoder is None:
            return []
        name = self.name if self.less is None else f"{self.name} - {self.less}"
        return self.encoder.features(name) + ([f"{self.name} missing"] if self.missing else [])

    def encode(self, frame: pd.DataFrame) -> list[np.ndarray]:
        """Return this column's features for the rows of `frame`, as blocks of shape `[rows, k]`."""
        if self.encoder is None or not self.features:
            return []
        values = self.encoder.encode(_values(frame, self.name, self.less))
        return [values, pd.isna(frame[self.name].to_numpy())[:, None]] if self.missing else [values]

    def elapsed(self, frame: pd.DataFrame) -> np.ndarray:
        """Return `[rows]` the time since the training median, in days or the column's units, unclipped."""
        assert isinstance(self.encoder, NumberEncoder | DateEncoder)
        middle = self.encoder.fill - self.encoder.offset if isinstance(self.encoder, NumberEncoder) else 0
        return replace(self.encoder, seen=None).encode(frame[self.name])[:, 0] - middle


@dataclass(frozen=True)
class TableEncoding:
    """Fills missing values, one-hot encodes categories and expands dates. Scaling is left to the models."""

    columns: Sequence[Column]
    source: Source
    # For a regression, the target's slope over each of these time columns. The trend is the first feature.
    trend: dict[str, float] = field(default_factory=dict)

    @classmethod
    def fit(
        cls,
        frame: pd.DataFrame,
        y: np.ndarray | None = None,
        cluster: np.ndarray | None = None,
        exact: bool = False,
    ) -> "TableEncoding":
        """Fit an encoding on training rows.

        Args:
            frame: the N training rows. Their dtypes give the types of the columns.
            y: `[N]` the targets of a regression, in which a trend is looked for.
            cluster: `[N]` a label that related rows share. Only common values may be saved, and related rows
                count once towards that.
            exact: whether to give the encoding of version 0.3, for a fallback that was trained on it.
        """
        source = Source.of(frame)
        frame = frame.rename(columns=str)
        types = {name: type_of(frame[name]) for name in frame.columns}
        frame = ColumnParser(types, ReadOptions(missing=source.missing)).parse(frame)
        by_row = ExactStatistics(frame) if exact else SharedStatistics(frame, None)
        by_cluster = by_row if exact else SharedStatistics(frame, cluster)
        if source.lags is None:
            # Each value of the group column is in one cluster only, so its rows are counted instead.
            columns = [
                _fit_column(frame[name], name, "feature", by_row if name == source.kept_group else by_cluster)
                for name in frame.columns
            ]
        else:
            columns = _fit_lagged(frame, source.lags, by_row)
        encoding = cls(columns, source)
        if not encoding.features:
            raise InputError("No feature column varies in the training rows, so there is nothing to learn.")
        if y is None or source.lags:
            return encoding
        return replace(encoding, trend=_fit_trend(frame, columns, y))

    @property
    def features(self) -> tuple[str, ...]:
        """The names of the features, in the order in which `encode` gives them."""
        names = tuple(name for column in self.columns for name in column.features)
        return ("trend", *names) if self.trend else names

    @property
    def level(self) -> int | None:
        """The feature to which a network's output is added, or None.

        It is the trend of a regression, or the newest value of a series with a trend.
        """
        return 0 if self.trend or any(column.less for column in self.columns) else None

    def read(self, path: str | Path, **options: Any) -> pd.DataFrame:
        """Read a new file with the training table's columns, and return rows that `encode` takes.

        The index holds the row ids. For a forecast, they are the ids of the rows that it starts from, and the
        column `NO_FORECAST` says why a row will get no answer. `options` are fields of `ReadOptions`.
        """
        return pd.concat(self.chunks(path, ReadOptions(**options), Notes()))

    def chunks(self, path: str | Path, options: ReadOptions, notes: Notes) -> Iterator[pd.DataFrame]:
        """Yield the rows of `read` in chunks. A series has to be sorted, so it is one chunk."""
        if (lags := self.source.lags) is None:
            yield from self.source.chunks(path, self.raw_types(), options, notes)
            return
        frame = lags.in_order(*self.source.chunks(path, self.raw_types(), options, notes, whole=True))
        if lags.time is not None:
            frame = frame.set_axis(frame[lags.time].astype(str).to_numpy())
        rows = lags.apply(frame)
        if len(rows) < len(frame):
            notes.add(f"The first {len(frame) - len(rows):,} rows serve only as history for forecasts.")
        yield self.source.attach(rows)

    def encode(self, frame: pd.DataFrame) -> Array:
        """Return the result of `array` as a tensor."""
        return as_tensors(self.array(frame))

    def array(self, frame: pd.DataFrame) -> np.ndarray:
        """Return float32 features `[N, features]`. Columns are found by name, and other columns are ignored.

        For a forecast, `frame` may also be the series without lags. The result then has a row for each time
        with enough history, oldest first. A row that cannot be forecast is NaN, which no model answers.
        """
        if not isinstance(frame, pd.DataFrame):
            raise InputError(f"A table's rows must be a pandas DataFrame, not {type(frame).__name__}.")
        lags = self.source.lags
        known = {
            column.name: column.encoder.categories
            for column in self.columns
            if isinstance(column.encoder, CategoryEncoder)
        }
        if lags is not None and self.columns[0].name not in frame.columns:
            raw = {name: known[lag_name(name, 0)] for name in lags.counts if lag_name(name, 0) in known}
            series = self.source.select(frame, self.raw_types(), raw)
            frame = self.source.attach(lags.apply(lags.in_order(series)))
        refused = frame[NO_FORECAST].to_numpy() != "" if lags and NO_FORECAST in frame.columns else []
        if len(frame) * len(self.features) > MAX_ENCODED_VALUES:
            raise InputError(
                f"{len(frame):,} rows of {len(self.features):,} features are over the limit of "
                f"{MAX_ENCODED_VALUES:,} values. Use fewer rows, or add columns to task.ignore."
            )
        types = {column.name: column.type for column in self.columns if column.features}
        frame = self.source.select(frame, types, {name: known[name] for name in known if name in types})
        times = [column for column in self.columns if column.name in self.trend]
        rises = [self.trend[column.name] * column.elapsed(frame) for column in times]
        blocks = [np.sum(rises, axis=0)[:, None]] if rises else []
        blocks += [block for column in self.columns for block in column.encode(frame)]
        x = np.concatenate(blocks, axis=1, out=np.empty((len(frame), len(self.features)), np.float32))
        x[refused] = np.nan
        return x

    def describe(self, column: Column) -> str:
        """Return a few words on how the column is encoded, for `neuroevo inspect`."""
        if column.encoder is None:
            return "left out: it never varies, or is nearly always missing"
        if column.less is not None:
            return f"its difference from {column.less}"
        text = column.encoder.describe() + ("; missing values marked" if column.missing else "")
        return f"{text}; the target's trend over it is continued" if column.name in self.trend else text

    def to_json(self) -> dict[str, Any]:
        """Return the encoding as plain data that `from_json` reads."""
        columns = [asdict(column) for column in self.columns]
        return {"format": FORMAT, "columns": columns, "source": self.source.to_json(), "trend": self.trend}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "TableEncoding":
        """Rebuild an encoding that this or an earlier version saved."""
        try:
            if data["format"] > FORMAT:
                raise InputError("This table encoding was saved by a newer neuroevo. Upgrade to read it.")
            columns = [
                Column(
                    **{**saved, "encoder": saved["encoder"] and ENCODERS[saved["type"]](**saved["encoder"])}
                )
                for saved in data["columns"]
            ]
            return cls(columns, Source.from_json(data["source"]), data.get("trend", {}))
        except (AttributeError, KeyError, TypeError) as error:
            raise InputError(f"The saved table encoding is damaged: {error!r}.") from error

    def raw_types(self) -> dict[str, ColumnType]:
        """Return the type of each column that a new file must have."""
        if self.source.lags is None:
            return {column.name: column.type for column in self.columns if column.features}
        types = {column.name: column.type for column in self.columns}
        return {name: types[lag_name(name, 0)] for name in self.source.lags.counts}


def _fit_lagged(frame: pd.DataFrame, lags: Lags, statistics: SharedStatistics) -> list[Column]:
    """Fit the columns of a forecast.

    A target with a trend will leave its training range. Its earlier values are therefore encoded as
    differences from the newest value.
    """
    newest = lag_name(lags.target, 0)
    columns = {
        lag_name(name, lag): _fit_column(
            frame[lag_name(name, lag)], name, "target" if name == lags.target else "outside", statistics
        )
        for name, count in lags.counts.items()
        for lag in range(count)
    }
    earlier = [lag_name(lags.target, lag) for lag in range(1, lags.counts[lags.target])]
    if not earlier or not has_trend(frame[newest]):
        return list(columns.values())
    numbers = [name for name, column in columns.items() if isinstance(column.encoder, NumberEncoder)]
    trending = [name for name in numbers if name not in (newest, *earlier) and has_trend(frame[name])]
    if not trending or not levels_help(frame, newest, earlier, trending):
        for name in trending:
            encoder = NumberEncoder.fit(frame[name], statistics, counts_up=True)
            columns[name] = replace(columns[name], encoder=encoder)
        for name in earlier:
            encoder = NumberEncoder.fit(_values(frame, name, newest), statistics)
            columns[name] = replace(columns[name], encoder=encoder, less=newest)
    return list(columns.values())


def _fit_trend(frame: pd.DataFrame, columns: list[Column], y: np.ndarray) -> dict[str, float]:
    """Return the slope of `y` over each time column in which it has a steady trend."""
    rows = np.random.default_rng(0).permutation(len(y))[:_TREND_ROWS]
    frame = frame.iloc[rows]
    times = {}
    others = [np.empty((len(rows), 0))]
    for column in columns:
        if isinstance(encoder := column.encoder, DateEncoder):
            times[column.name] = column.elapsed(frame)
            others.append(encoder.encode(frame[column.name])[:, 1:])
        elif not isinstance(encoder, NumberEncoder) or not encoder.part:
            others += column.encode(frame)
        elif encoder.part in ("year", "time"):  # other parts are left out, or they would explain any date
            times[column.name] = column.elapsed(frame)
    return fit_slopes(pd.DataFrame(times), np.hstack(others), y[rows]) if times else {}


def _values(frame: pd.DataFrame, name: str, less: str | None) -> pd.Series:
    return frame[name] if less is None else (frame[name] - frame[less]).rename(name)


def _fit_column(
    column: pd.Series, name: str, role: Literal["feature", "outside", "target"], statistics: SharedStatistics
) -> Column:
    """Fit one column. `name` is its name in the file. A forecast has the roles "target" and "outside"."""
    kind = type_of(column)
    encoder: Encoder | None
    # The median of a few values would reveal those rows.
    if column.nunique(dropna=False) < 2 or not statistics.is_common(column.notna().to_numpy()):
        encoder = None
    elif kind == "number":
        part = None if role == "target" else calendar_part(name, column)
        # A column that rises at every step of a series is a time, whatever its name.
        counts_up = role == "outside" and not part and bool((column.diff().iloc[1:] > 0).all())
        encoder = NumberEncoder.fit(column, statistics, part, counts_up)
    elif kind == "date":
        # A forecaster is always used after its training dates, where the clipped days would be constant.
        encoder = DateEncoder.fit(column, statistics, trend=role == "feature")
    else:
        encoder = CategoryEncoder.fit(column, statistics)
    return Column(name=str(column.name), type=kind, missing=int(column.isna().sum()), encoder=encoder)
