"""What some training rows show of the values inside a model."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from neuroevo.core.batches import Batch
from neuroevo.runtimes.onnx.graph import OnnxGraph

SAMPLED_VALUES = 8192  # of a tensor, from each batch
CLIPS = np.linspace(0.4, 1, 13)  # the shares of a tensor's range that are tried as its 8-bit range
CLIPPING_WEIGHT = 4  # large values matter more than their squared error says


class Grid(NamedTuple):
    """The 256 values `scale x (level - zero)`."""

    scale: np.float32
    zero: np.uint8

    @classmethod
    def between(cls, low: float, high: float) -> "Grid":
        scale = max((max(high, 0) - min(low, 0)) / 255, 1e-20)
        return cls(np.float32(scale), np.uint8(round(-min(low, 0) / scale)))


class Observed(NamedTuple):
    low: np.ndarray  # [channels]
    high: np.ndarray
    mean: np.ndarray
    sample: np.ndarray  # [values, channels]

    def steps(self) -> tuple[np.ndarray, np.ndarray]:
        """For each channel, its least value and the step of its levels. Those of 8-bit data lose nothing."""
        low = np.minimum(self.low, 0)
        span = np.maximum(np.maximum(self.high, 0) - low, 1e-20)
        gaps = np.diff(np.sort(self.sample, 0), axis=0)
        levels = np.round(span / np.where(gaps > 1e-4 * span, gaps, span).min(0))
        return low, (span / np.where((levels > 127) & (levels < 256), levels, 255)).astype(np.float32)

    def grid(self) -> Grid:
        """The range with the least error of rounding and clipping."""
        low, high = min(float(self.low.min()), 0), max(float(self.high.max()), 0)
        values, top = self.sample, max(-low, high)

        def error(limit: float) -> float:
            step = (min(high, limit) - max(low, -limit)) / 255
            clipped = np.square(np.maximum(np.abs(values) - limit, 0)).mean()
            return ((values != 0) * step**2 / 12).mean() + CLIPPING_WEIGHT * clipped

        limit = min(top * CLIPS, key=error)
        return Grid.between(max(low, -limit), min(high, limit))


def observe(graph: OnnxGraph, axes: Mapping[str, int], batches: Iterable[Batch]) -> dict[str, Observed]:
    """`axes` names the tensors, each with the axis of its channels."""
    rng, found = np.random.default_rng(0), {name: list[Observed]() for name in axes}
    for values in graph.values(list(axes), batches) if axes else ():
        for (name, axis), value in zip(axes.items(), values, strict=True):
            channels = value.shape[axis]
            flat = value.reshape(-1, channels, int(np.prod(value.shape[axis:][1:])))
            rows, places = (
                rng.integers(size, size=-(-SAMPLED_VALUES // channels)) for size in flat.shape[::2]
            )
            extremes = flat.min((0, 2)), flat.max((0, 2))
            found[name].append(Observed(*extremes, flat.mean((0, 2)), flat[rows, :, places]))
    return {name: _joined(*zip(*parts, strict=True)) for name, parts in found.items()}


def _joined(*columns: tuple[np.ndarray, ...]) -> Observed:
    low, high, mean, sample = columns
    return Observed(np.min(low, 0), np.max(high, 0), np.mean(mean, 0), np.concatenate(sample))
