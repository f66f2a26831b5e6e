"""Finding the lengths of the training rows, and how they are padded. `data/lengths.py` holds the result."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from neuroevo.core.batches import tensors_of
from neuroevo.data.inputs import subsample
from neuroevo.data.lengths import Lengths
from neuroevo.data.log import Inputs, as_log, batches_of, collated
from neuroevo.data.rarity import cluster_codes

SAMPLE_ROWS = 1024  # the random rows that are examined
END_ROWS = 32  # besides those, this many of the smallest rows and of the largest
REGULAR_SHARE = 0.99  # padding must show the length of this share of rows, as a text may hold its token


def fit_lengths(x: Inputs, cluster: np.ndarray | None = None) -> list[Lengths]:
    """Return the lengths that the training rows cover, on their ragged axes and in fixed-size masks.

    `cluster` is `[N]` labels of the rows that count once.
    """
    layout = as_log(x).layout
    if layout.is_plain:
        return []
    codes = cluster_codes(len(x), cluster)
    rows = np.union1d(subsample(len(x), SAMPLE_ROWS), _end_rows(as_log(x).sizes, codes))
    x = x[rows]
    codes = codes[rows]
    found = [_ragged_lengths(x, axes, widths, codes) for axes, widths in _ragged_axes(x)]
    for field in layout.fields:
        if len(field.shape) == 1 and field.shape[0] and (mask := _fixed_mask(x, field.name, codes)):
            found.append(mask)
    return found


def _end_rows(sizes: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return the positions of the smallest and the largest rows, taking each cluster once."""
    ends = []
    for order in (np.argsort(sizes, kind="stable"), np.argsort(-sizes, kind="stable")):
        first_of_cluster = np.sort(np.unique(codes[order], return_index=True)[1])
        ends.append(order[first_of_cluster[:END_ROWS]])
    return np.concatenate(ends)


def _bounds(lengths: np.ndarray, codes: np.ndarray) -> tuple[int, int]:
    """Return the shortest and the longest length that two clusters reach, so neither reveals a row."""
    order = np.argsort(lengths, kind="stable")
    if len(np.unique(codes)) < 3:
        return int(lengths.min()), int(lengths.max())
    shortest = lengths[order[codes[order] != codes[order[0]]][0]]
    longest = lengths[order[codes[order] != codes[order[-1]]][-1]]
    return int(shortest), int(longest)


def _ragged_axes(x: Inputs) -> list[tuple[list[tuple[str, int]], np.ndarray]]:
    """Group the ragged axes that are equally long in every row. Return each group with its `[N]` lengths."""
    lengths: dict[tuple[str, int], list[int]] = {
        (field.name, axis): [] for field in as_log(x).layout.fields for axis in field.ragged_axes
    }
    for row in range(len(x) if lengths else 0):
        tensors = tensors_of(collated(x[[row]]))
        for (name, axis), found in lengths.items():
            found.append(tensors[name].shape[axis])
    groups: dict[tuple[int, ...], list[tuple[str, int]]] = {}
    for key, found in lengths.items():
        groups.setdefault(tuple(found), []).append(key)
    return [(group, np.array(found)) for found, group in groups.items()]


def _ragged_lengths(x: Inputs, axes: list[tuple[str, int]], widths: np.ndarray, codes: np.ndarray) -> Lengths:
    """Return the `Lengths` of one group of axes, with the tensors whose padding shows each row's length."""
    unpadded = Lengths(axes, *_bounds(widths, codes), padding={})
    pair = [int(widths.argmin()), int(widths.argmax())]
    padded = tensors_of(collated(x[pair]))
    axis_of = dict(axes)
    fields = as_log(x).layout.fields
    names = [field.name for field in fields if field.name in axis_of and len(field.ragged_axes) == 1]
    for pads_left in (False, True):
        # If the padding is on this side, it is the value at this end of the shortest row.
        end = 0 if pads_left else -1
        padding = {name: padded[name].select(axis_of[name], end)[0].flatten()[0].item() for name in names}
        guess = unpadded._replace(padding=padding, pads_left=pads_left)
        fits_pair = _shows_length(guess, padded, widths[pair])
        shares = _shares_shown(guess, x, widths)
        reliable = [name for name in names if fits_pair[name].all() and shares[name] >= REGULAR_SHARE]
        if reliable:
            return guess._replace(padding={name: padding[name] for name in reliable})
    return unpadded


def _fixed_mask(x: Inputs, name: str, codes: np.ndarray) -> Lengths | None:
    """Return the lengths that the tensor `name` shows, if it is a mask of rows padded to one size."""
    counts = np.zeros(len(x), np.int64)
    for span, batch in batches_of(x):
        mask = tensors_of(batch)[name]
        if not ((mask == 0) | (mask == 1)).all():
            return None
        counts[span] = (mask != 0).sum(1).cpu().numpy()
    if not counts.all():
        return None
    for pads_left in (False, True):
        guess = Lengths([(name, 1)], _bounds(counts, codes)[0], mask.shape[1], {name: 0}, pads_left)
        if _shares_shown(guess, x, counts)[name] >= REGULAR_SHARE:
            return guess
    return None


def _shows_length(guess: Lengths, tensors: Mapping[str, Tensor], lengths: np.ndarray) -> dict[str, Tensor]:
    """Return `[N]` booleans for each tensor in `guess.padding`: whether it shows the true length."""
    true = guess.pattern(torch.from_numpy(lengths), guess.width(tensors))
    return {name: (guess.real(tensors, name).cpu() == true).all(1) for name in guess.padding}


def _shares_shown(guess: Lengths, x: Inputs, lengths: np.ndarray) -> dict[str, float]:
    """Return, for each tensor in `guess.padding`, the share of all rows whose true length it shows."""
    parts = [_shows_length(guess, tensors_of(batch), lengths[span]) for span, batch in batches_of(x)]
    return {name: sum(int(part[name].sum()) for part in parts) / len(x) for name in guess.padding}
