"""Warning about values in a new table that training did not have. The encoding accepts them silently."""

from collections import Counter

import pandas as pd

from neuroevo.data.tables.encoders import MAX_CATEGORIES, CategoryEncoder
from neuroevo.data.tables.encoding import TableEncoding
from neuroevo.data.tables.lags import NO_FORECAST
from neuroevo.data.tables.names import listing


class Novelty:
    """Counts new categories, new missing values, and rows without a forecast, over the chunks of a table."""

    def __init__(self, encoding: TableEncoding) -> None:
        self._columns = [column for column in encoding.columns if column.features]
        self._gaps: Counter[str] = Counter()
        self._unseen: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._is_series = encoding.source.lags is not None
        self._no_forecast: Counter[str] = Counter()

    def update(self, rows: pd.DataFrame) -> None:
        """Count a chunk of parsed rows, as `TableEncoding.chunks` yields it."""
        if self._is_series:
            refused = rows[NO_FORECAST].ne("").to_numpy()
            self._no_forecast.update(rows[NO_FORECAST][refused])
            rows = rows[~refused]
        for column in self._columns:
            values = rows[column.name]
            encoder = column.encoder
            if not column.missing:
                self._gaps[column.name] += int(values.isna().sum())
            # At the limit, some training values had no feature either, so a value without one is not new.
            if isinstance(encoder, CategoryEncoder) and len(encoder.categories) < MAX_CATEGORIES:
                unseen = values[values.notna() & ~encoder.encode(values).any(axis=1)]
                if len(unseen):
                    self._unseen[column.name] += len(unseen)
                    self._examples.setdefault(column.name, str(unseen.iloc[0])[:40])

    def warnings(self) -> list[str]:
        """Return a sentence for each kind of finding."""
        found = [f"{count:,} of the rows got no forecast: {why}." for why, count in self._no_forecast.items()]
        if self._unseen:
            name, count = self._unseen.most_common(1)[0]
            others = [other for other in self._unseen if other != name]
            also = f" The same is true of: {listing(others)}." if others else ""
            found.append(
                f"Column {name!r} has values that were absent or rare in training, such as "
                f"{self._examples[name]!r}, in {count:,} of the rows. They match no known category.{also}"
            )
        if gaps := +self._gaps:  # the plus sign drops counts of zero
            counts = listing(f"{count:,} in {name}" for name, count in gaps.most_common())
            found.append(f"Missing values were filled in, in columns that had none in training: {counts}.")
        return found
