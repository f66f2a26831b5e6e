"""Statistics that several rows share, so that saving them reveals no single row.

A `cluster` argument is `[N]` labels of the rows that count once: duplicates, near-duplicates and the rows of
one group. The *holders* of a value are the clusters in which it occurs.
"""

import numpy as np

MIN_HOLDERS = 5  # the clusters that must hold a value before it is saved
CLUSTERS_PER_HOLDER = 50  # a small table needs fewer holders, or it would lose its ordinary values
STRICT_CLUSTERS_PER_HOLDER = 4  # the same, for `strict`
MAX_BINS = 128  # the most bins into which clusters are divided
GRID_STEPS = 20  # a rounded bound moves by less than the range's width divided by this


def min_holders(n_clusters: int, strict: bool = False) -> int:
    """Return how many of `n_clusters` clusters must hold a value for it to count as common.

    `strict` asks for MIN_HOLDERS in small samples too. Use it where a narrow range costs no accuracy.
    """
    return min(MIN_HOLDERS, 1 + n_clusters // (STRICT_CLUSTERS_PER_HOLDER if strict else CLUSTERS_PER_HOLDER))


def cluster_codes(n_rows: int, cluster: np.ndarray | None) -> np.ndarray:
    """Return `[N]` labels that number the clusters from 0. Without `cluster`, each row is its own."""
    return np.arange(n_rows) if cluster is None else np.unique(cluster, return_inverse=True)[1]


def bins_of(n_rows: int, cluster: np.ndarray | None, strict: bool = False) -> tuple[list[np.ndarray], int]:
    """Divide whole clusters among a few bins at random. Return the rows of each bin, and `min_holders`.

    A value that occurs in k bins occurs in at least k clusters, so it is enough to keep each bin's extremes.
    """
    codes = cluster_codes(n_rows, cluster)
    n_clusters = int(codes.max()) + 1
    bin_of_row = np.random.default_rng(0).permutation(n_clusters)[codes] % MAX_BINS
    bins = [np.flatnonzero(bin_of_row == number) for number in range(min(n_clusters, MAX_BINS))]
    return bins, min_holders(n_clusters, strict)


def range_of_bins(lows: np.ndarray, highs: np.ndarray, holders: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper bounds that `holders` bins reach, given each bin's `[bins, ...]` extremes.

    A bound is exact if it is the extreme of that many bins. Any other bound is rounded inwards.
    """
    lows = np.sort(lows, axis=0)
    highs = np.sort(highs, axis=0)
    low = lows[holders - 1].astype(np.float64)
    high = highs[-holders].astype(np.float64)
    width = np.where(high > low, high - low, 1)
    step = grid_step(width)
    slack = 1e-4  # a share of a step, needed because 0.3 in float32 is not a whole number of tenths
    rounded_low = np.ceil(low / step - slack) * step
    rounded_high = np.floor(high / step + slack) * step
    shared = max(holders, 2) if len(lows) > 1 else 1
    keeps_low = (lows[shared - 1] == lows[0]) | (high <= low)
    keeps_high = (highs[-shared] == highs[-1]) | (high <= low)
    return np.where(keeps_low, low, rounded_low), np.where(keeps_high, high, rounded_high)


def grid_step(width: np.ndarray | float) -> np.ndarray:
    """Return the power of ten to which values that spread over a positive `width` are rounded."""
    return 10.0 ** np.floor(np.log10(width / GRID_STEPS))


def rounded_median(values: np.ndarray) -> float:
    """Return the median, rounded so that it is not the exact value of the row in the middle."""
    lower, median, upper = np.quantile(values, [0.25, 0.5, 0.75]).tolist()
    if lower == upper:  # then half of the rows have this value, so it reveals nothing
        return median
    return round(median, -round(np.log10(grid_step(upper - lower))))


def common_range(values: np.ndarray, cluster: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper bounds of `[N, ...]` values, leaving out what only a few clusters reach."""
    bins, holders = bins_of(len(values), cluster)
    lows = np.stack([values[rows].min(axis=0) for rows in bins])
    highs = np.stack([values[rows].max(axis=0) for rows in bins])
    return range_of_bins(lows, highs, holders)
