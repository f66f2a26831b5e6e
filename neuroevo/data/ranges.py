"""The range of values in the training rows, without the extremes that only a few rows reach.

These ranges are saved with a model, so they must not reveal any single row. `rarity.py` has the rule.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neuroevo.core.batches import ONLY, Batch, tensors_of
from neuroevo.data.layout import with_tensors
from neuroevo.data.log import Inputs, as_log, batches_of
from neuroevo.data.rarity import bins_of, range_of_bins

REACH = 3.0  # stages may answer for values up to this many widths of the training range outside that range


class Range(NamedTuple):
    """Float64 bounds that broadcast over one tensor of a batch."""

    low: Tensor
    high: Tensor

    @property
    def varies(self) -> Tensor:
        """True where the range holds more than one value."""
        return self.high > self.low

    def widened(self) -> "Range":
        """Return the range within which the stages may answer."""
        reach = REACH * (self.high - self.low)
        return Range(self.low - reach, self.high + reach)

    def clamp(self, x: Tensor) -> Tensor:
        return x.clamp(self.low.to(x), self.high.to(x))


def common_ranges(
    x: Inputs, cluster: np.ndarray | None = None, axes: int = 0, strict: bool = False
) -> dict[str, Range]:
    """Return the range of values that several clusters of rows reach, for each tensor of `x` by its name.

    Args:
        x: The inputs of N rows.
        cluster: `[N]` labels of the rows that count once. Without them, every row counts.
        axes: How many leading axes of a row get a range for each position. A ragged tensor gets one range.
        strict: As in `rarity.min_holders`.
    """
    bins, holders = bins_of(len(x), cluster, strict)
    fields = as_log(x).layout.fields
    kept_axes = {field.name: 0 if field.ragged_axes else axes for field in fields}
    by_bin = [_extremes(x[rows], kept_axes) for rows in bins]
    ranges = {}
    for name in kept_axes:
        lows = np.stack([extremes[name].low.numpy() for extremes in by_bin])
        highs = np.stack([extremes[name].high.numpy() for extremes in by_bin])
        ranges[name] = Range(*map(torch.from_numpy, range_of_bins(lows, highs, holders)))
    if cluster is not None and not any(bounds.varies.any() for bounds in ranges.values()):
        # Inputs such as a single one-hot category repeat by nature, and each cluster has a feature to itself.
        return common_ranges(x, None, axes, strict)
    return ranges


def _extremes(x: Inputs, kept_axes: dict[str, int]) -> dict[str, Range]:
    """Return the exact range of each tensor, for each position on the given number of leading row axes."""
    found: dict[str, list[Tensor]] = {name: [] for name in kept_axes}
    for _, batch in batches_of(x):
        for name, tensor in tensors_of(batch).items():
            reduced = [0, *range(1 + kept_axes[name], tensor.ndim)]
            found[name] += [tensor.amin(reduced, True), tensor.amax(reduced, True)]
    return {name: Range(*torch.cat(ends).cpu().double().aminmax(dim=0)) for name, ends in found.items()}


def without_outliers(x: Tensor, cluster: np.ndarray | None = None) -> Tensor:
    """Clamp training rows to the range within which stages answer, which leaves ordinary rows as they are.

    A saved mean or spread then reveals neither one row's far value nor a feature that only a few rows set.
    """
    allowed = common_ranges(x, cluster, axes=1 if x.ndim == 4 else x.ndim - 1)[ONLY].widened()
    is_inside = all(torch.equal(allowed.clamp(extreme), extreme) for extreme in x.aminmax(dim=0))
    return x if is_inside else allowed.clamp(x)


def without_rare_features(x: Tensor, train: Tensor, cluster: np.ndarray | None = None) -> Tensor:
    """Return `x` with the usual value in each feature that only a few clusters of the `train` rows set.

    A model that is fitted on the result has no weight or split that reveals those features.
    """
    common = common_ranges(train, cluster, axes=train.ndim - 1)[ONLY]
    return torch.where(common.varies.to(x.device), x, common.low.to(x))


def without_extremes(
    x: Inputs, cluster: np.ndarray | None = None, strict: bool = False
) -> Callable[[Batch], Batch]:
    """Return a function that clamps a batch's floats to the common range in `x` of each feature or channel.

    Statistics of the clamped rows, such as their extremes and their mean, are safe to save.
    """
    ranges = common_ranges(x, cluster, axes=1, strict=strict)

    def clamped(batch: Batch) -> Batch:
        tensors = {
            name: ranges[name].clamp(tensor) if tensor.is_floating_point() else tensor
            for name, tensor in tensors_of(batch).items()
        }
        return with_tensors(batch, tensors)

    return clamped
