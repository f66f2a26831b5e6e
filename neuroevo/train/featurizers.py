"""Choosing a featuriser for the training rows, and fitting it."""

import math
from collections import Counter

import numpy as np
import torch
from torch import Tensor

from neuroevo.core.batches import tensors_of
from neuroevo.data.featurizer import Bag, Features, Featurizer, Moments, Spectrum, Values
from neuroevo.data.inputs import subsample
from neuroevo.data.layout import Field, Layout, holds_tokens
from neuroevo.data.log import Inputs, collated, layout_of, without_long_rows
from neuroevo.data.pooling import PoolingSettings
from neuroevo.data.ranges import Range, common_ranges
from neuroevo.runtimes.model import run_batched
from neuroevo.train.bag import fit_bag
from neuroevo.train.lengths import fit_lengths

SAMPLE_ROWS = 256
SIGNAL_STEPS = 256  # from this length on, `[channels, time]` is a signal, and is read as spectra
FRAMES, BANDS, FLOOR = 24, 24, 1e-3  # the floor is a share of the median band's energy
BAG_WIDTH = 16
MAX_VALUES = 4096  # of a tensor that is read as it is


def is_signal(shape: tuple[int | None, ...]) -> bool:
    return len(shape) == 2 and None not in shape and (shape[1] or 0) >= max(SIGNAL_STEPS, 4 * (shape[0] or 0))


@torch.no_grad()
def fit_featurizer(
    x: Inputs, scores: Tensor, pooling: PoolingSettings, cluster: np.ndarray | None = None
) -> tuple[Featurizer, Tensor]:
    """Return the featuriser, and the features of `x`, on which the nets train.

    `scores` are the fallback's, and `cluster` names the rows that count once.
    """
    sample = collated(without_long_rows(x[subsample(len(x), SAMPLE_ROWS)]))
    layout, tensors = layout_of(x) or Layout.of(sample), tensors_of(sample)
    parts: dict[str, Features] = {}
    for field in layout.fields:
        if part := _features_for(field, tensors[field.name], x, scores.shape[1], pooling):
            parts[field.name] = part
    dtypes = {field.name: field.dtype for field in layout.fields if not field.is_float}
    featurizer = Featurizer(parts, _ranges(x, layout, cluster), fit_lengths(x, cluster), dtypes).to(x.device)
    bags = {name: part for name, part in parts.items() if isinstance(part, Bag)}
    unseen = {name: fit_bag(bag, name, x, scores, cluster) for name, bag in bags.items()}
    features, start = run_batched(featurizer.features, x), 0
    for name, part in parts.items():
        if name in unseen:
            features[:, start : start + part.shape[0]] = unseen[name]
        start += math.prod(part.shape)
    return featurizer, features


def _ranges(x: Inputs, layout: Layout, cluster: np.ndarray | None) -> dict[str, tuple[float, float]]:
    """The values that each tensor may hold. Booleans and bytes have a range by their type."""
    common, ranges = common_ranges(x, cluster), {}
    for field in layout.fields:
        if field.dtype in ("bool", "uint8"):
            continue
        # Padding is as a rule zero.
        own = Range(common[field.name].low.clamp(max=0), common[field.name].high.clamp(min=0))
        low, high = (bound.item() for bound in own.widened())
        if not field.is_float:
            # A negative id means something else than a large one, and a mask has no third value.
            low = low if own.low < 0 else 0
            high = high if own.high > 1 else own.high.item()
        if holds_tokens(field) and None in field.shape:
            padding = _padding(field.name, x)
            low, high = min(low, padding), max(high, padding)
        ranges[field.name] = (low, high)
    return ranges


def _features_for(
    field: Field, sample: Tensor, x: Inputs, n_classes: int, pooling: PoolingSettings
) -> Features | None:
    """None for a mask, and for a tensor too large to be of use."""
    shape, size = tuple(sample.shape[1:]), sample[0].numel()
    if field.shape and len(sample.unique()) <= 2 and (None in field.shape or not field.is_float):
        return None
    if holds_tokens(field):
        return Bag(min(BAG_WIDTH, n_classes - 1), _padding(field.name, x), size)
    if None in field.shape:
        fixed = math.prod(one for one in field.shape if one)
        axes = [axis for axis, one in enumerate(field.shape, 1) if one is None]
        return Moments(axes, fixed, 2 * size) if 2 * fixed <= MAX_VALUES else None
    if is_signal(shape):
        return _spectrum(sample.float())
    if pooled := pooling.for_shape(shape):
        return Values((shape[0], pooled.height, pooled.width), pooled.macs(shape))
    return Values(shape or (1,), 0) if size <= MAX_VALUES else None


def _spectrum(sample: Tensor) -> Spectrum:
    channels, time = sample.shape[1:]
    width = max(2 ** int(math.log2(time / FRAMES)), 16)
    n_bands = min(BANDS, width // 4)
    energy = Spectrum(channels, time, width, n_bands, 0).to(sample.device)(sample).exp()
    return Spectrum(channels, time, width, n_bands, FLOOR * energy[energy > 0].median().nan_to_num(1).item())


def padding_of(x: Inputs) -> tuple[str, int] | None:
    """The name of the tensor that holds ragged tokens, and the token that pads it."""
    layout, sample = layout_of(x), tensors_of(collated(without_long_rows(x[subsample(len(x), 16)])))
    ragged = [one.name for one in layout.fields if holds_tokens(one) and None in one.shape] if layout else []
    return next(((name, _padding(name, x)) for name in ragged if len(sample[name].unique()) > 2), None)


def _padding(name: str, x: Inputs) -> int:
    """The token that the shortest row gains beside the longest; -1 if there is none."""
    if isinstance(x, Tensor):
        return -1
    ends = [int(x.sizes.argmin()), int(x.sizes.argmax())]
    alone, padded = (tensors_of(collated(x[rows]))[name][0].tolist() for rows in (ends[:1], ends))
    return next(iter(Counter(padded) - Counter(alone)), -1)
