"""Choosing a featuriser for the training rows, and fitting it. `data/featurizer.py` defines its parts."""

import math
from collections import Counter

import numpy as np
import torch
from torch import Tensor

from neuroevo.core.batches import tensors_of
from neuroevo.data.featurizer import Bag, Features, Featurizer, Moments, Spectrum, Values
from neuroevo.data.inputs import subsample
from neuroevo.data.layout import Field, Layout, holds_tokens
from neuroevo.data.log import Inputs, as_log, collated, map_batches, shortest_and_longest, without_long_rows
from neuroevo.data.pooling import PoolingSettings
from neuroevo.data.ranges import Range, common_ranges
from neuroevo.train.bag import fit_bag
from neuroevo.train.lengths import fit_lengths

SAMPLE_ROWS = 256  # the rows from which the kind of each tensor is judged
SIGNAL_STEPS = 256  # from this length on, `[channels, time]` is a signal, and is read as spectra
FRAMES = 24  # a signal is cut into at least this many frames, unless they would be very short
BANDS = 24  # the most frequency bands
FLOOR = 1e-3  # the floor of a band's energy, as a share of the median energy
BAG_WIDTH = 16  # the most columns of a token table
MAX_VALUES = 4096  # a tensor with more values in a row is not read as it is


def is_signal(shape: tuple[int | None, ...]) -> bool:
    """Return whether rows of this shape look like `[channels, time]` signals, such as sound."""
    return len(shape) == 2 and None not in shape and (shape[1] or 0) >= max(SIGNAL_STEPS, 4 * (shape[0] or 0))


@torch.no_grad()
def fit_featurizer(
    x: Inputs, scores: Tensor | None, pooling: PoolingSettings, cluster: np.ndarray | None = None
) -> tuple[Featurizer, Tensor]:
    """Return a featuriser for the training rows `x`, and their features, on which the nets train.

    Args:
        x: The N training rows.
        scores: The fallback's `[N, classes]` logits for them. With None, the featuriser has only its checks.
        pooling: How to shrink large images.
        cluster: `[N]` labels of the rows that count once.
    """
    layout = as_log(x).layout
    sample = _sample(x, SAMPLE_ROWS)
    parts: dict[str, Features] = {}
    for field in layout.fields:
        if scores is not None and (
            part := _features_for(field, sample[field.name], x, scores.shape[1], pooling)
        ):
            parts[field.name] = part
    dtypes = {field.name: field.dtype for field in layout.fields if not field.is_float}
    featurizer = Featurizer(parts, _ranges(x, layout, cluster), fit_lengths(x, cluster), dtypes).to(x.device)
    bags = {name: part for name, part in parts.items() if isinstance(part, Bag)}
    held_out_features = {
        name: fit_bag(bag, name, x, scores, cluster) for name, bag in bags.items() if scores is not None
    }
    features = map_batches(featurizer.features, x)
    start = 0
    for name, part in parts.items():
        if name in held_out_features:
            features[:, start : start + part.shape[0]] = held_out_features[name]
        start += math.prod(part.shape)
    return featurizer, features


def _sample(x: Inputs, count: int) -> dict[str, Tensor]:
    return tensors_of(collated(without_long_rows(x[subsample(len(x), count)])))


def _ranges(x: Inputs, layout: Layout, cluster: np.ndarray | None) -> dict[str, tuple[float, float]]:
    """Return the values that each tensor may hold. Booleans and bytes are limited by their dtype alone."""
    common = common_ranges(x, cluster)
    ranges = {}
    for field in layout.fields:
        if field.dtype in ("bool", "uint8"):
            continue
        # Zero is always included, as it usually is the padding.
        seen = Range(common[field.name].low.clamp(max=0), common[field.name].high.clamp(min=0))
        low, high = (bound.item() for bound in seen.widened())
        if not field.is_float:
            # A negative id does not mean the same as a large one, and a mask has no third value.
            low = low if seen.low < 0 else 0
            high = high if seen.high > 1 else seen.high.item()
        if holds_tokens(field) and field.ragged_axes:
            padding = _padding_token(field.name, x)
            low, high = min(low, padding), max(high, padding)
        ranges[field.name] = (low, high)
    return ranges


def _features_for(
    field: Field, sample: Tensor, x: Inputs, n_classes: int, pooling: PoolingSettings
) -> Features | None:
    """Return the module that reads one tensor, or None for a mask or a tensor too large to be of use."""
    shape = tuple(sample.shape[1:])
    size = math.prod(shape)
    if field.shape and len(sample.unique()) <= 2 and (field.ragged_axes or not field.is_float):
        return None
    if holds_tokens(field):
        return Bag(min(BAG_WIDTH, n_classes - 1), _padding_token(field.name, x), size)
    if field.ragged_axes:
        fixed_size = math.prod(filter(None, field.shape))
        return Moments(field.ragged_axes, fixed_size, 2 * size) if 2 * fixed_size <= MAX_VALUES else None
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
    """Return the name of the tensor that holds ragged tokens and the token that pads it, if there is one."""
    sample = _sample(x, 16)
    for field in as_log(x).layout.fields:
        if holds_tokens(field) and field.ragged_axes and len(sample[field.name].unique()) > 2:  # not a mask
            return field.name, _padding_token(field.name, x)
    return None


def _padding_token(name: str, x: Inputs) -> int:
    """Return the token that the shortest row gains in a batch with the longest, or -1 if it gains none."""
    pair = shortest_and_longest(x)
    alone = tensors_of(collated(x[pair[:1]]))[name][0].tolist()
    padded = tensors_of(collated(x[pair]))[name][0].tolist()
    return next(iter(Counter(padded) - Counter(alone)), -1)
