"""The range of each tensor of the training rows, without the extremes that only a few rows reach."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neuroevo.core.batches import ONLY, Batch, tensors_of
from neuroevo.data.layout import with_tensors
from neuroevo.data.log import Inputs, Log, collated, spans_of
from neuroevo.data.rarity import bins_of, range_of_bins

REACH = 3.0  # how many times its width a value may lie outside the training range


class Range(NamedTuple):
    """Float64 bounds that broadcast over a batch's tensor."""

    low: Tensor
    high: Tensor

    @property
    def varies(self) -> Tensor:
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
    """Return the range of each tensor of `x` that several clusters of rows reach, by the tensor's name.

    The first `axes` axes of a row have a range for each position. A ragged tensor has a single range.
    `strict` is as in `min_holders`.
    """
    ragged = [field.name for field in x.layout.fields if None in field.shape] if isinstance(x, Log) else []
    bins, holders = bins_of(len(x), cluster, strict)
    extremes: dict[str, list[tuple[Tensor, Tensor]]] = {}
    for rows in bins:
        found: dict[str, list[Tensor]] = {}
        for batch in batches_of(x[rows]):
            for name, tensor in tensors_of(batch).items():
                reduced = [0, *range(1 if name in ragged else 1 + axes, tensor.ndim)]
                found.setdefault(name, []).extend([tensor.amin(reduced, True), tensor.amax(reduced, True)])
        for name, ends in found.items():
            extremes.setdefault(name, []).append(torch.cat(ends).cpu().double().aminmax(dim=0))
    ranges = {}
    for name, pairs in extremes.items():
        lows, highs = (torch.stack(side).numpy() for side in zip(*pairs, strict=True))
        ranges[name] = Range(*map(torch.from_numpy, range_of_bins(lows, highs, holders)))
    if cluster is not None and not any(own.varies.any() for own in ranges.values()):
        # Inputs such as a single one-hot category repeat by nature, and each has a feature to itself.
        return common_ranges(x, None, axes, strict)
    return ranges


def batches_of(x: Inputs) -> Iterator[Batch]:
    """Yield the rows of `x` in batches that fit in memory, in any order."""
    return (collated(x[span]) for span in spans_of(x))


def without_outliers(x: Tensor, cluster: np.ndarray | None = None) -> Tensor:
    """Clamp training rows to the range within which stages answer, which leaves ordinary rows as they are.

    A saved mean or spread then shows neither one row's far value nor a feature that only a few rows set.
    """
    allowed = common_ranges(x, cluster, axes=1 if x.ndim == 4 else x.ndim - 1)[ONLY].widened()
    least, most = x.aminmax(dim=0)
    is_inside = all(torch.equal(allowed.clamp(end), end) for end in (least, most))
    return x if is_inside else allowed.clamp(x)


def without_rare_features(x: Tensor, train: Tensor, cluster: np.ndarray | None = None) -> Tensor:
    """Return `x` with the usual value in each feature that only a few clusters of the `train` rows set.

    A model that is fitted on the result has no weight or split that shows those features.
    """
    common = common_ranges(train, cluster, axes=train.ndim - 1)[ONLY]
    return torch.where(common.varies.to(x.device), x, common.low.to(x))


def without_extremes(
    x: Inputs, cluster: np.ndarray | None = None, strict: bool = False
) -> Callable[[Batch], Batch]:
    """Return a function that clamps a batch's floats to what is common in `x`, by feature or channel.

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
