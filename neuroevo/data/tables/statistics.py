"""The statistics of a table's training rows that its saved encoding may hold."""

import numpy as np
import pandas as pd

from neuroevo.data.rarity import cluster_codes, common_range, min_holders, rounded_median


class SharedStatistics:
    """They give away no value that only a few clusters of rows hold. Columns are those of `frame`."""

    def __init__(self, frame: pd.DataFrame, cluster: np.ndarray | None) -> None:
        self._cluster = cluster_codes(len(frame), cluster)
        self._holders = min_holders(int(self._cluster.max(initial=0)) + 1)
        # A few large groups, such as patients, are not a few inputs that repeat by nature.
        if self._holders == 1 and cluster is not None and min_holders(len(frame.drop_duplicates())) > 1:
            self._holders = 2

    def is_common(self, rows: np.ndarray) -> bool:
        """Return whether these booleans mark at least two rows, and enough clusters."""
        return rows.sum() > 1 and len(np.unique(self._cluster[rows])) >= self._holders

    def common_values(self, column: pd.Series) -> pd.Series:
        """Count the rows of each value that at least two rows and enough clusters hold, in sorted order."""
        by_value = pd.Series(self._cluster).groupby(column.to_numpy()).agg(["size", "nunique"])
        return by_value["size"][(by_value["size"] > 1) & (by_value["nunique"] >= self._holders)]

    def median(self, values: np.ndarray) -> float:
        return rounded_median(values)

    def bounds(self, values: np.ndarray, column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
        """Return the range of `values`, which have a row for each cell of `column` that is not missing."""
        return common_range(values, self._cluster[column.notna()])


class ExactStatistics(SharedStatistics):
    """Those of version 0.3. A fallback that it trained on a table reads only the encoding that they give."""

    def __init__(self, frame: pd.DataFrame) -> None:
        super().__init__(frame, None)
        self._holders = 1

    def median(self, values: np.ndarray) -> float:
        return float(np.median(values))

    def bounds(self, values: np.ndarray, column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
        return values.min(axis=0), values.max(axis=0)
