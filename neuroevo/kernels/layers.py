"""Building the tables that describe 8-bit convolutions and pools to `vnni.run`."""

from typing import Any, NamedTuple

import numpy as np

BLOCK = 16  # the channels in a register
PIXELS = 8  # the output pixels in a tile
LINE = 64  # the bytes in a cache line


class LayerTable(NamedTuple):
    """One layer, as counts and arrays. The kernel gets the arrays' addresses. A pool has no weights."""

    pixels: Any  # the number of output pixels, rounded up to whole tiles
    blocks: Any  # the number of blocks of output channels
    taps: Any  # the reads for each output: groups of four bytes in a convolution, and pixels in a pool
    offsets: Any  # [taps]: each tap's distance from the first, in bytes
    sources: Any  # [pixels]: the position of each output's first tap in the arena
    targets: Any  # [pixels]: the position of each output in the arena
    others: Any = 0  # [pixels]: the positions of a residual tensor that is added
    weights: Any = 0  # [tiles of blocks, taps, channels, 4]
    bias: Any = 0  # [channels]
    scales: Any = 0  # [channels]: from the integer sum to the output's scale
    numbers: Any = 0  # the product's two bounds and zero point, then the residual sum's two ratios and shift


class Window(NamedTuple):
    """The geometry of a convolution or a pool. Each field has two entries, for rows and columns."""

    size: np.ndarray
    strides: np.ndarray
    before: np.ndarray  # the padding above and to the left
    after: np.ndarray  # the padding below and to the right

    def outputs(self, shape: np.ndarray) -> np.ndarray:
        """Return the rows and columns of the output, for an input of this `shape`."""
        return (shape + self.before + self.after - self.size) // self.strides + 1


class Plane(NamedTuple):
    """The position and layout of one tensor in the arena."""

    start: int  # the position of its first pixel
    shape: np.ndarray  # rows, columns
    depth: int  # the bytes of a pixel
    line: int  # the bytes of a row, with its padding

    def places(self, window: Window | None = None) -> np.ndarray:
        """Return the position of each pixel or, given a `window`, of each window's top left corner.

        The last position is repeated to fill a whole tile.
        """
        strides, before = (window.strides, window.before) if window else (1, 0)
        grid = np.indices(tuple(window.outputs(self.shape) if window else self.shape)).reshape(2, -1).T
        places = self.start + (grid * strides - before) @ [self.line, self.depth]
        return np.pad(places, (0, -len(places) % PIXELS), "edge")


class Arena:
    """One byte array that holds every intermediate tensor of an image."""

    def __init__(self) -> None:
        self.content = np.zeros(0, np.uint8)

    def plane(self, shape: np.ndarray, depth: int, border: np.ndarray, zero: int) -> Plane:
        """Add room for a tensor of `depth` bytes a pixel, with a `border` of padding that holds `zero`."""
        height, width = shape + 2 * border
        start = len(self.content)
        size = height * width * depth
        # The last four bytes that a kernel reads may reach past the end.
        self.content = np.append(self.content, np.full(size + LINE - size % LINE + LINE, zero, np.uint8))
        return Plane(int(start + (border[0] * width + border[1]) * depth), shape, depth, width * depth)


def aligned(array: np.ndarray) -> np.ndarray:
    """Return a copy of the array that begins at a cache line."""
    memory = np.empty(array.nbytes + LINE, np.uint8)
    result = memory[-memory.ctypes.data % LINE :][: array.nbytes].view(array.dtype).reshape(array.shape)
    result[...] = array
    return result


def blocks_of(channels: int) -> int:
    """Return how many blocks are needed for this many channels."""
    return -(-channels // BLOCK)


def convolution(
    source: Plane, window: Window, weights: np.ndarray, bias: np.ndarray, scales: np.ndarray
) -> LayerTable:
    """Build a convolution's table, in which the caller must still set `targets` and `numbers`.

    `weights` is `[outputs, inputs, rows, columns]`, and `bias` and `scales` are `[outputs]`.
    """
    outputs, inputs, rows, _ = weights.shape
    blocks = blocks_of(outputs)
    spare = -outputs % BLOCK
    last = np.pad(weights.transpose(0, 2, 3, 1), ((0, spare), (0, 0), (0, 0), (0, source.depth - inputs)))
    by_row = last.reshape(len(last), rows, -1)
    by_row = np.pad(by_row, ((0, 0), (0, 0), (0, -by_row.shape[2] % 4)))
    offsets = (np.arange(rows)[:, None] * source.line + np.arange(0, by_row.shape[2], 4)).ravel()
    tiles = by_row.reshape(-1, BLOCK * (2 - blocks % 2), len(offsets), 4).transpose(0, 2, 1, 3)
    sources = source.places(window)
    bias = np.pad(bias, (0, spare))
    scales = np.pad(scales, (0, spare))
    return LayerTable(len(sources), blocks, len(offsets), offsets, sources, 0, 0, tiles, bias, scales)


def pool(source: Plane, window: Window) -> LayerTable:
    """Build a max pool's table, in which the caller must still set `targets`."""
    offsets = np.indices(tuple(window.size)).reshape(2, -1).T @ [source.line, source.depth]
    sources = source.places(window)
    return LayerTable(len(sources), source.depth // BLOCK, len(offsets), offsets, sources, 0)
