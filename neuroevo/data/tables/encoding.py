"""From a table's columns to a model's floats, fitted on training rows and saved with the model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from neuroevo.core.errors import InputError
from neuroevo.data.tables.clock import calendar_part
from neuroevo.data.tables.columns import ColumnParser, ColumnType, type_of
from neuroevo.data.tables.encoders import ENCODERS, CategoryEncoder, DateEncoder, Encoder, NumberEncoder
from neuroevo.data.tables.lags import NO_FORECAST, Lags, lag_name
from neuroevo.data.tables.options import ReadOptions
from neuroevo.data.tables.source import Source
from neuroevo.data.tables.statistics import ExactStatistics, SharedStatistics
from neuroevo.data.tables.structure import Notes
from neuroevo.data.tables.trends import fit_slopes, has_trend, levels_tell

if TYPE_CHECKING:
    import torch

FORMAT = 2
MAX_ENCODED_VALUES = 250_000_000  # 1 GB of float32
_TREND_ROWS = 10_000


@dataclass(frozen=True, kw_only=True)
class Column:
    name: str
    type: ColumnType
    missing: int  # training rows without a value; if there were any, a feature flags the gaps
    encoder: Encoder | None  # None: the column never varied in training, or hardly any row had a value
    less: str | None = None  # another column, which is subtracted before this one is encoded

    @property
    def features(self) -> list[str]:
        if self.encoder is None:
            return []
        name = self.name if self.less is None else f"{self.name} - {self.less}"
        return self.encoder.features(name) + [f"{self.name} missing"] * bool(self.missing)

    def encode(self, frame: pd.DataFrame) -> list[np.ndarray]:
        """Blocks of its features."""
        if self.encoder is None or not self.features:
            return []
        values = self.encoder.encode(_values(frame, self.name, self.less))
        return [values, pd.isna(frame[self.name].to_numpy())[:, None]] if self.missing else [values]

    def elapsed(self, frame: pd.DataFrame) -> np.ndarray:
        """The days, or the number, since the middle of training, however far beyond it."""
        assert isinstance(self.encoder, NumberEncoder | DateEncoder)
        middle = self.encoder.fill - self.encoder.offset if isinstance(self.encoder, NumberEncoder) else 0
        return replace(self.encoder, seen=None).encode(frame[self.name])[:, 0] - middle


@dataclass(frozen=True)
class TableEncoding:
    """Imputes, one-hot encodes and expands dates. It does not scale: models own their scaling."""

    columns: Sequence[Column]
    source: Source
    # A regression's rise for each day or year of these columns. Their sum is the first feature.
    trend: dict[str, float] = field(default_factory=dict)

    @classmethod
    def fit(
        cls,
        frame: pd.DataFrame,
        y: np.ndarray | None = None,
        cluster: np.ndarray | None = None,
        exact: bool = False,
    ) -> "TableEncoding":
        """Learn from training rows, whose dtypes give the columns' types, and a regression's targets.

        Rows with one value in `cluster` count once where it decides whether a value is common enough to save.
        `exact` gives the encoding of version 0.3, for a fallback that was trained on it.
        """
        source = Source.of(frame)
        frame = frame.rename(columns=str)
        types = {name: type_of(frame[name]) for name in frame.columns}
        frame = ColumnParser(types, ReadOptions(missing=source.missing)).parse(frame)
        by_row = ExactStatistics(frame) if exact else SharedStatistics(frame, None)
        by_cluster = by_row if exact else SharedStatistics(frame, cluster)
        if source.lags is None:
            # A column that names the groups has one cluster for each value, and is a feature only by request.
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
        return ("trend",) * bool(self.trend) + tuple(name for one in self.columns for name in one.features)

    @property
    def level(self) -> int | None:
        """The feature to which the nets add: a regression's trend, or a trending series' newest value."""
        return 0 if self.trend or any(column.less for column in self.columns) else None

    def read(self, path: str | Path, **options: Any) -> pd.DataFrame:
        """A new file of the training table, with one row for each prediction, ready for `encode`.

        The index holds the row ids; for a forecaster, those of the rows that it forecasts from,
        and the column `NO_FORECAST` says why a row will get no answer.
        `options` are the fields of `ReadOptions`.
        """
        return pd.concat(self.chunks(path, ReadOptions(**options), Notes()))

    def chunks(self, path: str | Path, options: ReadOptions, notes: Notes) -> Iterator[pd.DataFrame]:
        """The rows of `read`, a few at a time. A forecaster's series has to be sorted, so it comes whole."""
        if (lags := self.source.lags) is None:
            yield from self.source.chunks(path, self._raw_types(), options, notes)
            return
        frame = lags.in_order(*self.source.chunks(path, self._raw_types(), options, notes, whole=True))
        if lags.time is not None:
            frame = frame.set_axis(frame[lags.time].astype(str).to_numpy())
        rows = lags.apply(frame)
        if len(rows) < len(frame):
            notes.add(f"The first {len(frame) - len(rows):,} rows are only history for the later forecasts.")
        yield self.source.attach(rows)

    def encode(self, frame: pd.DataFrame) -> "torch.Tensor":
        """Float32 `[N, features]`. Columns are found by name, and others are ignored.

        A forecaster also takes the raw series, and then gives a row for each time that has enough
        history, oldest first. A row that cannot be forecast is NaN, which no model answers.
        """
        import torch  # reading and fitting need none

        if not isinstance(frame, pd.DataFrame):
            raise InputError(f"A table's rows must be a pandas DataFrame, not {type(frame).__name__}.")
        lags = self.source.lags
        known = {
            one.name: one.encoder.categories
            for one in self.columns
            if isinstance(one.encoder, CategoryEncoder)
        }
        if lags is not None and self.columns[0].name not in frame.columns:
            raw = {name: known[lag_name(name, 0)] for name in lags.counts if lag_name(name, 0) in known}
            series = self.source.select(frame, self._raw_types(), raw)
            frame = self.source.attach(lags.apply(lags.in_order(series)))
        refused = frame[NO_FORECAST].to_numpy() != "" if lags and NO_FORECAST in frame.columns else []
        if len(frame) * len(self.features) > MAX_ENCODED_VALUES:
            raise InputError(
                f"{len(frame):,} rows of {len(self.features):,} features pass the limit of "
                f"{MAX_ENCODED_VALUES:,} values. Use fewer rows, or add columns to task.ignore."
            )
        types = {one.name: one.type for one in self.columns if one.features}
        frame = self.source.select(frame, types, {name: known[name] for name in known if name in types})
        rises = [self.trend[one.name] * one.elapsed(frame) for one in self.columns if one.name in self.trend]
        blocks = [np.sum(rises, axis=0)[:, None]] if rises else []
        blocks += [block for column in self.columns for block in column.encode(frame)]
        x = np.concatenate(blocks, axis=1, out=np.empty((len(frame), len(self.features)), np.float32))
        x[refused] = np.nan
        return torch.from_numpy(x)

    def describe(self, column: Column) -> str:
        if column.encoder is None:
            return "left out: it never varies, or is nearly always missing"
        if column.less is not None:
            return f"its difference from {column.less}"
        outcome = column.encoder.describe() + "; gaps flagged" * bool(column.missing)
        return outcome + "; the target's trend in it is carried on" * (column.name in self.trend)

    def to_json(self) -> dict[str, Any]:
        columns = [asdict(column) for column in self.columns]
        return {"format": FORMAT, "columns": columns, "source": self.source.to_json(), "trend": self.trend}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "TableEncoding":
        try:
            if data["format"] > FORMAT:
                raise InputError("This table encoding was saved by a newer neuroevo. Upgrade to read it.")
            columns = [
                Column(**{**one, "encoder": one["encoder"] and ENCODERS[one["type"]](**one["encoder"])})
                for one in data["columns"]
            ]
            return cls(columns, Source.from_json(data["source"]), data.get("trend", {}))
        except (AttributeError, KeyError, TypeError) as error:
            raise InputError(f"The saved table encoding is damaged: {error!r}.") from error

    def _raw_types(self) -> dict[str, ColumnType]:
        """The columns that a new file must have."""
        if self.source.lags is None:
            return {column.name: column.type for column in self.columns if column.features}
        types = {column.name: column.type for column in self.columns}
        return {name: types[lag_name(name, 0)] for name in self.source.lags.counts}


