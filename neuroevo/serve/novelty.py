"""What a new table holds that the training table did not, and that encoding would pass over in silence."""

from collections import Counter

import pandas as pd

from neuroevo.data.tables.encoders import MAX_CATEGORIES, CategoryEncoder
from neuroevo.data.tables.encoding import TableEncoding
from neuroevo.data.tables.lags import NO_FORECAST
from neuroevo.data.tables.names import listing


class Novelty:
    def __init__(self, encoding: TableEncoding) -> None:
        self._columns = [column for column in encoding.columns if column.features]
        self._gaps: Counter[str] = Counter()
        self._unseen: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._is_series = encoding.source.lags is not None
        self._no_forecast: Counter[str] = Counter()

    def look_at(self, rows: pd.DataFrame) -> None:
        """`rows` are typed, as `TableEncoding.read` gives them."""
        if self._is_series:
            refused = rows[NO_FORECAST].ne("").to_numpy()
            self._no_forecast.update(rows[NO_FORECAST][refused])
            rows = rows[~refused]
        for column in self._columns:
            values, encoder = rows[column.name], column.encoder
            if not column.missing:
                self._gaps[column.name] += int(values.isna().sum())
            # Past the limit, training too had values without a feature.
            if isinstance(encoder, CategoryEncoder) and len(encoder.categories) < MAX_CATEGORIES:
                unseen = values[values.notna() & ~encoder.encode(values).any(axis=1)]
                if len(unseen):
                    self._unseen[column.name] += len(unseen)
                    self._examples.setdefault(column.name, str(unseen.iloc[0])[:40])

    def warnings(self) -> list[str]:
        found = [f"{count:,} of the rows got no forecast: {why}." for why, count in self._no_forecast.items()]
        if self._unseen:
            name, count = self._unseen.most_common(1)[0]
            others = [other for other in self._unseen if other != name]
            found.append(
                f"Column {name!r} has a value that training did not, or had only once, such as "
                f"{self._examples[name]!r}, in {count:,} of the rows. It counts as none of the known ones."
                + f" The same holds for: {listing(others)}."
                * bool(others)
            )
        if gaps := +self._gaps:
            counts = listing(f"{count:,} in {name}" for name, count in gaps.most_common())
            found.append(f"Values are missing where training had no gaps, and were filled in: {counts}.")
        return found
