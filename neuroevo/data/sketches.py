"""Short vectors that stand in for the rows, and are close together where the rows are nearly the same."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from neuroevo.core.batches import tensors_of
from neuroevo.core.seeds import generator
from neuroevo.data.layout import Field, Layout
from neuroevo.data.log import Inputs, Log, collated, spans_of, typical, without_long_rows

WIDTH = 128  # of a sketch, for each tensor of a row
SCALING_ROWS = 2048  # from which each feature's spread is taken
MAX_VALUES, IMAGE_SIDE = 4096, 16  # a row of more values is averaged down first, and so is an image
RUN_OF_TOKENS, RUN_OF_VALUES = 2, 8  # neighbouring values that are hashed together
MIN_RUNS = 32  # of a signal or an image; with fewer, unrelated rows would often get the same sketch
MAX_RUNS = 2**14  # of a row; an image with more is read in its middle rows alone
HASHES_PER_TOKEN = 8  # for the same reason, as a text may be a single word
FEW_VALUES = 32  # a feature with no more values is a category, on which unrelated rows often agree
MIXER = 0x2545F4914F6CDD1D  # any large odd number


class Sketch(NamedTuple):
    points: np.ndarray  # [N, width]
    is_category: np.ndarray  # [width]: the columns that stand for features with few values
    is_hashed: bool  # whether it is of runs


def sketches_of(sources: Sequence[Inputs]) -> Iterator[Sketch]:
    """Yield one or two sketches of the rows of all the `sources`, end to end.

    A sketch of the *values* keeps distances, and shows noisy or slowly changing versions of an input. A
    sketch of the *runs* of neighbouring values shows edited texts, and shifted or overlapping signals.
    """
    first = sources[0]
    layout = first.layout if isinstance(first, Log) else Layout.of(typical(first))
    sample = tensors_of(collated(without_long_rows(first[:: -(-len(first) // _scaling_rows(first))])))
    # A mask says nothing that the padding does not.
    fields = [field for field in layout.fields if field.is_float or len(sample[field.name].unique()) > 2]
    fields = fields or list(layout.fields)
    by_value: list[Reader] = [
        _ValueReader(field, sample[field.name]) for field in fields if not _holds_tokens(field)
    ]
    by_run: list[Reader] = [_RunReader(field) for field in fields if _holds_tokens(field) or _has_runs(field)]
    readers = [*by_value, *by_run]
    by_source = [_sketched(x, readers) for x in sources]
    parts = {reader: torch.cat(own) for reader, *own in zip(readers, *by_source, strict=True)}
    # What comes with tokens, such as their count, shows little by itself.
    for group in [readers] if any(map(_holds_tokens, fields)) else filter(None, (by_value, by_run)):
        spreads = (parts[reader].var(0, correction=0).sum().sqrt().clamp(min=1e-30) for reader in group)
        points = torch.cat([parts[reader] / spread for reader, spread in zip(group, spreads, strict=True)], 1)
        is_category = np.concatenate([reader.is_category for reader in group])
        yield Sketch(points.numpy(), is_category, is_hashed=group is not by_value)


def _scaling_rows(x: Inputs) -> int:
    return int(np.clip(SCALING_ROWS * MAX_VALUES // x.shape[1:].numel(), 16, SCALING_ROWS))


def _holds_tokens(field: Field) -> bool:
    return field.dtype in ("int64", "int32") and len(field.shape) == 1


def _has_runs(field: Field) -> bool:
    return len(field.shape) > 1 and math.prod(size or MIN_RUNS for size in field.shape) >= MIN_RUNS


def _sketched(x: Inputs, readers: Sequence["Reader"]) -> list[Tensor]:
    sketches: list[Tensor] = []
    for span in spans_of(x):
        batch = tensors_of(collated(x[span]))
        parts = [reader(batch[reader.name].cpu()) for reader in readers]
        sketches = sketches or [part.new_empty(len(x), part.shape[1]) for part in parts]
        for sketch, part in zip(sketches, parts, strict=True):
            sketch[span] = part
    return sketches


class _ValueReader:
    """A row's values, in units of each feature's spread if it is a vector, and projected if they are many."""

    def __init__(self, field: Field, sample: Tensor) -> None:
        self.name = field.name
        self._ragged_axes = [axis for axis, size in enumerate(field.shape, 1) if size is None]
        values = self._flat(sample.cpu())
        self._centre, spread = values.mean(0), values.std(0, correction=0)
        self._scale = torch.where(spread > 0, 1 / spread, 0) if len(field.shape) <= 1 else torch.ones(())
        few_values = (values.sort(0).values.diff(dim=0) != 0).sum(0) < min(FEW_VALUES, len(values) // 4)
        is_category = few_values & (len(field.shape) <= 1)
        # Categories and measurements are projected apart, so that it stays known which is which.
        blocks = [_projection(is_category), _projection(~is_category)]
        self._projection = torch.cat(blocks, 1)
        self.is_category = np.repeat([True, False], [block.shape[1] for block in blocks])

    def _flat(self, x: Tensor) -> Tensor:
        x = x.double() if x.dtype == torch.float64 else x.float()
        if self._ragged_axes:  # sums, which padding with zeros does not change
            x = torch.stack([x.sum(self._ragged_axes), x.square().sum(self._ragged_axes).sqrt()], 1)
        elif x.ndim >= 4 and min(x.shape[-2:]) > 2 * IMAGE_SIDE:
            x = F.adaptive_avg_pool2d(x.flatten(1, -3), IMAGE_SIDE)
        x = x.reshape(len(x), -1)
        return F.avg_pool1d(x, -(-x.shape[1] // MAX_VALUES)) if x.shape[1] > 4 * MAX_VALUES else x

    def __call__(self, x: Tensor) -> Tensor:
        return ((self._flat(x) - self._centre) * self._scale).float() @ self._projection


def _projection(features: Tensor) -> Tensor:
    """The matrix that keeps the marked `features`: as they are if they are few, or else mixed at random."""
    if features.sum() <= WIDTH:
        return F.one_hot(features.nonzero()[:, 0], len(features)).T.float()
    draws = generator(0, "sketch").standard_normal((len(features), WIDTH), np.float32)
    return torch.from_numpy(draws) * features[:, None] / WIDTH**0.5


class _RunReader:
    """The set of a row's runs of neighbouring values, by MinHash. Rows are close if they share most runs."""

    def __init__(self, field: Field) -> None:
        self.name = field.name
        self.is_category = np.zeros(WIDTH, bool)
        self._length = RUN_OF_TOKENS if _holds_tokens(field) else RUN_OF_VALUES
        self._n_hashes = HASHES_PER_TOKEN if _holds_tokens(field) else 1

    def __call__(self, x: Tensor) -> Tensor:
        x = x.reshape(len(x), -1, x.shape[-1])
        if (surplus := x.shape[1] - max(MAX_RUNS // x.shape[2], 1)) > 0:
            x = x[:, surplus // 2 : surplus // 2 - surplus]
        codes = (x.float().view(torch.int32) if x.is_floating_point() else x).flatten(1).long()
        codes = F.pad(codes, (0, max(self._length - codes.shape[1], 0)))
        hashes, span = _mixed(codes), 1
        while span < self._length:  # each step doubles the length of the runs
            hashes, span = _mixed(hashes[:, :-span] * 3 + hashes[:, span:]), 2 * span
        if self._n_hashes > 1:
            hashes = _mixed(hashes[:, :, None] + torch.arange(self._n_hashes)).flatten(1)
        empty = torch.iinfo(torch.int64).max
        least = torch.full((len(x), WIDTH), empty).scatter_reduce_(1, hashes & (WIDTH - 1), hashes, "amin")
        signs = torch.where(least == empty, 0, (least >> 16 & 1) * 2 - 1)
        return F.normalize(signs.float(), dim=1)


Reader = _ValueReader | _RunReader


def _mixed(codes: Tensor) -> Tensor:
    codes = (codes + 1) * MIXER
    return codes ^ (codes >> 32)