def _fit_lagged(frame: pd.DataFrame, lags: Lags, statistics: SharedStatistics) -> list[Column]:
    """A trend leads out of any training range, so the lags of such a target are given as changes."""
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
    outside = [one for one in columns.values() if one.name not in (newest, *earlier)]
    trending = [
        one.name for one in outside if one.type == "number" and one.encoder and has_trend(frame[one.name])
    ]
    if not trending or not levels_tell(frame, newest, earlier, trending):
        for name in trending:
            columns[name] = replace(
                columns[name], encoder=NumberEncoder.fit(frame[name], statistics, counts_up=True)
            )
        for name in earlier:
            encoder = NumberEncoder.fit(_values(frame, name, newest), statistics)
            columns[name] = replace(columns[name], encoder=encoder, less=newest)
    return list(columns.values())


def _fit_trend(frame: pd.DataFrame, columns: list[Column], y: np.ndarray) -> dict[str, float]:
    rows = np.random.default_rng(0).permutation(len(y))[:_TREND_ROWS]
    frame, y = frame.iloc[rows], y[rows]
    times, others = {}, [np.empty((len(y), 0))]
    for column in columns:
        if isinstance(encoder := column.encoder, DateEncoder):
            times[column.name] = column.elapsed(frame)
            others.append(encoder.encode(frame[column.name])[:, 1:])
        elif not isinstance(encoder, NumberEncoder) or not encoder.part:
            others += column.encode(frame)
        elif encoder.part in ("year", "time"):  # with a month's number too, they would explain any date
            times[column.name] = column.elapsed(frame)
    return fit_slopes(pd.DataFrame(times), np.hstack(others), y) if times else {}


def _values(frame: pd.DataFrame, name: str, less: str | None) -> pd.Series:
    return frame[name] if less is None else (frame[name] - frame[less]).rename(name)


def _fit_column(
    column: pd.Series, name: str, role: Literal["feature", "outside", "target"], statistics: SharedStatistics
) -> Column:
    """`name` is the file's. The last two roles are those of a forecast's columns."""
    kind = type_of(column)
    encoder: Encoder | None
    # The median of a few values would give those rows away.
    if column.nunique(dropna=False) < 2 or not statistics.is_common(column.notna().to_numpy()):
        encoder = None
    elif kind == "number":
        part = None if role == "target" else calendar_part(name, column)
        # What rises at every step of a series tells the time, whatever its name.
        counts_up = role == "outside" and not part and bool((column.diff().iloc[1:] > 0).all())
        encoder = NumberEncoder.fit(column, statistics, part, counts_up)
    elif kind == "date":
        # A forecaster is always used after its training dates, where a trend would be constant.
        encoder = DateEncoder.fit(column, statistics, trend=role == "feature")
    else:
        encoder = CategoryEncoder.fit(column, statistics)
    return Column(name=str(column.name), type=kind, missing=int(column.isna().sum()), encoder=encoder)
