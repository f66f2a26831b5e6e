"""Giving the channels of an int8 tensor similar ranges, because they all share one grid.

Each channel is divided by a *factor* before it is rounded, and the weights that read it are multiplied by it.
That makes the rounding of the small channels finer, and that of their weights coarser.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from neuroevo.compress.calibration import Observed

STRENGTHS = np.linspace(0, 1, 5)  # the factors are the channels' ranges to one of these powers
MIN_EFFECT = 0.25  # a channel that hardly varied may do so later, so it keeps this share of a typical range
WEIGHT_ERROR_FACTOR = 4  # the error of a weight is the same at every pixel, so pooling does not reduce it
MIN_RANGE = 1e-4
MAX_OUTPUTS = 256  # of a layer, so many outputs are enough to judge the error


class Reader(NamedTuple):
    """A layer that reads a tensor, with its `[outputs, channels of a group, taps]` weights."""

    observed: Observed
    weights: np.ndarray


def channel_factors(readers: Sequence[Reader], others: Sequence[Observed]) -> np.ndarray:
    """Return the `[channels]` factors, at most 1, that give these layers' outputs the least error.

    The layers may read different tensors, if those are added to each other and so must share their factors.
    `others` are the further tensors in those sums. No layer reads them, but they are rounded too.
    """
    gains = np.sqrt(sum(np.square(_by_group(reader)).sum((1, 3)).ravel() for reader in readers)) + 1e-30
    ranges = _relative_ranges([reader.observed.size for reader in readers], gains)
    # A channel that responds to rare inputs has no reliable range, and new inputs would be clipped. So each
    # strength is judged with factors from half of the rows, and with grids that must cover all of them.
    early_ranges = _relative_ranges([reader.observed.early_size for reader in readers], gains)

    def error(strength: float) -> float:
        factors = early_ranges**strength
        inherited = max((_step(observed, factors) for observed in others), default=0)
        return sum(_error(reader, factors, inherited) for reader in readers)

    return (ranges ** min(STRENGTHS, key=error)).astype(np.float32)


def _relative_ranges(sizes: list[np.ndarray], gains: np.ndarray) -> np.ndarray:
    """Return each channel's range as a share of the largest. `gains` says how strongly each is read."""
    ranges = np.max(sizes, 0).astype(np.float64)
    if not 0 < ranges.max() < np.inf:
        return np.ones(len(ranges))
    least = MIN_EFFECT * np.median(ranges * gains) / gains
    return (np.maximum(ranges, least) / ranges.max()).clip(MIN_RANGE, 1)


def _step(observed: Observed, factors: np.ndarray) -> float:
    return ((observed.high / factors).max(initial=0) - (observed.low / factors).min(initial=0)) / 255


def _by_group(reader: Reader) -> np.ndarray:
    """Return some of the weights as `[groups, outputs of a group, channels of a group, taps]`."""
    weights = reader.weights
    by_group = weights.reshape(len(reader.observed.mean) // weights.shape[1], -1, *weights.shape[1:])
    return by_group[:, :: -(-by_group.shape[1] // MAX_OUTPUTS)]


def _error(reader: Reader, factors: np.ndarray, inherited_step: float) -> float:
    """Return the variance that rounding adds to the layer's outputs, as a share of their own variance."""
    observed = reader.observed
    input_noise = (_step(observed, factors) ** 2 + inherited_step**2) * observed.nonzero_share
    weights = _by_group(reader)
    groups, _, channels, taps = weights.shape
    factors = factors.reshape(groups, 1, channels)
    squares = np.square(weights).sum(3) * factors**2
    variances = observed.variance.reshape(groups, 1, channels) / factors**2
    from_inputs = input_noise * squares.sum(2)
    weight_steps = (np.abs(weights).max(3) * factors).max(2) / 127
    from_weights = WEIGHT_ERROR_FACTOR * weight_steps**2 * taps * variances.sum(2)
    signal = (squares * variances).sum(2)
    return float(((from_inputs + from_weights) / (signal + 0.01 * np.median(signal) + 1e-30)).mean())
