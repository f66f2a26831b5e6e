"""Finding the lengths of the training rows, and how they are padded."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from neuroevo.core.batches import tensors_of
from neuroevo.data.inputs import subsample
from neuroevo.data.lengths import Lengths
from neuroevo.data.log import Inputs, Log, collated, spans_of
from neuroevo.data.rarity import cluster_codes

SAMPLE_ROWS, END_ROWS = 1024, 32  # random rows, and the smallest and the largest
REGULAR_SHARE = 0.99  # of rows that a mask must describe; a text may hold the padding token itself


def fit_lengths(x: Inputs, cluster: np.ndarray | None = None) -> list[Lengths]:
    """Return the lengths that the rows of `x` cover: of their ragged axes, and of masks of a fixed size."""
    if not isinstance(x, Log) or x.layout.is_plain:
        return []
    codes = cluster_codes(len(x), cluster)
    rows = np.union1d(subsample(len(x), SAMPLE_ROWS), _end_rows(x.sizes, codes))
    x, codes = x[rows], codes[rows]
    found = [_ragged_lengths(x, axes, widths, codes) for axes, widths in _ragged_axes(x)]
    for field in x.layout.fields:
        if len(field.shape) == 1 and field.shape[0] and (mask := _fixed_mask(x, field.name, codes)):
            found.append(mask)
    return found


def _end_rows(sizes: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """The smallest and the largest rows, each of another cluster."""
    ends = []
    for order in (np.argsort(sizes, kind="stable"), np.argsort(-sizes, kind="stable")):
        first_of_cluster = np.sort(np.unique(codes[order], return_index=True)[1])
        ends.append(order[first_of_cluster[:END_ROWS]])
    return np.concatenate(ends)


def _bounds(lengths: np.ndarray, codes: np.ndarray) -> tuple[int, int]:
    """The shortest and the longest length that two clusters reach, so that neither is one row's own."""
    order = np.argsort(lengths, kind="stable")
    if len(np.unique(codes)) < 3:
        return int(lengths.min()), int(lengths.max())
    shortest = lengths[order[codes[order] != codes[order[0]]][0]]
    longest = lengths[order[codes[order] != codes[order[-1]]][-1]]
    return int(shortest), int(longest)


def _ragged_axes(x: Log) -> list[tuple[list[tuple[str, int]], np.ndarray]]:
    """The ragged axes, grouped where they are equally long in every row, with each row's length."""
    axes = [
        (field.name, axis)
        for field in x.layout.fields
        for axis, size in enumerate(field.shape, 1)
        if not size
    ]
    sizes: dict[tuple[str, int], list[int]] = {key: [] for key in axes}
    for row in range(len(x) if axes else 0):
        tensors = tensors_of(collated(x[[row]]))
        for name, axis in axes:
            sizes[name, axis].append(tensors[name].shape[axis])
    groups: dict[tuple[int, ...], list[tuple[str, int]]] = {}
    for key, widths in sizes.items():
        groups.setdefault(tuple(widths), []).append(key)
    return [(group, np.array(widths)) for widths, group in groups.items()]


def _ragged_lengths(x: Log, axes: list[tuple[str, int]], widths: np.ndarray, codes: np.ndarray) -> Lengths:
    plain = Lengths(axes, *_bounds(widths, codes), padding={})
    pair = [int(widths.argmin()), int(widths.argmax())]
    padded = tensors_of(collated(x[pair]))
    names = [
        field.name for field in x.layout.fields if field.name in dict(axes) and field.shape.count(None) == 1
    ]
    for pads_left in (False, True):
        edges = {name: padded[name].select(dict(axes)[name], 0 if pads_left else -1) for name in names}
        padding = {name: edge[0].flatten()[0].item() for name, edge in edges.items()}
        guess = plain._replace(padding=padding, pads_left=pads_left)
        in_pair = _described(guess, padded, widths[pair])
        shares = _shares_described(guess, x, widths)
        telling = {
            name: padding[name] for name in names if in_pair[name].all() and shares[name] >= REGULAR_SHARE
        }
        if telling:
            return guess._replace(padding=telling)
    return plain


def _fixed_mask(x: Log, name: str, codes: np.ndarray) -> Lengths | None:
    """The lengths that a tensor of zeros and ones tells, if it is the mask of rows padded to one size."""
    counts = np.zeros(len(x), np.int64)
    for span in spans_of(x):
        mask = tensors_of(collated(x[span]))[name]
        if not ((mask == 0) | (mask == 1)).all():
            return None
        counts[span] = (mask != 0).sum(1).cpu().numpy()
    if not counts.all():
        return None
    for pads_left in (False, True):
        guess = Lengths([(name, 1)], _bounds(counts, codes)[0], mask.shape[1], {name: 0}, pads_left)
        if _shares_described(guess, x, counts)[name] >= REGULAR_SHARE:
            return guess
    return None


def _described(guess: Lengths, tensors: Mapping[str, Tensor], lengths: np.ndarray) -> dict[str, Tensor]:
    """For each tensor with a guessed padding, whether that shows the true length of each row."""
    true = guess.pattern(torch.from_numpy(lengths), guess.width(tensors))
    return {name: (guess.real(tensors, name).cpu() == true).all(1) for name in guess.padding}


def _shares_described(guess: Lengths, x: Log, lengths: np.ndarray) -> dict[str, float]:
    parts = [_described(guess, tensors_of(collated(x[span])), lengths[span]) for span in spans_of(x)]
    return {name: sum(int(part[name].sum()) for part in parts) / len(x) for name in guess.padding}
