"""Choosing int8 grids for the activations, from their values on some training rows.

A *level* is the integer that stands for a value, and a *grid* maps levels to values.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from neuroevo.compress.rounding import Covariance
from neuroevo.core.batches import Batch
from neuroevo.runtimes.onnx.graph import OnnxGraph

SAMPLED_VALUES = 8192  # of each tensor, from each batch
WINDOWS_PER_ROW = 16
MIN_PLACES_TO_CLIP = 256
MAX_ROOM = 1.5  # the range of a grid, as a multiple of the range that was seen
CLIPPING_SHARES = np.linspace(0.4, 1, 13)  # the shares of a tensor's range that are tried as its grid's range
CLIPPING_WEIGHT = 4  # large values matter more than their squared error suggests


class Grid(NamedTuple):
    """The 256 values `scale * (level - zero)`, for the levels of a uint8."""

    scale: np.float32
    zero: np.uint8

    @classmethod
    def between(cls, low: float, high: float) -> "Grid":
        """Return the grid that covers this range, widened so that zero is one of its values."""
        scale = max((max(high, 0) - min(low, 0)) / 255, 1e-20)
        return cls(np.float32(scale), np.uint8(round(-min(low, 0) / scale)))


@dataclass
class Observed:
    """The statistics of one tensor on the calibration rows."""

    low: np.ndarray  # [channels]
    high: np.ndarray  # [channels]
    mean: np.ndarray  # [channels]
    sample: np.ndarray  # [values, channels]
    sizes: np.ndarray  # [batches, channels]: the largest magnitudes in each batch
    places: int  # the pixels or tokens of a row

    @property
    def size(self) -> np.ndarray:
        """The `[channels]` largest magnitudes."""
        return self.sizes.max(0)

    @property
    def early_size(self) -> np.ndarray:
        """The `[channels]` largest magnitudes in the first half of the batches."""
        return self.sizes[: (len(self.sizes) + 1) // 2].max(0)

    @cached_property
    def variance(self) -> np.ndarray:
        """The `[channels]` variances."""
        return self.sample.var(0)

    @cached_property
    def nonzero_share(self) -> float:
        """The share of the values that are not zero. Zero has no rounding error."""
        return np.count_nonzero(self.sample) / self.sample.size

    def channel_grids(self) -> tuple[np.ndarray, np.ndarray]:
        """Return for each channel the value of level 0, and the step between levels.

        If the values already lie on 128 to 256 even steps, as pixels do, those steps are kept exactly.
        """
        low = np.minimum(self.low, 0)
        span = np.maximum(np.maximum(self.high, 0) - low, 1e-20)
        gaps = np.diff(np.sort(self.sample, 0), axis=0)
        n_steps = np.round(span / np.where(gaps > 1e-4 * span, gaps, span).min(0))
        return low, (span / np.where((n_steps > 127) & (n_steps < 256), n_steps, 255)).astype(np.float32)

    def grid(self, factors: np.ndarray) -> Grid:
        """Return the grid for all the channels, once they are divided by their factors.

        A large feature map gets the grid with the lowest sum of rounding and clipping errors. In a small one,
        a single peak can decide the answer, so its grid has room for peaks beyond those that were seen.
        """
        low = float((self.low / factors).min(initial=0))
        high = float((self.high / factors).max(initial=0))
        if self.places < MIN_PLACES_TO_CLIP:
            peaks = (self.sizes / factors).max(1) + 1e-30
            room = min(math.sqrt(peaks.max() / np.median(peaks)), MAX_ROOM)
            return Grid.between(low if -low < high / MAX_ROOM else room * low, room * high)
        sizes = np.abs(self.sample / factors)
        large = sizes[sizes > max(-low, high) * CLIPPING_SHARES[0]]

        def error(limit: float) -> float:
            step = (min(high, limit) - max(low, -limit)) / 255
            rounding = self.nonzero_share * step**2 / 12
            clipping = np.square(np.maximum(large - limit, 0)).sum() / sizes.size
            return rounding + CLIPPING_WEIGHT * clipping

        limit = min(max(-low, high) * CLIPPING_SHARES, key=error)
        return Grid.between(max(low, -limit), min(high, limit))


class Windows(NamedTuple):
    """What a layer reads for one output: the name of its input, and the shape of its kernel."""

    name: str
    kernel: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    groups: int = 1

    def sample(self, tensor: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return `[windows, inputs]` values from random places of the tensor."""
        x = np.moveaxis(tensor, 1, -1) if self.kernel else tensor
        n_places = math.prod(x.shape[:-1])
        chosen = rng.choice(n_places, min(n_places, WINDOWS_PER_ROW * len(x)), replace=False)
        places = np.array(np.unravel_index(np.sort(chosen), x.shape[:-1]))[..., None]  # [axes, windows, 1]
        if not self.kernel:
            return x[tuple(places[..., 0])]
        offsets = np.indices(self.kernel).reshape(len(self.kernel), -1).T - np.array(self.kernel) // 2
        pixels = places[1:] + (offsets * (self.dilations or 1)).T[:, None]  # [axes, windows, taps]
        inside = pixels.clip(0, np.array(x.shape[1:-1])[:, None, None] - 1)
        values = x[places[0], *inside] * (inside == pixels).all(0)[..., None]  # the padding is zero
        return values.transpose(0, 2, 1).reshape(len(chosen), -1)


def observe(
    graph: OnnxGraph, axes: Mapping[str, int], windows: Iterable[Windows], batches: Iterable[Batch]
) -> tuple[dict[str, Observed], dict[Windows, Covariance]]:
    """Return the statistics of some tensors of the graph, and the covariance of some windows of them.

    `axes` gives the names of the tensors, and their channel axes.
    """
    covariances = {window: Covariance(window.groups) for window in windows}
    rng = np.random.default_rng(0)
    by_batch: dict[str, list[tuple[np.ndarray, ...]]] = {name: [] for name in axes}
    places = {}
    for tensors in graph.values(list(axes), batches) if axes else ():
        for (name, axis), tensor in zip(axes.items(), tensors, strict=True):
            channels = tensor.shape[axis]
            flat = tensor.reshape(-1, channels, int(np.prod(tensor.shape[axis:][1:])))
            places[name] = tensor[0].size // channels
            count = -(-SAMPLED_VALUES // channels)
            sample = flat[rng.integers(flat.shape[0], size=count), :, rng.integers(flat.shape[2], size=count)]
            by_batch[name].append((flat.min((0, 2)), flat.max((0, 2)), flat.mean((0, 2)), sample))
        by_name = dict(zip(axes, tensors, strict=True))
        for window, covariance in covariances.items():
            covariance.add(window.sample(by_name[window.name], rng))
    return {name: _merged(parts, places[name]) for name, parts in by_batch.items()}, covariances


def _merged(parts: list[tuple[np.ndarray, ...]], places: int) -> Observed:
    low, high, mean, sample = zip(*parts, strict=True)
    sizes = np.abs([low, high]).max(0)
    return Observed(np.min(low, 0), np.max(high, 0), np.mean(mean, 0), np.concatenate(sample), sizes, places)
