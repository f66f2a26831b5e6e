"""The statistics of training rows that a saved table encoding may hold."""

import numpy as np
import pandas as pd

from neuroevo.data.rarity import cluster_codes, common_range, min_holders, rounded_median


class SharedStatistics:
    """Statistics that reveal no value which only a few clusters of rows hold.

    Args:
        frame: the N training rows. The methods take columns of this frame.
        cluster: `[N]` a label that related rows share. With None, each row is a cluster.
    """

    def __init__(self, frame: pd.DataFrame, cluster: np.ndarray | None) -> None:
        self._cluster = cluster_codes(len(frame), cluster)
        self._min_clusters = min_holders(int(self._cluster.max(initial=0)) + 1)
        # With few clusters but many distinct rows, as for a few patients, one cluster's values stay private.
        if self._min_clusters == 1 and cluster is not None and min_holders(len(frame.drop_duplicates())) > 1:
            self._min_clusters = 2

    def is_common(self, rows: np.ndarray) -> bool:
        """Return whether these booleans mark at least two rows, and enough clusters."""
        return rows.sum() > 1 and len(np.unique(self._cluster[rows])) >= self._min_clusters

    def common_values(self, column: pd.Series) -> pd.Series:
        """Count the rows of each value that at least two rows and enough clusters hold, in sorted order."""
        by_value = pd.Series(self._cluster).groupby(column.to_numpy()).agg(["size", "nunique"])
        return by_value["size"][(by_value["size"] > 1) & (by_value["nunique"] >= self._min_clusters)]

    def median(self, values: np.ndarray) -> float:
        """Return the median, rounded so that it does not reveal the value of one row."""
        return rounded_median(values)

    def bounds(self, values: np.ndarray, column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
        """Return the range of `values`, which have a row for each cell of `column` that is not missing."""
        return common_range(values, self._cluster[column.notna()])


class ExactStatistics(SharedStatistics):
    """The exact statistics of version 0.3. A fallback from that version needs the encoding that they give."""

    def __init__(self, frame: pd.DataFrame) -> None:
        super().__init__(frame, None)
        self._min_clusters = 1

    def median(self, values: np.ndarray) -> float:
        return float(np.median(values))

    def bounds(self, values: np.ndarray, column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
        return values.min(axis=0), values.max(axis=0)
