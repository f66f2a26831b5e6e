"""The shape of the convolutional network from which all stages are cut.

It is fixed, but for its width. Other shapes of the same size give cascades of the same cost.
"""

from typing import NamedTuple

LAYERS = ((1, 2, 1), (2, 2, 1), (8 / 3, 1, 0))  # filters, over those of the first layer; stride; padding
KERNEL, UNITS_PER_FILTER, MAX_FILTERS = 3, 8, 256


class Convolution(NamedTuple):
    filters: int
    kernel: int
    stride: int
    padding: int

    def side(self, before: int) -> int:
        return (before + 2 * self.padding - self.kernel) // self.stride + 1


class Architecture(NamedTuple):
    convolutions: tuple[Convolution, ...]
    units: int  # of the dense layer
    edges: int  # once unrolled; an upper bound, as padding needs none

    def __str__(self) -> str:
        parts = [
            f"{one.filters} of {one.kernel}x{one.kernel} by {one.stride}{' padded' * one.padding}"
            for one in self.convolutions
        ]
        return "; ".join([*parts, f"dense {self.units}"])


def widest(shape: tuple[int, ...], n_outputs: int, max_edges: int) -> Architecture:
    """For images of `shape`, channels first. It has one first filter at least, whatever `max_edges` is."""
    layouts = [_with(filters, shape, n_outputs) for filters in range(1, MAX_FILTERS + 1)]
    return next((one for one in layouts[::-1] if one.edges <= max_edges), layouts[0])


def _with(filters: int, shape: tuple[int, ...], n_outputs: int) -> Architecture:
    (channels, height, width), convolutions, edges = shape, [], 0
    for widening, stride, padding in LAYERS:
        one = Convolution(
            round(filters * widening), min(KERNEL, min(height, width) + 2 * padding), stride, padding
        )
        height, width = one.side(height), one.side(width)
        edges += height * width * one.filters * channels * one.kernel**2
        channels = one.filters
        convolutions.append(one)
    units = UNITS_PER_FILTER * filters
    return Architecture(tuple(convolutions), units, edges + (channels * height * width + n_outputs) * units)
