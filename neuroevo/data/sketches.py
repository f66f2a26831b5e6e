"""Sketches: short vectors that represent the rows, and lie close together if the rows are nearly the same."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from neuroevo.core.batches import Batch, tensors_of
from neuroevo.core.seeds import generator
from neuroevo.data.layout import Field, holds_tokens
from neuroevo.data.log import Inputs, as_log, collated, map_batches, spread_sample

WIDTH = 128  # the columns of a sketch, for each tensor of a row
SCALING_ROWS = 2048  # the most rows from which each feature's spread is estimated
MAX_VALUES = 4096  # a row with many more values is first averaged down to this many
IMAGE_SIDE = 16  # a large image is first averaged down to this side
FEW_VALUES = 32  # a feature with no more values is a category, on which unrelated rows often agree

# A run is a few neighbouring values that are hashed together.
RUNS_OF_TOKENS = (2, 4, 8, 16)  # the shortest is taken at which the vocabulary gives enough different runs
RUNS_PER_TOKEN = 100  # so many possible runs for each token of a row are enough
WORDS_PER_TOKEN = 10  # from so large a vocabulary on, rows are also compared by their sets of tokens
RUN_OF_VALUES = 8
MIN_RUNS = 32  # with fewer runs in a signal or an image, unrelated rows would often get the same sketch
HASHES_PER_TOKEN = 8  # for the same reason, as a text may be a single word
MIN_SIGNAL = 128  # a vector of so many values, most of them different, may be a signal
MAX_RUNS = 2**14  # of an image with more runs, only the middle lines are read
MIXER = 0x2545F4914F6CDD1D  # any large odd number


class Sketch(NamedTuple):
    """One short vector for each of N rows."""

    points: np.ndarray  # [N, width]
    is_category: np.ndarray  # [width]: the columns that come from features with few values
    is_hashed: bool  # whether it is a sketch of runs, and not of values


def sketches_of(sources: Sequence[Inputs]) -> Iterator[Sketch]:
    """Yield one or more sketches of the rows of all the `sources`, end to end.

    A sketch of the *values* keeps distances, and reveals noisy or slowly changing versions of an input. A
    sketch of the *runs* of neighbouring values reveals edited texts, and shifted or overlapping signals. A
    sketch of the *set* of tokens reveals texts whose words were reordered, or had others put between them.
    """
    first = sources[0]
    n_sampled = int(np.clip(SCALING_ROWS * MAX_VALUES // first.shape[1:].numel(), 16, SCALING_ROWS))
    sample = tensors_of(collated(spread_sample(first, n_sampled)))
    all_fields = as_log(first).layout.fields
    # Masks are left out, as they say nothing that the padding does not.
    fields = [field for field in all_fields if field.is_float or len(sample[field.name].unique()) > 2]
    fields = fields or list(all_fields)
    by_value: list[Sketcher] = [
        _ValueSketcher(field, sample[field.name]) for field in fields if not holds_tokens(field)
    ]
    by_run: list[Sketcher] = [
        _RunSketcher(field, _run_length(field, sample[field.name]))
        for field in fields
        if holds_tokens(field) or _has_runs(field, sample[field.name])
    ]
    by_set: list[Sketcher] = [
        _RunSketcher(field, 1)
        for field in fields
        if holds_tokens(field) and _has_many_words(sample[field.name])
    ]
    sketchers = [*by_value, *by_run, *by_set]

    def sketched(batch: Batch) -> Tensor:
        tensors = tensors_of(batch)
        return torch.cat([sketcher(tensors[sketcher.name].cpu()) for sketcher in sketchers], 1)

    columns = torch.cat([map_batches(sketched, x) for x in sources])
    widths = [len(sketcher.is_category) for sketcher in sketchers]
    blocks = dict(zip(sketchers, map(_with_unit_spread, columns.split(widths, 1)), strict=True))
    # Values that come with tokens, such as their count, show little by themselves, so both form one sketch.
    has_tokens = any(map(holds_tokens, fields))
    groups = [by_value + by_run, by_set and by_value + by_set] if has_tokens else [by_value, by_run]
    for group in filter(None, groups):
        points = torch.cat([blocks[sketcher] for sketcher in group], 1)
        is_category = np.concatenate([sketcher.is_category for sketcher in group])
        yield Sketch(points.numpy(), is_category, is_hashed=group is not by_value)


def _with_unit_spread(block: Tensor) -> Tensor:
    """Scale `[N, columns]` in place to a total variance of 1, so that all tensors weigh the same."""
    return block.div_(block.contiguous().var(0, correction=0).sum().sqrt().clamp(min=1e-30))


def _has_runs(field: Field, sample: Tensor) -> bool:
    """Return whether the tensor is an image or a signal, in which neighbouring values belong together."""
    size = math.prod(size or MIN_RUNS for size in field.shape)
    if len(field.shape) != 1:
        return size >= MIN_RUNS
    return size >= MIN_SIGNAL and bool((sample.sort(1).values.diff(dim=1) != 0).float().mean() > 0.5)


def _run_length(field: Field, sample: Tensor) -> int:
    """Return how many values are hashed together. Any two long strands of DNA have all the same pairs."""
    if not holds_tokens(field):
        return RUN_OF_VALUES
    n_words = len(sample.unique())
    enough = [length for length in RUNS_OF_TOKENS if n_words**length >= RUNS_PER_TOKEN * sample[0].numel()]
    return min(enough, default=RUNS_OF_TOKENS[-1])


def _has_many_words(sample: Tensor) -> bool:
    return len(sample.unique()) >= WORDS_PER_TOKEN * sample[0].numel()


class _ValueSketcher:
    """Sketches a tensor by its values. Vectors are standardised, and long rows are projected at random."""

    def __init__(self, field: Field, sample: Tensor) -> None:
        self.name = field.name
        self._ragged_axes = field.ragged_axes
        values = self._flat(sample.cpu())
        is_vector = len(field.shape) <= 1
        spread = values.std(0, correction=0)
        self._centre = values.mean(0)
        self._scale = torch.where(spread > 0, 1 / spread, 0) if is_vector else torch.ones(())
        n_steps = (values.sort(0).values.diff(dim=0) != 0).sum(0)
        is_category = (n_steps < min(FEW_VALUES, len(values) // 4)) & is_vector
        # Categories and measurements are projected separately, so that it stays known which is which.
        blocks = [_projection(is_category), _projection(~is_category)]
        self._projection = torch.cat(blocks, 1)
        self.is_category = np.repeat([True, False], [block.shape[1] for block in blocks])

    def _flat(self, x: Tensor) -> Tensor:
        """Return `[N, values]`, with the same number of values for every batch."""
        x = x.double() if x.dtype == torch.float64 else x.float()
        if self._ragged_axes:  # padding with zeros does not change these sums
            x = torch.stack([x.sum(self._ragged_axes), x.square().sum(self._ragged_axes).sqrt()], 1)
        elif x.ndim >= 4 and min(x.shape[-2:]) > 2 * IMAGE_SIDE:
            x = F.adaptive_avg_pool2d(x.flatten(1, -3), IMAGE_SIDE)
        x = x.reshape(len(x), -1)
        return F.avg_pool1d(x, -(-x.shape[1] // MAX_VALUES)) if x.shape[1] > 4 * MAX_VALUES else x

    def __call__(self, x: Tensor) -> Tensor:
        return ((self._flat(x) - self._centre) * self._scale).float() @ self._projection


def _projection(marked: Tensor) -> Tensor:
    """Return the matrix that selects the `marked` features if they are few, or else mixes them at random."""
    if marked.sum() <= WIDTH:
        return F.one_hot(marked.nonzero()[:, 0], len(marked)).T.float()
    draws = generator(0, "sketch").standard_normal((len(marked), WIDTH), np.float32)
    return torch.from_numpy(draws) * marked[:, None] / WIDTH**0.5


class _RunSketcher:
    """Sketches a tensor by the MinHash of its set of runs. Rows are close if they share most runs."""

    def __init__(self, field: Field, run_length: int) -> None:
        self.name = field.name
        self.is_category = np.zeros(WIDTH, bool)
        self._run_length = run_length
        self._n_hashes = HASHES_PER_TOKEN if holds_tokens(field) else 1

    def __call__(self, x: Tensor) -> Tensor:
        x = x.reshape(len(x), -1, x.shape[-1])
        surplus_lines = x.shape[1] - max(MAX_RUNS // x.shape[2], 1)
        if surplus_lines > 0:
            x = x[:, surplus_lines // 2 : surplus_lines // 2 - surplus_lines]
        codes = (x.float().view(torch.int32) if x.is_floating_point() else x).flatten(1).long()
        hashes = _mixed(F.pad(codes, (0, max(self._run_length - codes.shape[1], 0))))
        length = 1
        while length < self._run_length:  # each step joins two runs into one of twice the length
            hashes = _mixed(hashes[:, :-length] * 3 + hashes[:, length:])
            length *= 2
        if self._n_hashes > 1:
            hashes = _mixed(hashes[:, :, None] + torch.arange(self._n_hashes)).flatten(1)
        # The low bits of a hash choose its column, and one bit of each column's smallest hash is kept.
        empty = torch.iinfo(torch.int64).max
        smallest = torch.full((len(x), WIDTH), empty).scatter_reduce_(1, hashes & (WIDTH - 1), hashes, "amin")
        signs = torch.where(smallest == empty, 0, (smallest >> 16 & 1) * 2 - 1)
        return F.normalize(signs.float(), dim=1)


Sketcher = _ValueSketcher | _RunSketcher


def _mixed(codes: Tensor) -> Tensor:
    """Hash each int64 value."""
    codes = (codes + 1) * MIXER
    return codes ^ (codes >> 32)
