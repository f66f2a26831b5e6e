"""How often inputs recur in a log, which the certificate must take into account.

Calibration rows are chosen input by input, so that no stage was trained on them. They represent new inputs.
But real traffic also brings the frequent inputs back, and it brings some inputs in long bursts.
"""

import numpy as np

BURST_SPAN = 0.1  # the rows of a burst all lie within this share of the log
MIN_EVIDENCE = 0.25  # without this floor, a single storm of retries would make any log too short


def sampled_repeats(
    inputs: np.ndarray, rows: np.ndarray, in_parts: np.ndarray, n_calibrated: int, rng: np.random.Generator
) -> np.ndarray:
    """Sample the `rows` that repeat an earlier input, at the rate at which new inputs reach calibration.

    Together with one row for each calibration input, the result is a uniform sample of the log's rows. In it,
    each input weighs as much as it does in the traffic.

    Args:
        inputs: `[N]` labels, which are equal for rows with the same input.
        rows: The positions from which the calibration rows were drawn.
        in_parts: The positions that some part of the split holds. The others duplicate a training row.
        n_calibrated: The number of distinct inputs in the calibration part.
        rng: The source of the sample.
    """
    kept = np.intersect1d(rows, in_parts)
    first_rows = kept[np.unique(inputs[kept], return_index=True)[1]]
    is_repeat = ~np.isin(rows, first_rows)
    rate = n_calibrated / len(first_rows)
    return rows[is_repeat & (rng.random(len(rows)) < rate)]


def evidence_per_cluster(cluster: np.ndarray, are_groups: bool) -> float:
    """Return how many independent rows each cluster of the log is worth, if all its rows are used.

    That is 1 unless a few long bursts or large groups hold most of the rows (Kish's effective sample size).
    An input that keeps coming back throughout the log is not a burst: each of its rows is a separate draw.

    Args:
        cluster: `[N]` cluster labels, in the order of the log.
        are_groups: Whether the clusters are the user's groups, each of which counts as a burst.
    """
    _, first, sizes = np.unique(cluster, return_index=True, return_counts=True)
    last = len(cluster) - 1 - np.unique(cluster[::-1], return_index=True)[1]
    span = (last - first + 1) / len(cluster)
    is_unbroken = (last - first + 1 == sizes) & (span < 1)
    is_burst = are_groups | (span <= BURST_SPAN) | is_unbroken
    effective_rows = len(cluster) ** 2 / np.where(is_burst, sizes.astype(float) ** 2, sizes).sum()
    return float(np.clip(effective_rows / len(sizes), MIN_EVIDENCE, 1))
