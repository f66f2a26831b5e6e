"""Choosing a featuriser for the training rows, and fitting it."""

import math
from collections import Counter

import numpy as np
import torch
from torch import Tensor

from neuroevo.cascade.guard import REACH
from neuroevo.cascade.models.protocol import run_batched
from neuroevo.core.batches import Batch, tensors_of
from neuroevo.data.featurizer import BUCKETS, Bag, Features, Featurizer, Moments, Spectrum, Values
from neuroevo.data.inputs import subsample
from neuroevo.data.layout import Field, Layout
from neuroevo.data.log import Inputs, collated, in_order, layout_of, spans_of
from neuroevo.data.pooling import PoolingSettings

SAMPLE_ROWS = 256
SIGNAL_STEPS = 256  # from this length on, `[channels, time]` is a signal, and is read as spectra
FRAMES, BANDS, FLOOR = 24, 24, 1e-3  # the floor is a share of the median band's energy
BAG_WIDTH, BAG_ROWS, FOLDS, RIDGE = 16, 100_000, 5, 8.0
MAX_VALUES = 4096  # of a tensor that is read as it is


def is_signal(shape: tuple[int | None, ...]) -> bool:
    return len(shape) == 2 and None not in shape and (shape[1] or 0) >= max(SIGNAL_STEPS, 4 * (shape[0] or 0))


@torch.no_grad()
def fit_featurizer(x: Inputs, scores: Tensor, pooling: PoolingSettings) -> tuple[Featurizer, Tensor]:
    """And the features of `x`, on which the nets train. `scores` are the fallback's."""
    sample = collated(x[subsample(len(x), SAMPLE_ROWS)])
    layout, tensors = layout_of(x) or Layout.of(sample), tensors_of(sample)
    parts: dict[str, Features] = {}
    for field in layout.fields:
        if part := _features_for(field, tensors[field.name], x, scores.shape[1], pooling):
            parts[field.name] = part
    featurizer = Featurizer(parts, _ranges(x, layout)).to(x.device)
    unseen = {name: _fit_bag(one, name, x, scores) for name, one in parts.items() if isinstance(one, Bag)}
    features, start = run_batched(featurizer, x), 0
    for name, part in parts.items():
        if name in unseen:
            features[:, start : start + part.shape[0]] = unseen[name]
        start += math.prod(part.shape)
    return featurizer, features


def _ranges(x: Inputs, layout: Layout) -> dict[str, tuple[float, float]]:
    names = [field.name for field in layout.fields if field.is_float]

    def extremes(batch: Batch) -> Tensor:
        return torch.stack([torch.stack(tensors_of(batch)[name].float().aminmax()) for name in names])[None]

    if not names:
        return {}
    found = torch.cat([extremes(collated(x[span])) for span in spans_of(x)])
    pairs = zip(names, found[..., 0].amin(0).tolist(), found[..., 1].amax(0).tolist(), strict=True)
    # Padding is as a rule zero, and a constant tensor says nothing of how far it may move.
    wide = ((name, min(low, 0), max(high, 0)) for name, low, high in pairs)
    return {name: (low - REACH * (high - low), high + REACH * (high - low)) for name, low, high in wide}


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


def holds_tokens(field: Field) -> bool:
    return field.dtype in ("int64", "int32") and len(field.shape) == 1


def padding_of(x: Inputs) -> tuple[str, int] | None:
    """The name of the tensor that holds ragged tokens, and the token that pads it."""
    layout, sample = layout_of(x), tensors_of(collated(x[subsample(len(x), 16)]))
    ragged = [one.name for one in layout.fields if holds_tokens(one) and None in one.shape] if layout else []
    return next(((name, _padding(name, x)) for name in ragged if len(sample[name].unique()) > 2), None)


def _padding(name: str, x: Inputs) -> int:
    """The token that the shortest row gains beside the longest; -1 if there is none."""
    if isinstance(x, Tensor):
        return -1
    ends = [int(x.sizes.argmin()), int(x.sizes.argmax())]
    alone, padded = (tensors_of(collated(x[rows]))[name][0].tolist() for rows in (ends[:1], ends))
    return next(iter(Counter(padded) - Counter(alone)), -1)


def _fit_bag(bag: Bag, name: str, x: Inputs, scores: Tensor) -> Tensor:
    """By ridge regression on the leading directions of the scores.

    It gives each row's features from a fit without that row, or the nets would learn to trust them too much.
    """
    from scipy.sparse import csr_matrix
    from sklearn.linear_model import Ridge

    spans = spans_of(x)
    batches = [bag.buckets(tensors_of(collated(x[span]))[name]) for span in spans]
    rows = [np.arange(len(x))[span] for span in spans]
    entries = [
        (np.repeat(own, 2 * real.sum(1).cpu().numpy()), buckets[real].flatten().cpu().numpy())
        for own, (buckets, real) in zip(rows, batches, strict=True)
    ]
    row, column = map(np.concatenate, zip(*entries, strict=True))
    counts = csr_matrix((np.ones(len(row)), (row, column)), (len(x), 2 * BUCKETS))

    centred = (scores - scores.mean(1, keepdim=True)).double().cpu()
    centred -= centred.mean(0)
    targets = (centred @ torch.linalg.eigh(centred.T @ centred)[1][:, -bag.table.shape[1] :]).numpy()

    def table(kept: np.ndarray) -> Tensor:
        kept = kept[subsample(len(kept), BAG_ROWS)]
        weights = Ridge(RIDGE, solver="sparse_cg", tol=1e-3).fit(counts[kept], targets[kept]).coef_
        return bag.table.new_tensor(np.atleast_2d(weights).T)

    fold, features = np.arange(len(x)) % FOLDS, bag.table.new_zeros(len(x), *bag.shape)
    for number in range(FOLDS):
        others, own = table(np.flatnonzero(fold != number)), fold == number
        features[own] = in_order([bag.summary(others, *batch) for batch in batches], spans)[own]
    bag.table.copy_(table(np.arange(len(x))))
    return features
