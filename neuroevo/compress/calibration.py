"""Choosing int8 grids: for the activations from their values on some training rows, and for the weights.

A *level* is the integer that stands for a value, and a *grid* maps levels to values.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from neuroevo.core.batches import Batch
from neuroevo.runtimes.onnx.graph import OnnxGraph

SAMPLED_VALUES = 8192  # of each tensor, from each batch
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


class Observed(NamedTuple):
    """The statistics of one tensor on the calibration rows."""

    low: np.ndarray  # [channels]
    high: np.ndarray  # [channels]
    mean: np.ndarray  # [channels]
    sample: np.ndarray  # [values, channels]

    def channel_grids(self) -> tuple[np.ndarray, np.ndarray]:
        """Return for each channel the value of level 0, and the step between levels.

        If the values already lie on 128 to 256 even steps, as pixels do, those steps are kept exactly.
        """
        low = np.minimum(self.low, 0)
        span = np.maximum(np.maximum(self.high, 0) - low, 1e-20)
        gaps = np.diff(np.sort(self.sample, 0), axis=0)
        n_steps = np.round(span / np.where(gaps > 1e-4 * span, gaps, span).min(0))
        return low, (span / np.where((n_steps > 127) & (n_steps < 256), n_steps, 255)).astype(np.float32)

    def grid(self) -> Grid:
        """Return the one grid for all channels with the lowest sum of rounding and clipping errors."""
        low = min(float(self.low.min()), 0)
        high = max(float(self.high.max()), 0)

        def error(limit: float) -> float:
            step = (min(high, limit) - max(low, -limit)) / 255
            rounding = ((self.sample != 0) * step**2 / 12).mean()
            clipping = np.square(np.maximum(np.abs(self.sample) - limit, 0)).mean()
            return rounding + CLIPPING_WEIGHT * clipping

        limit = min(max(-low, high) * CLIPPING_SHARES, key=error)
        return Grid.between(max(low, -limit), min(high, limit))


def observe(graph: OnnxGraph, axes: Mapping[str, int], batches: Iterable[Batch]) -> dict[str, Observed]:
    """Return the statistics of some tensors of the graph. `axes` gives their names and channel axes."""
    rng = np.random.default_rng(0)
    by_batch: dict[str, list[Observed]] = {name: [] for name in axes}
    for tensors in graph.values(list(axes), batches) if axes else ():
        for (name, axis), tensor in zip(axes.items(), tensors, strict=True):
            channels = tensor.shape[axis]
            flat = tensor.reshape(-1, channels, int(np.prod(tensor.shape[axis:][1:])))
            count = -(-SAMPLED_VALUES // channels)
            sample = flat[rng.integers(flat.shape[0], size=count), :, rng.integers(flat.shape[2], size=count)]
            by_batch[name].append(Observed(flat.min((0, 2)), flat.max((0, 2)), flat.mean((0, 2)), sample))
    return {name: _merged(parts) for name, parts in by_batch.items()}


def _merged(parts: list[Observed]) -> Observed:
    low, high, mean, sample = zip(*parts, strict=True)
    return Observed(np.min(low, 0), np.max(high, 0), np.mean(mean, 0), np.concatenate(sample))


def rounded_weights(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `[outputs, inputs, ...]` weights as int8 levels, and the `[outputs]` scales of those levels.

    Neighbouring pixels are similar. So the weights of a convolution's kernel are rounded in such a way that
    their errors almost cancel.
    """
    flat = weights.reshape(*weights.shape[:2], -1)
    scales = np.abs(flat).max((1, 2)) / np.float32(127)
    scales = np.maximum(scales, max(1e-6 * scales.max(), 1e-20)).astype(np.float32)
    exact = flat / scales[:, None, None]
    levels = exact.round()
    if flat.shape[2] > 1:
        # If a kernel's errors add up to k levels, round its k most doubtful weights the other way.
        error = exact - levels
        total = error.sum(2, keepdims=True).round()
        rank = (-np.sign(total) * error).argsort(2, kind="stable").argsort(2, kind="stable")
        levels += np.sign(total) * (rank < np.abs(total))
    return levels.clip(-127, 127).astype(np.int8).reshape(weights.shape), scales
