"""The architecture of the CNN from which all stages are pruned.

Only its width varies, because other architectures of the same size gave cascades of the same cost.
"""

from typing import NamedTuple

# For each convolution: its filters as a multiple of the first layer's, its stride, and its padding.
LAYERS = ((1, 2, 1), (2, 2, 1), (8 / 3, 1, 0))
KERNEL = 3
UNITS_PER_FILTER = 8
MAX_FILTERS = 256


class Convolution(NamedTuple):
    """One convolutional layer with a square kernel."""

    filters: int
    kernel: int
    stride: int
    padding: int

    def side(self, before: int) -> int:
        """Return the length of a side of the output, given that of the input."""
        return (before + 2 * self.padding - self.kernel) // self.stride + 1


class Architecture(NamedTuple):
    """Convolutions followed by one hidden dense layer."""

    convolutions: tuple[Convolution, ...]
    units: int  # the width of the dense layer
    edges: int  # an upper bound on the edges after unrolling; padding needs none

    def __str__(self) -> str:
        parts = [
            f"{layer.filters} of {layer.kernel}x{layer.kernel} by {layer.stride}{' padded' * layer.padding}"
            for layer in self.convolutions
        ]
        return "; ".join([*parts, f"dense {self.units}"])


def widest(shape: tuple[int, ...], n_outputs: int, max_edges: int) -> Architecture:
    """Return the widest architecture within `max_edges`, or the narrowest if none fits.

    `shape` is that of an image: channels, height and width.
    """
    layouts = [_with_filters(filters, shape, n_outputs) for filters in range(1, MAX_FILTERS + 1)]
    return next((layout for layout in layouts[::-1] if layout.edges <= max_edges), layouts[0])


def _with_filters(filters: int, shape: tuple[int, ...], n_outputs: int) -> Architecture:
    channels, height, width = shape
    convolutions = []
    edges = 0
    for widening, stride, padding in LAYERS:
        kernel = min(KERNEL, min(height, width) + 2 * padding)
        layer = Convolution(round(filters * widening), kernel, stride, padding)
        height = layer.side(height)
        width = layer.side(width)
        edges += height * width * layer.filters * channels * layer.kernel**2
        channels = layer.filters
        convolutions.append(layer)
    units = UNITS_PER_FILTER * filters
    return Architecture(tuple(convolutions), units, edges + (channels * height * width + n_outputs) * units)
